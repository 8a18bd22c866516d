"""Stands where a camera server would, and sends the frames as openpilot's encoder and bridge do."""

from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import cast

import av
import numpy as np
from av.codec.context import Flags

from modeld.bus.sockets import Sockets
from modeld.bus.video import BACKLOG, VIDEO_SERVICES, Encoding, Parcel, pack
from modeld.core.geometry import Stream
from modeld.core.nv12 import Image, Nv12
from modeld.util.errors import InputError, first_line

_RATE_HZ = _KEYFRAME_INTERVAL = 20
_ENCODERS = {"hevc": "libx265", "h264": "libx264"}
# Each picture must come out as it goes in, because it leaves with its frame's id.
_OPTIONS = {"preset": "ultrafast", "tune": "zerolatency", "crf": "20"}


class VideoSender:
    def __init__(self, sockets: Sockets, layouts: Mapping[Stream, Nv12], encoding: Encoding) -> None:
        packed = {stream: Nv12.packed(layout.width, layout.height) for stream, layout in layouts.items()}
        self._encoding = encoding
        self._images = {stream: Image(np.empty(size.used_bytes, np.uint8), size) for stream, size in packed.items()}
        self._encoders = {stream: _encoder(encoding, size) for stream, size in packed.items() if encoding != "nv12"}
        self._publishers = {stream: sockets.publisher(VIDEO_SERVICES[stream], backlog=BACKLOG) for stream in layouts}
        self._sent = dict.fromkeys(layouts, 0)

    def next_image(self, stream: Stream) -> Image:
        """The buffer to fill before calling `announce`."""
        return self._images[stream]

    def announce(self, stream: Stream, frame_id: int, sof_ns: int, eof_ns: int) -> None:
        layout = self._images[stream].layout
        for payload in self._encode(stream):
            stamp = self._sent[stream], frame_id, sof_ns, eof_ns
            self._publishers[stream].send(
                pack(stream, Parcel(self._encoding, *stamp, layout.width, layout.height, *payload))
            )
            self._sent[stream] += 1

    def _encode(self, stream: Stream) -> Iterator[tuple[bytes, bytes, bool]]:
        """The data, the header, and whether it is a keyframe."""
        pixels, layout = self._images[stream]
        if not (encoder := self._encoders.get(stream)):
            yield pixels.tobytes(), b"", True
            return
        picture = av.VideoFrame.from_ndarray(pixels.reshape(-1, layout.width), format="nv12")
        picture.pts = self._sent[stream]
        for packet in encoder.encode(picture):
            yield bytes(packet), (encoder.extradata or b"") if packet.is_keyframe else b"", packet.is_keyframe


def _encoder(encoding: Encoding, layout: Nv12) -> av.VideoCodecContext:
    try:
        encoder = cast(av.VideoCodecContext, av.CodecContext.create(_ENCODERS[encoding], "w"))
        encoder.width, encoder.height, encoder.pix_fmt = layout.width, layout.height, "yuv420p"
        encoder.framerate, encoder.time_base = Fraction(_RATE_HZ), Fraction(1, _RATE_HZ)
        encoder.gop_size, encoder.max_b_frames = _KEYFRAME_INTERVAL, 0
        encoder.flags |= Flags.global_header
        encoder.options = _OPTIONS | ({"x265-params": "log-level=none:open-gop=0"} if encoding == "hevc" else {})
        encoder.open()
    except (av.FFmpegError, ValueError) as error:
        size = f"{layout.width}x{layout.height}"
        raise InputError(f"cannot encode {size} as {encoding}: {first_line(error)}; use --send nv12") from error
    return encoder
