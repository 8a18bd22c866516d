"""Each case runs on software decoders, and on a card where there is one. The pixels must be the processor's."""

import random
from contextlib import closing
from fractions import Fraction

import av
import numpy as np
import pytest

from modeld.core.nv12 import DeviceImage
from modeld.engines.cuda.shared_gpu import SharedGpu
from modeld.recordings.base import Diagnostics
from modeld.recordings.gpu_video import GpuDecoders, Stream, on_the_processor, pieces
from modeld.recordings.video import Video
from tests.support.gpu_decoders import SoftwareDecoders

FRAMES, SIZE = 90, (208, 152)  # NVDEC takes no HEVC under 144 pixels
CLOSED = "bframes=0:keyint=15:min-keyint=15:scenecut=0:open-gop=0"


@pytest.fixture(params=["software", pytest.param("card", marks=pytest.mark.gpu)])
def decoders(request):
    if request.param == "software":
        yield SoftwareDecoders()
        return
    with closing(SharedGpu(0)) as gpu, closing(GpuDecoders(gpu, 4)) as decoders:
        yield decoders


def write(path, codec="libx264", rules=CLOSED, size=SIZE, frames=FRAMES, rotation=0, **attributes):
    noise = (
        np.random.default_rng(0).integers(0, 256, (size[1] // 8, size[0] // 8, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    )
    options = {"preset": "ultrafast", "x264-params": rules, "x265-params": f"{rules}:log-level=none"}
    with av.open(str(path), "w") as output:
        stream = output.add_stream(codec, 20, options, width=size[0], height=size[1], **attributes)
        if rotation:
            stream.set_display_rotation(rotation)
        for number in range(frames):
            output.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(noise, 3 * number, 1), format="rgb24")))
        output.mux(stream.encode(None))
    return path


def read(path, gpu, start=0, **options):
    """Each picture's position, time and planes; how many were on the GPU; and the warnings."""
    diagnostics, pictures, on_gpu = Diagnostics(), [], 0
    with closing(Video(path, diagnostics, gpu=gpu, **options)) as video:
        for picture in video.pictures(by_packet=True, start=start):
            if isinstance(image := video.image(picture), DeviceImage):
                image, on_gpu = image.download(), on_gpu + 1
            planes = b"".join(plane.tobytes() for plane in image.layout.planes(image.pixels))
            pictures.append((picture.position, picture.time_s, planes))
    return pictures, on_gpu, diagnostics.warnings


def assert_as_on_the_processor(path, gpu, **options):
    (pictures, on_gpu, warnings), (expected, _, own) = read(path, gpu, **options), read(path, None, **options)
    assert [each[:2] for each in pictures] == [each[:2] for each in expected]
    assert [at for at, (ours, theirs) in enumerate(zip(pictures, expected, strict=True)) if ours != theirs] == []
    assert set(own) <= set(warnings)
    return on_gpu, "".join(warning for warning in warnings if warning not in own)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.hevc", {"codec": "libx265"}),
        ("a.ts", {}),
        ("a.mp4", {}),
        ("a.mkv", {"codec": "libx265"}),
        ("reordered.mp4", {"rules": "bframes=2:keyint=15"}),
        ("open.mp4", {"codec": "libx265", "rules": "bframes=2:keyint=15:open-gop=1"}),
        ("no-idr.hevc", {"codec": "libx265", "rules": "bframes=0:keyint=15:open-gop=1"}),
        ("refreshed.ts", {"rules": "bframes=0:keyint=15:intra-refresh=1"}),
        ("one-group.h264", {"rules": "bframes=0:keyint=500:scenecut=0"}),
    ],
)
def test_all_of_a_plain_video_is_decoded_on_the_gpu(tmp_path, decoders, name, options):
    path = write(tmp_path / name, **options)
    for _ in range(2):  # the second time with used decoders
        assert assert_as_on_the_processor(path, decoders) == (FRAMES, "")


def test_a_raw_stream_starts_at_the_keyframe_before_a_position(tmp_path, decoders):
    assert assert_as_on_the_processor(write(tmp_path / "a.hevc", "libx265"), decoders, start=50) == (FRAMES - 45, "")


def test_a_segments_colour_tags_are_ignored_on_the_gpu_too(tmp_path, decoders):
    path = write(tmp_path / "a.ts", pix_fmt="yuvj420p", colorspace=1)
    assert assert_as_on_the_processor(path, decoders, as_stored=True) == (FRAMES, "")


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("a.avi", {"codec": "mpeg4"}, "not H.264 or HEVC"),
        ("a.mp4", {"pix_fmt": "yuv444p"}, "not H.264 or HEVC in 8-bit 4:2:0"),
        ("a.mp4", {"rotation": 90}, "rotated"),
        ("a.mp4", {"rotation": 180}, "rotated"),
        ("a.mp4", {"colorspace": 1}, "colours"),
        ("a.mp4", {"pix_fmt": "yuvj420p"}, "colours"),
        ("a.mp4", {"pix_fmt": "yuv420p10le"}, "not H.264 or HEVC in 8-bit 4:2:0"),
        ("a.mp4", {"rules": f"{CLOSED}:tff=1"}, "interlaced"),
        ("a.mp4", {"sample_aspect_ratio": Fraction(4, 3)}, "scaled"),
    ],
)
def test_other_videos_are_left_to_the_processor_with_the_reason(tmp_path, decoders, name, options, reason):
    on_gpu, warning = assert_as_on_the_processor(write(tmp_path / name, frames=20, **options), decoders)
    assert on_gpu == 0
    assert reason in warning


@pytest.mark.parametrize("tags", [{"color_trc": 16}, {"color_trc": 18}, {"color_primaries": 9}])
def test_hdr_and_wide_gamut_are_left_to_the_processor_even_in_8_bits(tmp_path, decoders, tags):
    with closing(
        Video(write(tmp_path / "a.mp4", frames=3, **tags), diagnostics := Diagnostics(), gpu=decoders)
    ) as video:
        assert [picture.on_gpu for picture in video.pictures()] == [False] * 3
    assert ["its colours have to be converted" in warning for warning in diagnostics.warnings] == [True]


def test_the_processor_takes_over_where_interlacing_starts(tmp_path, decoders):
    parts = (write(tmp_path / f"{n}.h264", rules=CLOSED + ":tff=1" * n, frames=30).read_bytes() for n in (0, 1, 0))
    (path := tmp_path / "all.h264").write_bytes(b"".join(parts))
    on_gpu, warning = assert_as_on_the_processor(path, decoders)
    assert on_gpu <= 30
    assert "on the processor" in warning


def test_the_processor_takes_over_where_the_size_changes(tmp_path, decoders):
    parts = (write(tmp_path / f"{width}.h264", size=(width, 152), frames=30).read_bytes() for width in (208, 256))
    (path := tmp_path / "both.h264").write_bytes(b"".join(parts))
    on_gpu, warning = assert_as_on_the_processor(path, decoders)
    assert on_gpu <= 30
    assert "scaled" in warning


def test_other_parameter_sets_in_mid_stream_are_not_lost(tmp_path, decoders):
    """Only the first keyframe of the second half has them, so no other decoder may start after it."""
    first, second = (write(tmp_path / f"{n}.h264", rules=f"{CLOSED}:cabac={n}").read_bytes() for n in (0, 1))
    sets = second[: second.index(b"\0\0\1\x06")].rstrip(b"\0")
    (path := tmp_path / "both.h264").write_bytes(first + sets + second.replace(sets, b""))
    assert assert_as_on_the_processor(path, decoders) == (2 * FRAMES, "")


@pytest.mark.parametrize("lost", [slice(0, 188 * 10), slice(188 * 200, 188 * 230)], ids=["start", "middle"])
def test_a_damaged_video_gives_what_the_processor_makes_of_it(tmp_path, decoders, lost):
    data = bytearray((path := write(tmp_path / "a.ts")).read_bytes())
    del data[lost]
    path.write_bytes(data)
    on_gpu, warning = assert_as_on_the_processor(path, decoders)
    assert on_gpu < FRAMES
    assert "decoded on the processor" in warning


def test_damage_inside_a_picture_spoils_no_later_video(tmp_path, decoders):
    sound, broken = write(tmp_path / "a.mp4", frames=30), tmp_path / "b.mp4"
    with av.open(str(sound)) as container:
        last = [packet for packet in container.demux() if packet.size][-1]
    expected, warnings = read(sound, None)[0], []
    for at in range(last.pos + 8, last.pos + last.size - 8, 8):
        data = bytearray(sound.read_bytes())
        data[at : at + 8] = random.Random(at).randbytes(8)
        broken.write_bytes(data)
        warnings += read(broken, decoders)[2]
        assert read(sound, decoders) == (expected, 30, [])
    if isinstance(decoders, SoftwareDecoders):  # a card may not report such damage
        assert on_the_processor("it is damaged") in warnings


def test_a_full_card_slows_decoding_and_loses_nothing(tmp_path):
    on_gpu, warning = assert_as_on_the_processor(write(tmp_path / "a.ts"), SoftwareDecoders(most=0))
    assert (on_gpu, "Cannot allocate memory" in warning) == (0, True)


def test_decoders_pass_from_video_to_video(tmp_path):
    path, decoders = write(tmp_path / "a.ts"), SoftwareDecoders(streams=2)
    decoders.prepare(path)
    decoders._preparing.join()
    assert decoders.opened == 2
    for _ in range(5):
        assert assert_as_on_the_processor(path, decoders) == (FRAMES, "")
    assert decoders.opened == 2


@pytest.mark.parametrize("prepared", ["absent.ts", "reordered.mp4", "a.ts"])
def test_pieces_get_their_turns_however_preparing_ends(tmp_path, prepared):
    path, decoders = write(tmp_path / "a.ts"), SoftwareDecoders(streams=2)
    write(tmp_path / "reordered.mp4", rules="bframes=2:keyint=15", frames=10)
    decoders.prepare(tmp_path / prepared)
    assert assert_as_on_the_processor(path, decoders) == (FRAMES, "")
    decoders._preparing.join()
    assert [decoders._turns.acquire(blocking=False) for _ in range(3)] == [True, True, False]


def test_videos_that_each_need_a_new_decoder_leave_no_more_behind(tmp_path):
    """After the first, this one's keyframes are not IDR pictures."""
    path, decoders = write(tmp_path / "a.hevc", "libx265", "bframes=0:keyint=15:open-gop=1"), SoftwareDecoders()
    for _ in range(3):
        assert assert_as_on_the_processor(path, decoders, start=50) == (FRAMES - 45, "")
    assert (decoders.opened, sum(map(len, decoders._idle.values()))) == (3, 1)


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        (CLOSED, [(15, True, True, True)] * 6),
        (CLOSED.replace("15", "5"), [(15, True, True, True)] * 6),
        (CLOSED.replace("15", "60"), [(40, True, False, False), (20, False, True, True), (30, True, True, True)]),
        ("bframes=2:keyint=15", [(40, False, False, False), (40, False, False, False), (10, False, False, True)]),
    ],
)
def test_a_video_is_cut_only_where_any_decoder_can_go_on(tmp_path, rules, expected):
    with av.open(str(write(tmp_path / "a.mp4", rules=rules))) as container:
        found = pieces(container.demux(), Stream.of(container.streams.video[0]))
        assert [(len(packets), *rest) for packets, *rest in found] == expected
