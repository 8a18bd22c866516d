"""Writes recordings as a comma device does."""

import bz2
import os
import shutil
from fractions import Fraction

import av
import numpy as np
import zstandard

from modeld.core.behaviour import STEP_NS
from modeld.core.nv12 import Nv12
from modeld_msgs import encode
from tests.support.frames import scene_image

START_NS = 1_000_000_000_000
RPY = (0.0, 0.015625, -0.0078125)


def numbered_image(layout, number, seed=0):
    """A scene whose top eighth shows a number as twelve black or white bars."""
    image = scene_image(layout, seed + number % 7)
    luma = layout.planes(image.pixels)[0]
    luma[: layout.height // 8] = 16 + 219 * (number >> (np.arange(layout.width) * 12 // layout.width) & 1)
    return image


def number_in(image):
    row = image.layout.planes(image.pixels)[0][image.layout.height // 16]
    return sum(int(row[(2 * bit + 1) * len(row) // 24] > 128) << bit for bit in range(12))


def write_video(path, numbers, size=(192, 120), *, codec="libx264", container=None, times_s=None, seed=0, prepare=None):
    layout = Nv12.packed(*size)
    with av.open(f"file:{path}", "w", format=container) as output:
        options = {"preset": "ultrafast", "bf": "0", "g": "15"} | (
            {"x265-params": "log-level=none:bframes=0"} if codec == "libx265" else {}
        )
        stream = output.add_stream(codec, 20, options, width=size[0], height=size[1], time_base=Fraction(1, 90_000))
        finish = prepare(output, stream) if prepare else None
        for position, number in enumerate(numbers):
            pixels = numbered_image(layout, number, seed).pixels.reshape(-1, size[0])
            frame = av.VideoFrame.from_ndarray(pixels, format="nv12")
            frame.pts, frame.time_base = (
                round(90_000 * (times_s[position] if times_s else position / 20)),
                Fraction(1, 90_000),
            )
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
        if finish:
            finish()
    return path


def write_tracks(path, *tracks, codec="libx264", prepare=lambda *streams: None, first_pts=0, options=None):
    """Lossless. Each track is a list of luma planes."""
    with av.open(path, "w") as output:
        sizes = [{"height": track[0].shape[0], "width": track[0].shape[1]} for track in tracks]
        streams = [output.add_stream(codec, 20, options or {"qp": "0"}, **size) for size in sizes]
        prepare(*streams)
        for stream, track in zip(streams, tracks, strict=True):
            for pts, luma in enumerate(track, first_pts):
                planes = np.vstack([luma, np.full_like(luma[::2], 128)])
                frame = av.VideoFrame.from_ndarray(planes, format="nv12")
                frame.pts = pts
                output.mux(stream.encode(frame))
            output.mux(stream.encode(None))
    return path


def flat(levels, shape=(48, 64)):
    return [np.full(shape, level, np.uint8) for level in levels]


def eof_ns(frame_id):
    return START_NS + frame_id * STEP_NS


def segment_events(frame_ids, number=0, *, speed=lambda frame_id: 20.0):
    yield encode("initData", {"deviceType": "tizi"}, time_ns=START_NS)
    for position, frame_id in enumerate(frame_ids):
        eof = eof_ns(frame_id)
        stamp = {"frameId": frame_id, "timestampSof": eof - 15_000_000, "timestampEof": eof}
        yield encode("carState", {"vEgo": speed(frame_id)}, time_ns=eof - 1_000_000)
        for service in ("roadCameraState", "wideRoadCameraState"):
            yield encode(service, stamp | {"sensor": "ox03c10"}, time_ns=eof + 2_000_000)
        for service in ("roadEncodeIdx", "wideRoadEncodeIdx", "qRoadEncodeIdx"):
            yield encode(service, stamp | {"segmentNum": number, "segmentId": position}, time_ns=eof + 20_000_000)
        if position % 5 == 3:
            yield encode("liveCalibration", {"rpyCalib": list(RPY)}, time_ns=eof + 5_000_000)


def write_log(path, events):
    compress = {".zst": zstandard.compress, ".bz2": bz2.compress}.get(path.suffix, bytes)
    path.write_bytes(compress(b"".join(events)))
    return path


def write_segment(
    folder,
    frame_ids,
    number=0,
    *,
    size=(192, 120),
    videos=("fcamera.hevc", "ecamera.hevc"),
    log="rlog.zst",
    events=None,
):
    """Each picture shows its frame id."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in videos:
        codec, container = ("libx265", "hevc") if name.endswith(".hevc") else ("libx264", "mpegts")
        write_video(folder / name, frame_ids, size, codec=codec, container=container, seed=100 * name.startswith("e"))
    if log:
        write_log(folder / log, segment_events(frame_ids, number) if events is None else events)
    return folder


def write_route(route, segments, first_ids, size):
    """Returns its first segment. Encoding is slow, so every video repeats one run of at most 20 pictures."""
    count = len(first_ids)
    first = write_segment(route.with_name(f"{route.name}--0"), first_ids[:20], size=size)
    for video in first.glob("*.hevc"):
        video.write_bytes(video.read_bytes() * -(-count // 20))
    for number in range(segments):
        folder, start = route.with_name(f"{route.name}--{number}"), first_ids.start + number * count
        if number:
            shutil.copytree(first, folder, copy_function=os.link, ignore=lambda *_: ["rlog.zst"])
        write_log(folder / "rlog.zst", segment_events(range(start, start + count), number))
    return first
