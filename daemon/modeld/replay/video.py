"""Decodes whatever FFmpeg reads into upright NV12 frames."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeAlias, cast

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from modeld.core.errors import InputError, first_line
from modeld.core.nv12 import Image, Nv12, Size
from modeld.replay.notes import Notes

MAX_SIDE_PX = 4096
"""Larger pictures are scaled down."""

_NETWORK_TIMEOUT_S = 10.0
_RAW_FORMATS = ("hevc", "h264")
_DEFAULT_RATE_HZ = 20
_END_SLACK_S = 1.0  # an audio track may run on a little

Packet: TypeAlias = "av.Packet[av.VideoStream]"


class Picture(NamedTuple):
    position: int
    time_s: float
    timed: bool
    """Whether the time is the file's own, and not counted."""
    frame: av.VideoFrame


class Video:
    """`source` is a file, a V4L2 device or a URL. With `size`, every picture is scaled to it."""

    def __init__(self, source: Path | str, notes: Notes, size: Size | None = None) -> None:
        self._source, self._notes, self._size = source, notes, size
        webcam = isinstance(source, Path) and source.is_char_device()
        # The prefix keeps FFmpeg from reading a colon or a bar in a file's name as a protocol.
        address = f"file:{source}" if isinstance(source, Path) and not webcam else str(source)
        try:
            self._container = av.open(
                address, format="v4l2" if webcam else None, metadata_errors="ignore", timeout=_NETWORK_TIMEOUT_S
            )
        except (av.FFmpegError, OSError) as error:
            raise InputError(f"cannot read {source} as video: {error.strerror or first_line(error)}") from error
        stream = self._container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
            self.close()
            raise InputError(f"{source} holds no video that FFmpeg can decode")
        self._stream, stream.thread_type = stream, "AUTO"
        self._warned = False
        self._turns: int | None = None
        self._reformatter = VideoReformatter()
        self.duration_s = self._container.duration / av.time_base if self._container.duration else None
        self.live = (webcam or isinstance(source, str)) and self.duration_s is None
        self.upright_size: Size = (0, 0)
        """The size of the source's pictures as a player shows them. It is known once one has been converted."""

    def pictures(self, *, by_packet: bool = False, start: int = 0) -> Iterator[Picture]:
        """With `by_packet`, a raw stream's positions count packets, so that a damaged one does not shift the rest.

        Such a stream is decoded only from the keyframe before position `start`.
        """
        stream, raw = self._stream, self._container.format.name in _RAW_FORMATS
        step_s = 1 / float((stream.codec_context.framerate if raw else stream.guessed_rate) or _DEFAULT_RATE_HZ)
        if raw and not by_packet:
            self._notes.assume(f"{self._source} carries no times; taking it as {1 / step_s:g} frames a second")
        by_packet = by_packet and raw and not stream.codec_context.has_b_frames
        position, time_s, start_s = -1, -step_s, None
        for frame in self._frames(self._numbered_packets(start) if by_packet else self._container.demux(stream)):
            position = max(position + 1, frame.pts or 0) if by_packet else position + 1
            time_s = time_s + step_s if raw or frame.pts is None else frame.time
            start_s = time_s if start_s is None else start_s
            yield Picture(position, time_s, not raw, frame)
        if start_s is None:
            raise InputError(f"{self._source} holds no picture that can be decoded")
        if (length_s := time_s - start_s) < (self.duration_s or 0) - _END_SLACK_S and not raw:
            self._damaged(f"its pictures end after {length_s:.1f} of {self.duration_s:.1f} s")

    def image(self, picture: Picture) -> Image:
        frame = picture.frame
        if self._turns is None:  # read once: it is slow, and ties the frame into a reference cycle
            self._turns = round(frame.rotation / 90) % 4
        turns = self._turns

        def turned(width: int, height: int) -> Size:
            return (height, width) if turns % 2 else (width, height)

        if self.upright_size == (0, 0):
            width, height = turned(round(frame.width * (self._stream.sample_aspect_ratio or 1)), frame.height)
            self.upright_size, scale = (width, height), min(1, MAX_SIDE_PX / max(width, height))
            self._size = self._size or (max(2, int(width * scale) & ~1), max(2, int(height * scale) & ~1))
        assert self._size is not None
        width, height = turned(*self._size)
        converted = self._reformatter.reformat(frame, width, height, "nv12", threads=1)

        layout = Nv12.packed(*self._size)
        pixels = np.empty(layout.used_bytes, np.uint8)
        # As 16-bit units, a chroma plane's U and V turn together.
        for target, plane, unit in zip(layout.planes(pixels), converted.planes, (np.uint8, np.uint16), strict=True):
            rows = np.frombuffer(cast(bytes, plane), np.uint8).reshape(-1, plane.line_size)[: plane.height, :width]
            target.view(unit)[:] = np.rot90(rows.view(unit), turns)
        return Image(pixels, layout)

    def count(self) -> int:
        """How many pictures it holds, without decoding them. It uses the video up."""
        count = 0
        with suppress(av.FFmpegError, OSError):
            for packet in self._container.demux(self._stream):
                count += packet.size > 0
        return count

    def close(self) -> None:
        self._container.close()
        vars(self).pop("_stream", None)  # closing does not free the decoder's frames; dropping it does

    def _numbered_packets(self, start: int) -> Iterator[Packet]:
        held: list[Packet] = []
        for number, packet in enumerate(self._container.demux(self._stream)):
            if packet.size:
                packet.pts = packet.dts = number
            held = [packet] if packet.is_keyframe else [*held, packet]
            if number >= start or not packet.size:
                yield from held
                held = []

    def _frames(self, packets: Iterator[Packet]) -> Iterator[av.VideoFrame]:
        decoder = self._stream.codec_context
        try:
            for packet in packets:
                if packet.is_corrupt:
                    self._damaged("a packet is incomplete")
                try:
                    yield from packet.decode()
                except av.InvalidDataError:
                    self._damaged("a packet cannot be decoded")
        except (av.FFmpegError, OSError) as error:
            self._damaged(f"reading stopped: {error.strerror}")
            with suppress(av.FFmpegError):
                yield from decoder.decode(None)

    def _damaged(self, cause: str) -> None:
        if not self._warned:
            self._warned = True
            self._notes.warn(f"{self._source} is damaged ({cause}); using the pictures that can be decoded")
