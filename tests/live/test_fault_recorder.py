"""From a failing worker to a replay of what led up to it."""

import json
import os
import signal

import numpy as np
import pytest
import zstandard

from modeld.recordings.fault_file import read_recording
from modeld.util.errors import InputError
from modeld_msgs import decode, service_of, split_log
from tests.support.data import ROOT
from tests.support.echo import failing_after

RELEASED = ROOT / "tests" / "stored" / "fault-format-1.npz"


def replayed(modeld, file, out, *flags):
    (verdict,) = json.loads(modeld("replay", file, "--out", out, "--device", "cpu", "--json", *flags).output)["faults"]
    with zstandard.open(verdict["log"]) as log:
        events = [event for event in map(decode, split_log(log)) if service_of(event) == "modelV2"]
    return verdict, {event.modelV2.frameId: event for event in events}


@pytest.mark.parametrize("number", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.long)])
def test_a_replay_gives_what_the_dead_worker_gave(drive, modeld, hub, brief, tmp_path, number):
    (faults := hub.home / "faults").mkdir(parents=True)
    for day in (1, 2):
        (faults / f"fault-2999010{day}-000000-frame-1.npz").touch()
    d = drive("--model", brief("model"), fault_seconds=0.5, fault_files=2, step_deadline=2, manager=False)
    d.daemon.expect("recording faults")
    d.warm().says = {"carControl": {"latActive": True}, "carState": {"vEgo": 25}}
    d.frames(30).says["carState"] |= {"leftBlinker": True, "steeringPressed": True, "steeringTorque": 1}
    os.kill(d.frames(20).model("primary").pid, number)
    d.frames(25 * (number == signal.SIGSTOP), answered=False).daemon.expect("before the fault")
    file, older = sorted(faults.iterdir())
    assert "29990102" in older.name

    recording = read_recording(file)
    assert len(recording.steps) == recording.model.history_steps + 11
    assert any(recorded.inputs.desire.any() for recorded in recording.steps)
    verdict, outputs = replayed(modeld, file, tmp_path / "out")
    valid = [frame_id for frame_id, event in outputs.items() if event.valid and frame_id <= 50]
    assert (verdict["compared"], verdict["difference"], verdict["same_model"]) == (len(valid), 0, True)
    assert len(valid) >= 10
    for frame_id in valid:
        assert outputs[frame_id].modelV2.rawPredictions == d.outputs[frame_id].modelV2.rawPredictions


def test_a_nan_comes_again_in_the_replay_and_its_repeats_are_not_saved(drive, modeld, hub, tmp_path):
    model = failing_after(tmp_path / "nan.onnx", 3)
    d = drive("--model", model, fault_seconds=1, manager=False)
    d.daemon.expect("recording faults")
    d.warm().frames(3).until(lambda: d.status.failures == 2, answered=False).daemon.stop()
    (file,) = (hub.home / "faults").iterdir()
    moved = model.rename(tmp_path / "moved.onnx")
    assert "name it with --model" in modeld.refuses("replay", file, "--out", tmp_path / "out")
    verdict, outputs = replayed(modeld, file, tmp_path / "out", "--model", moved)
    assert (verdict["not_finite_then"], verdict["not_finite_now"], list(outputs)) == ([4], [4], [1, 2, 3])


def test_format_1_opens():
    recording = read_recording(RELEASED)
    assert (recording.reason, recording.from_empty) == ("it gave a non-finite output", True)
    assert [np.isfinite(recorded.output).all() for recorded in recording.steps] == [True, False]
    assert recording.steps[0].vehicle.calibration == (0, 0, 0)


def test_a_damaged_recording_is_read_whole_or_refused(tmp_path):
    data, dice, refused = RELEASED.read_bytes(), np.random.default_rng(0), 0
    for attempt in range(150):
        damaged = bytearray(data[: dice.integers(len(data))] if attempt % 5 == 0 else data)
        if attempt % 5:
            damaged[-1 - dice.integers(len(data) if attempt % 2 else 700)] ^= 1 << dice.integers(8)
        (tmp_path / "x.npz").write_bytes(damaged)
        try:
            assert len(read_recording(tmp_path / "x.npz").steps) == 2
        except InputError:
            refused += 1
    assert refused > 75
