import pytest

from modeld.core.errors import InputError
from modeld.replay.notes import Notes
from modeld.replay.sources import NARROW_VIDEOS, QLOGS, RLOGS, Clip, find_drives

DONGLE, LOG_ID, OLD_ID = "a2a0ccea32023010", "000001a3--c20ba54385", "2023-07-27--13-01-19"


@pytest.fixture
def make(tmp_path):
    def touch(pattern, numbers=(0, 1, 2), files=("rlog.zst", "qlog.zst", "fcamera.hevc", "qcamera.ts")):
        for path in (tmp_path / pattern.format(n=number, file=file) for number in numbers for file in files):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()

    return touch


def names(*sources, notes=None):
    return [drive.names for drive in find_drives(list(map(str, sources)), notes or Notes())]


@pytest.mark.parametrize(
    ("pattern", "route"),
    [
        (f"realdata/{LOG_ID}--{{n}}/{{file}}", LOG_ID),
        (f"{DONGLE}_{LOG_ID}--{{n}}--{{file}}", f"{DONGLE}_{LOG_ID}"),
        (f"{DONGLE}|{OLD_ID}--{{n}}/{{file}}", f"{DONGLE}|{OLD_ID}"),
        (f"{DONGLE}|{OLD_ID}/{{n}}/{{file}}", f"{DONGLE}|{OLD_ID}"),
        (f"{DONGLE}/{LOG_ID}/{{n}}/{{file}}", LOG_ID),
        (f"{DONGLE}/{LOG_ID}--{{n}}/{{file}}", LOG_ID),
        (f"Chunk_1/{DONGLE}_{OLD_ID}/{{n}}/{{file}}", f"{DONGLE}_{OLD_ID}"),
        ("my drive--{n}/{file}", "my drive"),
    ],
)
def test_every_layout_is_one_route_in_numeric_order(make, tmp_path, pattern, route):
    make(pattern, range(8, 12))
    assert names(tmp_path) == [[f"{route}--{number}" for number in (8, 9, 10, 11)]]


@pytest.mark.parametrize("separator", "|_/")
@pytest.mark.parametrize(
    ("selection", "numbers"),
    [("", [0, 1, 2]), ("--1", [1]), ("/2", [2]), ("/-1", [2]), ("/1:", [1, 2]), ("/:-1/a", [0, 1])],
)
def test_a_route_name_is_found_among_a_devices_drives(make, tmp_path, monkeypatch, separator, selection, numbers):
    make(f"realdata/{LOG_ID}--{{n}}/{{file}}")
    make(f"realdata/{OLD_ID}--{{n}}/{{file}}")
    monkeypatch.setenv("LOG_ROOT", str(tmp_path / "realdata"))
    name = f"{DONGLE}{separator}{LOG_ID}{selection}"
    assert names(name) == names(tmp_path / "realdata" / name) == [[f"{LOG_ID}--{number}" for number in numbers]]


@pytest.mark.parametrize(
    ("source", "log", "video"),
    [
        ("r--0", "rlog.zst", "fcamera.hevc"),
        ("r/0/q", "qlog.zst", "fcamera.hevc"),
        ("r--0/qcamera.ts", "rlog.zst", "qcamera.ts"),
        ("r--0/qlog.zst", "qlog.zst", "fcamera.hevc"),
    ],
)
def test_the_best_files_are_used_unless_others_are_named(make, tmp_path, source, log, video):
    make("r--{n}/{file}")
    ((segment,),) = (drive.segments for drive in find_drives([str(tmp_path / source)], Notes()))
    assert (segment.find((*RLOGS, *QLOGS))[0].name, segment.find(NARROW_VIDEOS)[0].name) == (log, video)


def test_segments_named_one_by_one_are_one_route(make, tmp_path):
    make("r--{n}/{file}")
    assert names(tmp_path / "r--1", tmp_path / "r--0", tmp_path / "r--1") == [["r--0", "r--1"]]


def test_gaps_split_a_route_and_are_told(make, tmp_path):
    make("r--{n}/{file}", (0, 1, 3, 5))
    make("r--{n}/{file}", (4,), ["qlog.zst"])
    assert names(tmp_path, notes=(notes := Notes())) == [["r--0", "r--1"], ["r--3"], ["r--5"]]
    assert notes.warnings == [
        "r--4 has no road video, so it is left out",
        "segments are missing between r--1 and r--3; the history starts afresh there",
    ]


def test_a_folder_gives_its_plain_videos_but_not_our_overlays(make, tmp_path):
    make("{file}", (0,), ["Trip 1.MP4", "notes.txt", "._Trip 1.MP4", "out/r--0/rlog.zst", "out/r--0/overlay.mp4"])
    assert find_drives([str(tmp_path)], Notes()) == [Clip(tmp_path / "Trip 1.MP4")]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("absent", "does not exist"),
        ("r/7", "end at 2"),
        ("x" * 300, "does not exist"),
        ("logs--0", "there is no video"),
    ],
)
def test_what_names_nothing_is_refused(make, tmp_path, source, cause):
    make("r--{n}/{file}")
    make("logs--{n}/{file}", (0,), ["qlog.zst"])
    with pytest.raises(InputError, match=cause):
        names(tmp_path / source)


def test_no_video_is_passed_over_in_silence(make, tmp_path):
    make("{file}", (0,), ["a.mp4", "video.hevc", "dcamera.hevc"])
    assert names(tmp_path) == [[tmp_path.name], ["a"]]
    with pytest.raises(InputError, match="shows the driver"):
        names(tmp_path / "dcamera.hevc")
