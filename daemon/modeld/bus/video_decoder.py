"""From one stream's parcels to its pictures, through losses and damage."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple, cast

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from modeld.bus.video import Parcel
from modeld.core.arrays import Bytes
from modeld.core.nv12 import MAX_FRAME_BYTES, Nv12
from modeld.util.errors import InputError
from modeld_msgs import MessageError

_MAX_DELAYED = 16  # the most that H.264 and HEVC allow


class Picture(NamedTuple):
    parcel: Parcel
    layout: Nv12
    luma: Bytes
    chroma: Bytes


class VideoDecoder:
    def __init__(self) -> None:
        self._decoder: av.VideoCodecContext | None = None
        self._reformatter = VideoReformatter()
        self._parcels: deque[Parcel] = deque(maxlen=_MAX_DELAYED)
        """Those that the decoder has been given since it began."""

    def pictures(self, parcel: Parcel) -> list[Picture]:
        """Raises `MessageError` at a loss or at damage, and then gives nothing until the next keyframe."""
        try:
            if parcel.encoding != "nv12":
                return list(self._decode(parcel))
            layout = Nv12.packed(parcel.width, parcel.height)
            return [Picture(parcel, layout, *layout.planes(np.frombuffer(parcel.data, np.uint8)))]
        except (av.FFmpegError, InputError, MessageError) as error:
            self._decoder = None
            cause = f"it cannot be decoded ({error.strerror})" if isinstance(error, av.FFmpegError) else str(error)
            raise MessageError(cause) from error

    def _decode(self, parcel: Parcel) -> Iterator[Picture]:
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

    def _begin(self, parcel: Parcel) -> None:
        self._parcels.clear()
        self._decoder = cast(av.VideoCodecContext, av.CodecContext.create(parcel.encoding, "r"))
        self._decoder.thread_type = "SLICE"  # a thread for each frame would delay the pictures by as many
        # Left to itself, FFmpeg paints over damage.
        self._decoder.options = {"max_pixels": str(MAX_FRAME_BYTES * 2 // 3), "err_detect": "explode"}

    def _picture(self, parcel: Parcel, frame: av.VideoFrame) -> Picture:
        layout = Nv12.packed(frame.width, frame.height)
        luma, chroma = (
            np.frombuffer(cast(bytes, plane), np.uint8).reshape(-1, plane.line_size)[: plane.height, : frame.width]
            for plane in self._reformatter.reformat(frame, format="nv12", threads=1).planes
        )
        return Picture(parcel, layout, luma, chroma)
