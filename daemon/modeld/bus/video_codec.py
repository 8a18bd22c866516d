"""From one stream's parcels to its pictures, through losses and damage."""

from collections import deque
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import NamedTuple, cast

import av
import numpy as np
from av.codec.context import Flags
from av.video.reformatter import VideoReformatter

from modeld.bus.sockets import Sockets
from modeld.bus.video import BACKLOG, VIDEO_SERVICES, EncodedFrame, Encoding, pack
from modeld.core.arrays import Bytes
from modeld.core.geometry import Stream
from modeld.core.nv12 import MAX_FRAME_BYTES, Image, Nv12
from modeld.util.errors import InputError, first_line
from modeld_msgs import MessageError

_MAX_DELAYED = 16  # the most that H.264 and HEVC allow


class DecodedFrame(NamedTuple):
    source: EncodedFrame
    layout: Nv12
    luma: Bytes
    chroma: Bytes


class VideoDecoder:
    def __init__(self) -> None:
        self._decoder: av.VideoCodecContext | None = None
        self._reformatter = VideoReformatter()
        self._parcels: deque[EncodedFrame] = deque(maxlen=_MAX_DELAYED)
        """Those that the decoder has been given since it began."""

    def decode(self, parcel: EncodedFrame) -> list[DecodedFrame]:
        """Raises `MessageError` at a loss or at damage, and then gives nothing until the next keyframe."""
        try:
            if parcel.encoding != "nv12":
                return list(self._decode(parcel))
            layout = Nv12.packed(parcel.width, parcel.height)
            return [DecodedFrame(parcel, layout, *layout.planes(np.frombuffer(parcel.data, np.uint8)))]
        except (av.FFmpegError, InputError, MessageError) as error:
            self._decoder = None
            cause = f"it cannot be decoded ({error.strerror})" if isinstance(error, av.FFmpegError) else str(error)
            raise MessageError(cause) from error

    def _decode(self, parcel: EncodedFrame) -> Iterator[DecodedFrame]:
        last = self._parcels[-1] if self._parcels else None
        follows = last and (parcel.encoding, parcel.serial) == (last.encoding, (last.serial + 1) % 2**32)
        if parcel.keyframe and not (self._decoder and follows):
            self._begin(parcel)
        elif self._decoder and not follows:
            raise MessageError("some before it were lost")
        if not self._decoder:
            return
        self._parcels.append(parcel._replace(data=b"", header=b""))
        packet = av.Packet(parcel.header + parcel.data)
        packet.pts = parcel.serial
        for frame in self._decoder.decode(packet):
            if frame.is_corrupt:
                raise MessageError("its picture is damaged")
            if origin := next((given for given in self._parcels if given.serial == frame.pts), None):
                yield self._picture(origin, frame)

    def _begin(self, parcel: EncodedFrame) -> None:
        self._parcels.clear()
        self._decoder = cast(av.VideoCodecContext, av.CodecContext.create(parcel.encoding, "r"))
        self._decoder.thread_type = "SLICE"  # a thread for each frame would delay the pictures by as many
        # Left to itself, FFmpeg paints over damage.
        self._decoder.options = {"max_pixels": str(MAX_FRAME_BYTES * 2 // 3), "err_detect": "explode"}

    def _picture(self, parcel: EncodedFrame, frame: av.VideoFrame) -> DecodedFrame:
        layout = Nv12.packed(frame.width, frame.height)
        luma, chroma = (
            np.frombuffer(cast(bytes, plane), np.uint8).reshape(-1, plane.line_size)[: plane.height, : frame.width]
            for plane in self._reformatter.reformat(frame, format="nv12", threads=1).planes
        )
        return DecodedFrame(parcel, layout, luma, chroma)


# Stands where a camera server would, and sends the frames as openpilot's encoder and bridge do.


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
                pack(stream, EncodedFrame(self._encoding, *stamp, layout.width, layout.height, *payload))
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
