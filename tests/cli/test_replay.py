import json
import os
import signal
import subprocess
import sys
from collections import Counter

import av
import pytest
import zstandard

from modeld.recordings.base import Diagnostics
from modeld.recordings.logs import read_log
from modeld_msgs import decode, service_of
from tests.cli.test_feed import play
from tests.support.data import reference
from tests.support.recordings import flat, write_route, write_segment, write_tracks, write_video

OUTPUTS = ("modelV2", "drivingModelData", "cameraOdometry")


def messages(folder, service):
    return [
        event for event in map(decode, read_log(folder / "rlog.zst", Diagnostics())) if service_of(event) == service
    ]


def untimed(events):
    return [
        getattr(event, event.which()).to_dict() | {"modelExecutionTime": 0, "valid": event.valid} for event in events
    ]


@pytest.fixture
def replay(modeld, standin, tmp_path):
    def run(*arguments, out="out", model=None):
        process = modeld(
            "replay", *arguments, "--model", model or standin(), "--device", "cpu", "--out", tmp_path / out, "--json"
        )
        return json.loads(process.output)

    return run


@pytest.mark.long
def test_every_real_video(replay, tmp_path):
    report = replay(reference("data/real"))
    spans = {
        entry["segment"]: (entry["first_frame_id"], entry["last_frame_id"], entry["frames"])
        for entry in report["segments"]
    }
    assert spans == {
        "demo--0": (2, 1201, 1200),
        "night--1": (1202, 2401, 1200),
        "snow--1": (1299, 2498, 1200),
        "udacity-highway": (0, 176, 177),
    }
    assert report["warnings"] == [f"night--{n} has no road video, so it is left out" for n in (0, 2)]
    for name, (first, last, _) in spans.items():
        assert [(event.modelV2.frameId, event.valid) for event in messages(tmp_path / "out" / name, "modelV2")] == [
            (n, True) for n in range(first, last + 1)
        ]


def test_a_real_segment_without_video_says_so(modeld, tmp_path):
    assert "there is no video in" in modeld.refuses(
        "replay", reference("data/real/night--0"), "--model", "sample", "--out", tmp_path
    )


def test_a_full_size_route_is_repeatable_and_carries_its_history(replay, tmp_path):
    write_route(tmp_path / "in" / "a b|c", 3, range(70_000, 70_012), (1928, 1208))
    assert replay(tmp_path / "in")["frames"] == replay(tmp_path / "in" / "a b|c", out="again")["frames"] == 36
    replay(tmp_path / "in" / "a b|c--2", out="alone")
    first, again, alone = (
        [untimed(messages(tmp_path / out / "a b|c--2", service)) for service in OUTPUTS]
        for out in ("out", "again", "alone")
    )
    assert first == again
    assert [(model["frameId"], model["frameIdExtra"]) for model in first[0]] == [(n, n) for n in range(70_024, 70_036)]
    assert first[0][0]["position"] != alone[0][0]["position"]
    assert [
        event.sentinel.type for n in range(3) for event in messages(tmp_path / "out" / f"a b|c--{n}", "sentinel")
    ] == [*("startOfRoute", "endOfSegment", "startOfSegment", "endOfSegment", "startOfSegment", "endOfRoute")]


@pytest.mark.parametrize("kind", ["segment", "clip"])
def test_it_gives_what_feed_and_run_give(replay, modeld, bus, standin, tmp_path, kind):
    if kind == "segment":
        source = (write_segment(tmp_path / "drive", range(20)),)
    else:
        source = (write_video(tmp_path / "drive.mp4", range(20)), "--fov", 100, "--pitch", 0.02, "--speed", 9)
    replay(*source)
    live, _ = play(modeld, bus, ("--model", standin(), "--device", "cpu"), source, 19)
    for service in OUTPUTS:
        assert untimed(live[service]) == untimed(messages(tmp_path / "out" / "drive", service))


def test_openpilots_own_reader_opens_the_log(replay, tmp_path):
    replay(write_segment(tmp_path / "r--0", range(40, 50)))
    script = """
import json, sys
from openpilot_logging.logreader import LogReader
log = list(LogReader(sys.argv[1]))
models = [m.modelV2 for m in log if m.which() == "modelV2"]
models = [[m.frameId, m.leadsV3[2].xStd[5], m.action.desiredCurvature] for m in models]
print(json.dumps([[m.which() for m in log], models]))
"""
    result = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "out/r--0/rlog.zst"], check=True, capture_output=True
    )
    services, models = json.loads(result.stdout)
    ours = [event.modelV2 for event in messages(tmp_path / "out/r--0", "modelV2")]
    assert (services[0], services[-1], [Counter(services)[service] for service in OUTPUTS]) == (
        "initData",
        "sentinel",
        [10] * 3,
    )
    assert models == [[model.frameId, model.leadsV3[2].xStd[5], model.action.desiredCurvature] for model in ours]


def test_the_overlay_of_a_model_and_of_a_recording(replay, modeld, tmp_path):
    replay(write_video(tmp_path / "tall.mp4", range(5), (120, 214)), "--video", model="sample")
    modeld("replay", reference("data/real/demo--0"), "--recorded", "--frames", "800:805", "--out", tmp_path / "out")
    for name, size in (("tall", (1024, 1024)), ("demo--0", (1024, 898))):
        with av.open(tmp_path / "out" / name / "overlay.mp4") as video:
            assert [(frame.width, frame.height) for frame in video.decode(video=0)] == [size] * 5
    assert not (tmp_path / "out/demo--0/rlog.zst").exists()
    assert "no recorded modelV2" in modeld.refuses(
        "replay", tmp_path / "tall.mp4", "--recorded", "--out", tmp_path / "out"
    )


def test_calibrate_finds_a_dashcams_pitch(replay, tmp_path):
    (segment,) = replay(reference("data/real/udacity-highway.mp4"), "--calibrate", model="sample")["segments"]
    # The road's lines meet 35 pixels below the picture's centre, and the assumed focal length is 686.
    assert segment["estimated_calibration"] == pytest.approx([0, -0.051, 0], abs=0.012)
    logged = messages(tmp_path / "out/udacity-highway", "liveCalibration")[-1].liveCalibration.rpyCalib
    assert list(logged) == pytest.approx(segment["estimated_calibration"], abs=0.003)


def test_a_bad_source_does_not_stop_the_good_ones(modeld, standin, tmp_path):
    (tmp_path / "bad.mp4").write_text("rubbish")
    sources = tmp_path / "bad.mp4", write_video(tmp_path / "good.mp4", range(3))
    assert "bad.mp4 as video" in modeld.refuses("replay", *sources, "--model", standin(), "--out", tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["good"]


@pytest.mark.parametrize("log", ["rlog.zst", "qlog.zst"])
def test_a_recording_is_never_overwritten(modeld, standin, tmp_path, log):
    before = {path: path.read_bytes() for path in write_segment(tmp_path / "r--0", range(3), log=log).iterdir()}
    assert "holds a recording" in modeld.refuses("replay", tmp_path / "r--0", "--model", standin(), "--out", tmp_path)
    assert {path: path.read_bytes() for path in (tmp_path / "r--0").iterdir()} == before


@pytest.mark.parametrize("stop", [pytest.param(signal.SIGINT, marks=pytest.mark.long), signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_replay_leaves_the_earlier_output_whole(replay, modeld, standin, tmp_path, stop):
    replay(clip := write_video(tmp_path / "clip.mp4", range(3)), "--video")
    before = {path: path.read_bytes() for path in (tmp_path / "out/clip").iterdir()}
    write_video(clip, range(600), times_s=range(600))
    process = modeld.start("replay", clip, "--model", standin(), "--video", "--out", tmp_path / "out").expect(
        "no wide camera"
    )
    while len(list((tmp_path / "out/clip").iterdir())) <= len(before) and process.popen.poll() is None:
        os.sched_yield()
    process.popen.send_signal(stop)
    process.wait(-stop if stop == signal.SIGKILL else 128 + stop)
    assert {path: path.read_bytes() for path in before} == before
    replay(clip, "--video", "--frames", ":2")
    assert set((tmp_path / "out/clip").iterdir()) == set(before)


@pytest.mark.timeout(1200)
def test_memory_stays_flat_over_segments(standin, tmp_path, long):
    frames, size = (1200, (1928, 1208)) if long else (60, (964, 604))
    first = write_route(tmp_path / "in" / "r", 10, range(frames), size)

    def peak_kb(source):
        # A process inherits its parent's peak, so the replay reports its own high-water mark.
        script = "import modeld.cli\ntry: modeld.cli.main()\nfinally: print(open('/proc/self/status').read())"
        command = [
            sys.executable,
            "-c",
            script,
            "replay",
            source,
            "--model",
            standin(),
            "--device",
            "cpu",
            "--out",
            tmp_path / "out",
        ]
        return int(
            subprocess.run(command, check=True, capture_output=True, text=True).stdout.split("VmHWM:")[1].split()[0]
        )

    one, ten = peak_kb(first), peak_kb(tmp_path / "in")
    print(f"peak memory: {one // 1024} MB for one segment, {ten // 1024} MB for ten")
    assert ten < 1.2 * one


def test_a_refused_log_costs_only_its_own_segment(modeld, standin, tmp_path):
    for number in range(3):
        write_segment(tmp_path / "in" / f"r--{number}", range(3 * number, 3 * number + 3), number)
    (tmp_path / "in/r--1/rlog.zst").write_bytes(zstandard.compress(bytes(64 << 20)) * 10)
    assert "inflates past" in modeld.refuses("replay", tmp_path / "in", "--model", standin(), "--out", tmp_path / "out")
    assert [len(messages(folder, "modelV2")) for folder in sorted((tmp_path / "out").iterdir())] == [3, 3]


def test_a_frame_range_need_only_meet_one_drive(replay, modeld, standin, tmp_path):
    for number in (0, 2):
        write_segment(tmp_path / "in" / f"r--{number}", range(10 * number, 10 * number + 5), number)
    assert replay(tmp_path / "in", "--frames", "21:23", "--video")["frames"] == 2
    assert "from an earlier run" in replay(tmp_path / "in", "--frames", "21:23")["warnings"][-1]
    missed = modeld.start(
        "replay", tmp_path / "in", "--model", standin(), "--out", tmp_path / "out", "--frames", "50:", "--json"
    ).wait(2)
    (logged,), (reported,) = missed.errors, json.loads(missed.output)["errors"]
    assert "range of --frames" in reported
    assert reported in logged


def test_drives_that_share_a_name_keep_their_chosen_track_and_can_be_printed(replay, modeld, tmp_path):
    for day in ("mon", "tue"):
        (tmp_path / "in" / day).mkdir(parents=True)
        write_tracks(tmp_path / "in" / day / "cam.mkv", flat([50] * 5), flat([90] * 2))
    report = replay(tmp_path / "in", "--track", 2)
    assert [(each["segment"], each["frames"]) for each in report["segments"]] == [("mon_cam", 2), ("tue_cam", 2)]
    printed = map(json.loads, modeld("log", tmp_path / "out", "-s", "modelV2").output.splitlines())
    assert [record["segment"] for record in printed] == ["mon_cam"] * 2 + ["tue_cam"] * 2


@pytest.mark.parametrize(
    ("behaviour", "assumed"),
    [
        ("0.9.7", "a lateral_delay of 0.2 s"),
        ("0.11.1", "a lateral_delay of 0 s and a longitudinal_delay of 0.15 s"),
    ],
)
def test_delays_that_a_log_lacks_are_told(replay, tmp_path, behaviour, assumed):
    report = replay(write_segment(tmp_path / "r--0", range(3)), "--behaviour", behaviour)
    assert f"no logged delay; assuming {assumed} (see the settings)" in report["assumptions"]
