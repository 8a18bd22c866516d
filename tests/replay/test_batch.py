"""Lead-ins, and what a rerun may skip."""

import os
import shutil
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from modeld.core.calibrator import Calibrator
from modeld.engines.cuda import early_context
from modeld.models.reader import read_contract
from modeld.recordings import route as routes
from modeld.recordings.base import Diagnostics, ReadOptions
from modeld.recordings.gpu_video import on_the_processor
from modeld.recordings.reader import read_frames
from modeld.recordings.sources import Route, Segment, find_drives
from modeld.recordings.video import Video
from modeld.replay import job as jobs
from modeld.replay import receipts
from modeld.replay import runner as runners
from modeld.replay.batch import BatchOptions, Split, run_batch, tasks_of
from modeld.replay.gpu_plan import GpuShare
from modeld.replay.job import ModelSpec
from modeld.replay.replay import ROAD, Replay
from modeld.replay.steps import LoadedModel, run_model, steps_of
from modeld.settings import Settings
from modeld.util.errors import DeviceError, ModeldError, OutOfMemory
from modeld.util.files import source_digest
from modeld_msgs import decode, encode, service_of
from tests.engines.test_early_context import Driver
from tests.support.gpu_decoders import SoftwareDecoders
from tests.support.recordings import RPY, eof_ns, number_in, segment_events, write_segment, write_video

SIZE = (96, 64)


@pytest.mark.parametrize(
    ("split", "wanted"),
    [(Split.SEGMENTS, [(0,), (2,), (3,)]), (Split.RUNS, [(0,), (2, 3)]), (Split.ROUTES, [(0, 2, 3)])],
)
def test_only_what_is_unfinished_is_shared_out(tmp_path, split, wanted):
    route = Route(tuple(Segment("r", number, tmp_path) for number in range(5)))
    assert [task.wanted for task in tasks_of(route, {"r--1", "r--4"}, split, None)] == wanted


def test_a_gpu_gets_parts_that_a_resumed_run_cuts_in_the_same_places(tmp_path):
    route = Route(tuple(Segment("r", number, tmp_path) for number in range(10)))
    assert [task.wanted for task in tasks_of(route, {"r--0", "r--6"}, Split.PARTS, None)] == [
        *((1, 2, 3), (4, 5)),
        *((7,), (8, 9)),
    ]


def write_route(folder, lengths, *, speed=lambda _: 20.0, unlogged=()):
    for number, length in enumerate(lengths):
        ids = range(first := 7 + sum(lengths[:number]), first + length)
        log, events = None if number in unlogged else "rlog", segment_events(ids, number, speed=speed)
        write_segment(folder / f"r--{number}", ids, size=SIZE, log=log, events=events)
    return folder


def lead_in_ids(folder):
    """For the last segment, with a history of 10 steps. Each picture shows its frame id."""
    (route,) = find_drives([str(folder)], diagnostics := Diagnostics())
    found = routes.find_lead_in(route.segments[:-1], 10, diagnostics)
    frames = list(read_frames(Route((*found.segments, route.segments[-1])), ReadOptions(), diagnostics, found))
    assert [[number_in(each.image) for each in frame.cameras] for frame in frames] == [
        [frame.frame_id] * 2 for frame in frames
    ]
    assert not diagnostics.warnings
    return [frame.frame_id for frame in frames if frame.segment != route.names[-1]], found.from_start


@pytest.mark.parametrize(
    ("lengths", "options", "expected"),
    [
        ((5, 50, 2), {}, (range(47, 62), False)),
        ((20, 4, 4, 2), {}, (range(20, 35), False)),
        ((4, 4, 2), {}, (range(7, 15), True)),
        ((5, 5, 20, 2), {"unlogged": (1, 2, 3)}, (range(22, 37), False)),
        ((30, 20, 2), {"speed": lambda frame_id: float(frame_id <= 30)}, (range(16, 57), False)),
        ((5, 20, 2), {"speed": lambda _: 0.0}, (range(17, 32), False)),
    ],
    ids=["within one", "across short ones", "from the start", "without logs", "standing", "never moved"],
)
def test_a_lead_in(tmp_path, monkeypatch, lengths, options, expected):
    monkeypatch.setattr(routes, "FILTER_FRAMES", 5)
    assert lead_in_ids(write_route(tmp_path, lengths, **options)) == (list(expected[0]), expected[1])


def test_guessed_frame_ids_are_the_same_after_a_lead_in(tmp_path, monkeypatch):
    """A qlog with no index, and one camera state in 20. Only the first log begins with its video."""
    monkeypatch.setattr(routes, "FILTER_FRAMES", 2)
    for number in range(3):
        ids = range(100 + 12 * number, 112 + 12 * number)
        state = {"frameId": ids[6], "timestampEof": eof_ns(ids[6])}
        events = [encode("carState", {"vEgo": 20}, time_ns=eof_ns(ids[4 if number else 0]))]
        events.append(encode("roadCameraState", state, time_ns=eof_ns(ids[6])))
        write_segment(tmp_path / f"r--{number}", ids, size=SIZE, videos=["fcamera.hevc"], log="qlog", events=events)
    (route,) = find_drives([str(tmp_path)], diagnostics := Diagnostics())
    lead_in = routes.find_lead_in(route.segments[:2], 2, diagnostics)
    for drive, found in ((route, None), (Route((*lead_in.segments, route.segments[2])), lead_in)):
        frames = read_frames(drive, ReadOptions(), diagnostics, found)
        assert [frame.frame_id for frame in frames if frame.segment == "r--2"] == list(range(124, 136))


def test_calibrating_keeps_the_logged_camera_height(tmp_path):
    events = [event for event in segment_events(range(6)) if service_of(decode(event)) != "liveCalibration"]
    for frame_id, height_m in ((0, 1.5), (3, 1.75)):
        events.append(
            encode("liveCalibration", {"rpyCalib": list(RPY), "height": [height_m]}, time_ns=eof_ns(frame_id))
        )
    (drive,) = find_drives([str(write_segment(tmp_path / "r--0", range(6), size=SIZE, events=events))], Diagnostics())
    steps = steps_of(read_frames(drive, ReadOptions(), Diagnostics()), Settings().vehicle, Calibrator())
    assert [step.vehicle.camera_height_m for step in steps] == [1.5] * 3 + [1.75] * 3


def test_a_worker_reads_the_model_again_only_if_its_file_changed(standin, tmp_path, monkeypatch):
    path, reads = shutil.copy(standin(), tmp_path / "model.onnx"), []
    spec = ModelSpec.of(read_contract(path), Settings(device="cpu", engine="onnxruntime").engine_options)
    monkeypatch.setattr(
        jobs, "read_contract", lambda *files, **rest: reads.append(files) or read_contract(*files, **rest)
    )
    with spec.open(None):
        assert not reads
    shutil.copy(standin(stateful=False), path)
    with pytest.raises(ModeldError, match="not the file that the command read"), spec.open(None):
        pass


def test_a_raw_video_is_decoded_only_from_the_keyframe_that_is_needed(tmp_path):
    path = write_video(tmp_path / "v.hevc", range(40), SIZE, codec="libx265", container="hevc")
    # A car writes the parameter sets once, and x265 before each keyframe.
    units = path.read_bytes().split(b"\0\0\1")
    path.write_bytes(
        b"\0\0\1".join(unit for at, unit in enumerate(units) if at < 4 or unit[0] >> 1 not in (32, 33, 34))
    )
    video = Video(path, Diagnostics())
    pictures = [(each.position, number_in(video.image(each))) for each in video.pictures(by_packet=True, start=33)]
    assert 15 < pictures[0][0] <= 33
    assert pictures == [(number, number) for number in range(pictures[0][0], 40)]


def test_the_history_is_unfilled_again_after_a_gap_or_a_bad_output(standin, tmp_path):
    write_segment(tmp_path / "r--0", [*range(12), *range(50, 54)], size=SIZE)
    real = read_contract(standin())
    contract = SimpleNamespace(
        **{name: getattr(real, name) for name in ("heads", "behaviour", "view", "big", "output_size")}, history_steps=3
    )
    values = iter([0] * 5 + [np.nan] + [0] * 10)
    engine = SimpleNamespace(reset=lambda: None, step=lambda *_: np.full(real.output_size, next(values), np.float32))
    steps = steps_of(
        read_frames(find_drives([str(tmp_path)], Diagnostics())[0], ReadOptions(), Diagnostics()), Settings().vehicle
    )
    states = [
        "x" if not each.finite else "#" if each.history_full else "."
        for each in run_model(steps, LoadedModel(contract, engine), Settings(), None, Diagnostics())
    ]
    assert "".join(states) == "...##x...###...#"


@pytest.fixture
def rerun(standin, tmp_path, monkeypatch):
    """Replays three short segments, and returns the numbers of those that were not skipped."""
    monkeypatch.setattr(routes, "FILTER_FRAMES", 2 - read_contract(standin()).history_steps)
    write_route(tmp_path / "in", (3, 3, 3))

    def run(source="in", model=None, read_options=None, options=None, **settings):
        settings, diagnostics = Settings(device="cpu", **settings), Diagnostics()
        chosen = ModelSpec.of(read_contract(model or standin(), behaviour=settings.behaviour), settings.engine_options)
        job = Replay(tmp_path / "out", settings, read_options or ReadOptions(), {ROAD: chosen})
        run.batch = run_batch(
            job,
            find_drives([str(tmp_path / source)], diagnostics),
            options or BatchOptions(),
            diagnostics,
            lambda *_: None,
        )
        run.diagnostics = diagnostics
        return sorted(int(name[-1]) for name in run.batch.receipts.keys() - run.batch.skipped)

    assert run() == [0, 1, 2]
    return run


def test_a_rerun_is_keyed_by_model_and_settings(rerun, standin):
    assumed = rerun.diagnostics.assumptions
    assert rerun(metrics_port=9, cameras="64x64") == []
    assert rerun.diagnostics.assumptions == assumed != []
    changes = {}
    for change in (
        {"model": standin(stateful=False)},
        {"behaviour": "lateral_smoothing=0.2"},
        {"lateral_delay": 0.3},
        {"kernels": "general"},
        {"read_options": ReadOptions(pitch_rad=0.1)},
        {"options": BatchOptions(redo=True)},
    ):
        assert rerun(**(changes := changes | change)) == [0, 1, 2], change


def test_a_rerun_is_keyed_by_what_each_segment_was_made_from(rerun, tmp_path):
    os.utime(tmp_path / "in/r--1/rlog", (5, 5))
    assert rerun() == [1, 2]
    assert rerun() == []
    assert rerun(options=BatchOptions(exact=True)) == [1, 2]  # they had only a lead-in
    assert rerun(options=BatchOptions(exact=True)) == rerun() == []
    assert rerun("in/r--2") == [2]
    assert rerun() == [2]  # alone, it had no history


@pytest.mark.parametrize("damage", ["rlog.zst", "receipt.json"])
def test_a_partial_result_is_not_taken_for_a_whole_one(rerun, tmp_path, damage):
    (path := tmp_path / "out/r--1" / damage).write_bytes(path.read_bytes()[:-9])
    assert rerun() == [1]


def test_a_broken_segment_is_reported_each_time_and_stops_no_other(rerun, tmp_path):
    for name in ("fcamera.hevc", "ecamera.hevc"):
        (tmp_path / "in/r--1" / name).write_text("rubbish")
    for redone in ([2], []):
        assert rerun() == redone
        assert (rerun.batch.failures, rerun.batch.exit_code) == ({"r--1": "r--1 has no video that can be decoded"}, 2)


def test_an_unforeseen_error_costs_only_the_segments_that_meet_it(rerun, monkeypatch):
    def faulty(self, picture, **options):
        if "r--0" in str(self._source):
            raise ZeroDivisionError("odd footage")
        return real(self, picture, **options)

    real = Video.image
    monkeypatch.setattr(Video, "image", faulty)
    assert rerun(options=BatchOptions(redo=True)) == [2]
    assert rerun.batch.failures["r--0"] == "r--0 could not be replayed: ZeroDivisionError: odd footage"


def test_a_failed_gpu_is_not_blamed_on_the_recording(rerun, monkeypatch):
    def faulty(*_):
        raise DeviceError("the GPU has fallen off the bus")

    monkeypatch.setattr(Video, "image", faulty)
    with pytest.raises(DeviceError):
        rerun(options=BatchOptions(redo=True))


def test_a_run_that_needs_no_gpu_lets_go_of_the_one_opened_for_it(tmp_path, monkeypatch):
    driver = Driver()
    monkeypatch.setattr(early_context, "_library", lambda: driver)
    early_context.begin(0)
    early_context._unclaimed[0].join()
    assert driver.contexts
    drives = find_drives([str(write_route(tmp_path / "in", [2]))], diagnostics := Diagnostics())
    job = Replay(tmp_path / "out", Settings(), ReadOptions(), {}, video=True, recorded=True)
    run_batch(job, drives, BatchOptions(), diagnostics, lambda *_: None)
    assert not driver.contexts


def test_a_missing_source_folder_is_an_error(tmp_path):
    with pytest.raises(ModeldError, match=r"cannot read the source folder .*moved"):
        source_digest(tmp_path, tmp_path / "moved")


def test_the_key_covers_all_that_can_change_a_result(standin, tmp_path, monkeypatch):
    class Later(Settings):
        added_next_year: int = 0

    def key(settings=None, **fields):
        settings = settings or Later(device="cpu", engine="tinygrad", home=tmp_path)
        chosen = ModelSpec.of(read_contract(standin()), settings.engine_options).placed()
        return receipts.digest(replace(Replay(tmp_path, settings, ReadOptions(), {ROAD: chosen}), **fields).key_parts)

    def write(name):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)

    for package in (receipts.modeld, receipts.modeld_msgs):
        write(name := f"{package.__name__}/__init__.py")
        monkeypatch.setattr(package, "__file__", str(tmp_path / name))
    monkeypatch.setattr(jobs, "program_digest", receipts.program_digest.__wrapped__)
    monkeypatch.setattr(jobs, "library_versions", receipts.library_versions.__wrapped__)
    monkeypatch.setattr("modeld.engines.tinygrad.library_folder", lambda: tmp_path / "tinygrad")
    write("tinygrad/__init__.py")
    keys = [key(), key(video=True), key(Later(device="cpu", engine="tinygrad", home=tmp_path, added_next_year=1))]
    write("modeld/__pycache__/app.pyc")
    assert key(out=tmp_path / "elsewhere") == keys[0]
    for name in ("modeld/norm.cu", "modeld/catalog.toml", "modeld_msgs/car.capnp", "tuned/CPU.json", "tinygrad/uop.py"):
        write(name)
        keys.append(key())
    real = receipts.metadata.version
    monkeypatch.setattr(receipts.metadata, "version", lambda name: "99" if name == "av" else real(name))
    keys.append(key())
    monkeypatch.setattr(jobs, "hardware_name", lambda _: "2 cores of another CPU")
    keys.append(key())
    assert len(set(keys)) == len(keys)


def test_a_task_that_finds_the_gpu_full_is_decoded_on_the_processor(standin, tmp_path, monkeypatch):
    (drive,) = find_drives([str(write_route(tmp_path / "in", [20]))], Diagnostics())
    settings, real_read = Settings(device="cpu"), runners.read_frames
    spec = ModelSpec.of(read_contract(standin()), settings.engine_options).placed()
    job = Replay(tmp_path / "out", settings, ReadOptions(), {ROAD: spec})

    def read(part, options, *rest):
        if options.gpu:
            raise OutOfMemory("the decoders have taken it all")
        return real_read(part, options, *rest)

    monkeypatch.setattr(runners, "read_frames", read)
    with closing(runners.JobRunner(job, receipts.program_digest(), GpuShare(), None)) as runner:
        runner._read_options = ReadOptions(gpu=SoftwareDecoders())
        (receipt,) = runner(runners.Task(drive, (0,), False, receipts.ReceiptKeys("", drive))).values()
    assert (receipt.frames, receipt.warnings) == (20, [on_the_processor("the GPU is short of memory")])
