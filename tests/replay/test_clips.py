import av
import numpy as np
import pytest

from modeld.core.errors import InputError
from modeld.core.nv12 import Image, Nv12
from modeld.replay.clip import resampled
from tests.replay.test_routes import Played
from tests.support.recordings import number_in, write_video


@pytest.mark.parametrize(
    ("times_s", "taken"),
    [
        (np.arange(4) / 20, [0, 1, 2, 3]),
        (np.arange(12) / 60 + 7, [0, 3, 6, 9]),
        (np.arange(6) / 25, [0, 1, 3, 4, 5]),
        (np.arange(3) / 8, [0, 0, 1, 1, 2, 2, 2]),
        ([0, 0.05, 0.24, 0.25, 0.26, 0.3], [0, 1, 1, 2, 2, 3, 5]),
        ([0, 0.05, 900, 900.05], [0, 1, 2, 3]),
        ([5, 5.05, 0, 0.05], [0, 1, 2, 3]),
        ([3], [0]),
        ([], []),
    ],
)
def test_resampling_takes_the_nearest_picture(times_s, taken):
    assert list(resampled((time_s, n) for n, time_s in enumerate(times_s))) == taken


def with_audio(output, _):
    audio = output.add_stream("aac", 48_000)

    def finish():
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 48_000), np.float32), "fltp", "mono")
        silence.sample_rate, silence.pts = 48_000, 0
        output.mux([*audio.encode(silence), *audio.encode(None)])

    return finish


def test_a_variable_rate_an_audio_track_and_an_awkward_name(tmp_path):
    times_s = [n / 40 for n in range(8)] + [0.2 + n / 20 for n in range(4)]
    played = Played(write_video(tmp_path / "a: b|c 100%d.mkv", range(12), times_s=times_s, prepare=with_audio))
    assert (played.ids, played.shown) == (list(range(8)), [[n] for n in (0, 2, 4, 6, 8, 9, 10, 11)])
    assert [note.split(": ")[2].split(";")[0] for note in played.notes.assumptions] == [
        "no intrinsics",
        "no calibration",
        "no speed",
        "no wide camera",
    ]


@pytest.mark.parametrize("degrees", [90, 180, -90])
def test_rotation_metadata_is_obeyed(tmp_path, degrees):
    path = write_video(tmp_path / "phone.mp4", [1234], prepare=lambda _, stream: stream.set_display_rotation(degrees))
    ((shot,),) = (tick.shots for tick in Played(path).ticks)
    turned_back = np.rot90(shot.image.layout.planes(shot.image.pixels)[0], -degrees // 90)
    assert number_in(Image(np.r_[turned_back.ravel(), np.zeros(192 * 60, np.uint8)], Nv12.packed(192, 120))) == 1234


@pytest.mark.parametrize(("size", "used"), [((321, 201), (320, 200)), ((8200, 100), (4096, 48))])
def test_an_odd_or_huge_size_keeps_its_field_of_view(tmp_path, size, used):
    with av.open(tmp_path / "odd.mkv", "w") as output:
        stream = output.add_stream("ffv1", 20, width=size[0], height=size[1], pix_fmt="yuv444p10le")
        output.mux(
            [*stream.encode(av.VideoFrame.from_ndarray(np.full((*size[::-1], 3), 200, np.uint8))), *stream.encode(None)]
        )
    ((_, camera),) = Played(tmp_path / "odd.mkv", focal_px=size[0]).worlds[0].declared_cameras
    assert (camera.width, camera.height, camera.fx) == (*used, pytest.approx(used[0]))


@pytest.mark.parametrize("content", [b"", b"some text", b"\0\0\0\x18ftypmp42" + bytes(100)])
def test_what_is_no_video_is_refused(tmp_path, content):
    (tmp_path / "clip.mp4").write_bytes(content)
    with pytest.raises(InputError, match=r"clip\.mp4"):
        Played(tmp_path / "clip.mp4")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"pitch_rad": 3}, "in radians"),
        ({"fov_deg": 1.2}, "in degrees"),
        ({"speed_mps": float("nan")}, "--speed"),
        ({"fov_deg": 60, "focal_px": 9}, "give one"),
    ],
)
def test_impossible_flags_name_their_unit(tmp_path, flags, cause):
    with pytest.raises(InputError, match=cause):
        Played(write_video(tmp_path / "clip.mp4", [0]), **flags)


def test_a_raw_stream_plays_at_the_rate_that_it_declares(tmp_path):
    with av.open(tmp_path / "raw.h264", "w") as output:
        stream = output.add_stream("libx264", 40, width=64, height=48)
        for number in range(40):
            frame = av.VideoFrame.from_ndarray(np.zeros((48, 64, 3), np.uint8))
            frame.pts = number
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    played = Played(tmp_path / "raw.h264")
    assert len(played.ids) == 20
    assert "taking it as 40 frames a second" in played.notes.assumptions[0]


def test_a_clip_that_is_cut_off(tmp_path):
    path = write_video(tmp_path / "clip.mkv", range(100))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    played = Played(path)
    assert 30 < len(played.ids) < 70
    assert len(played.notes.warnings) == 1
