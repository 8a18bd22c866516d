"""Encodes and decodes the video of a camera on another machine. Unlike encode_data.py, it imports PyAV."""

from collections import deque
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import NamedTuple, cast

import av
import numpy as np
from av.codec.context import Flags
from av.video.reformatter import VideoReformatter

from modeld.bus.encode_data import BACKLOG, VIDEO_SERVICES, EncodedFrame, Encoding, pack
from modeld.bus.sockets import Sockets
from modeld.core.arrays import Bytes
from modeld.core.geometry import Stream
from modeld.core.nv12 import MAX_FRAME_BYTES, Image, Nv12
from modeld.util.errors import InputError, first_line
from modeld_msgs import MessageError

_MAX_DELAYED = 16  # the most that H.264 and HEVC allow
_RATE_HZ = _KEYFRAME_INTERVAL = 20
_ENCODERS = {"hevc": "libx265", "h264": "libx264"}
# The encoder must not delay frames, because each packet is sent with the id of the latest frame.
_OPTIONS = {"preset": "ultrafast", "tune": "zerolatency", "crf": "20"}


class DecodedFrame(NamedTuple):
    source: EncodedFrame
    layout: Nv12
    luma: Bytes
    chroma: Bytes


class VideoDecoder:
    def __init__(self) -> None:
        self._decoder: av.VideoCodecContext | None = None
        self._reformatter = VideoReformatter()
        self._recent: deque[EncodedFrame] = deque(maxlen=_MAX_DELAYED)
        """The last frames given to the decoder, without their data."""

    def decode(self, encoded: EncodedFrame) -> list[DecodedFrame]:
        """Raises `MessageError` after a loss or damage, and then returns no frames until the next keyframe."""
        try:
            if encoded.encoding != "nv12":
                return list(self._decode(encoded))
            layout = Nv12.packed(encoded.width, encoded.height)
            return [DecodedFrame(encoded, layout, *layout.planes(np.frombuffer(encoded.data, np.uint8)))]
        except (av.FFmpegError, InputError, MessageError) as error:
            self._decoder = None
            cause = f"it cannot be decoded ({error.strerror})" if isinstance(error, av.FFmpegError) else str(error)
            raise MessageError(cause) from error

    def _decode(self, encoded: EncodedFrame) -> Iterator[DecodedFrame]:
        last = self._recent[-1] if self._recent else None
        follows = last and (encoded.encoding, encoded.encode_id) == (last.encoding, (last.encode_id + 1) % 2**32)
        if encoded.keyframe and not (self._decoder and follows):
            self._restart(encoded)
        elif self._decoder and not follows:
            raise MessageError("some before it were lost")
        if not self._decoder:
            return
        self._recent.append(encoded._replace(data=b"", header=b""))
        packet = av.Packet(encoded.header + encoded.data)
        packet.pts = encoded.encode_id
        for frame in self._decoder.decode(packet):
            if frame.is_corrupt:
                raise MessageError("its picture is damaged")
            if origin := next((given for given in self._recent if given.encode_id == frame.pts), None):
                yield self._to_nv12(origin, frame)

    def _restart(self, encoded: EncodedFrame) -> None:
        self._recent.clear()
        self._decoder = cast(av.VideoCodecContext, av.CodecContext.create(encoded.encoding, "r"))
        self._decoder.thread_type = "SLICE"  # frame threading would add a frame of delay for each thread
        # By default, FFmpeg conceals damage.
        self._decoder.options = {"max_pixels": str(MAX_FRAME_BYTES * 2 // 3), "err_detect": "explode"}

    def _to_nv12(self, encoded: EncodedFrame, frame: av.VideoFrame) -> DecodedFrame:
        layout = Nv12.packed(frame.width, frame.height)
        luma, chroma = (
            np.frombuffer(cast(bytes, plane), np.uint8).reshape(-1, plane.line_size)[: plane.height, : frame.width]
            for plane in self._reformatter.reformat(frame, format="nv12", threads=1).planes
        )
        return DecodedFrame(encoded, layout, luma, chroma)


class VideoSender:
    """Has the interface of a `CameraServer`, but sends the frames as openpilot's encoder and bridge do."""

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
            encoded = EncodedFrame(self._encoding, *stamp, layout.width, layout.height, *payload)
            self._publishers[stream].send(pack(stream, encoded))
            self._sent[stream] += 1

    def _encode(self, stream: Stream) -> Iterator[tuple[bytes, bytes, bool]]:
        """The data, the header, and whether it is a keyframe."""
        pixels, layout = self._images[stream]
        if not (encoder := self._encoders.get(stream)):
            yield pixels.tobytes(), b"", True
            return
        frame = av.VideoFrame.from_ndarray(pixels.reshape(-1, layout.width), format="nv12")
        frame.pts = self._sent[stream]
        for packet in encoder.encode(frame):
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
