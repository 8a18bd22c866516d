"""`*EncodeData`: the messages that carry frames between machines, as video or as raw NV12."""

from typing import Literal, NamedTuple

import capnp

from modeld.core.geometry import Stream
from modeld.core.nv12 import MAX_FRAME_BYTES
from modeld_msgs import MessageError, decode, encode, schema, service_of

Encoding = Literal["hevc", "h264", "nv12"]

VIDEO_SERVICES = {Stream.NARROW: "roadEncodeData", Stream.WIDE: "wideRoadEncodeData", Stream.DRIVER: "driverEncodeData"}
MAX_MESSAGE_BYTES = MAX_FRAME_BYTES + (1 << 16)
BACKLOG = 8
"""How many messages may queue at each end. A raw frame takes megabytes."""

_KEYFRAME = 8
_TYPES: dict[Encoding, tuple[str, ...]] = {
    "hevc": ("fullHEVC",),
    "h264": ("livestreamH264", "qcameraH264"),
    "nv12": ("bigBoxLossless",),
}


class EncodedFrame(NamedTuple):
    """One frame, as it is sent."""

    encoding: Encoding
    encode_id: int
    """Counts messages, so a gap means a loss in transit, and not a frame that the camera dropped."""
    frame_id: int
    sof_ns: int
    eof_ns: int
    width: int
    height: int
    data: bytes
    header: bytes = b""
    """What a decoder needs before a keyframe."""
    keyframe: bool = True


def pack(stream: Stream, frame: EncodedFrame) -> bytes:
    index = {
        "type": _TYPES[frame.encoding][0],
        "encodeId": frame.encode_id,
        "frameId": frame.frame_id,
        "timestampSof": frame.sof_ns,
        "timestampEof": frame.eof_ns,
        "flags": _KEYFRAME * frame.keyframe,
        "len": len(frame.data),
    }
    fields = {"data": frame.data, "header": frame.header, "width": frame.width, "height": frame.height}
    return encode(VIDEO_SERVICES[stream], {"idx": index, **fields})


def unpack(stream: Stream, message: bytes) -> EncodedFrame:
    """Raises `MessageError` if the message is invalid."""
    if len(message) > MAX_MESSAGE_BYTES:
        raise MessageError(f"its {len(message)} bytes are over the limit of {MAX_FRAME_BYTES >> 20} MiB")
    if (service := service_of(event := decode(message))) != VIDEO_SERVICES[stream]:
        raise MessageError(f"it holds {service or 'an unknown service'}")
    try:
        video = getattr(event, VIDEO_SERVICES[stream])
        index, data, header = video.idx, bytes(video.data), bytes(video.header)
    except capnp.KjException as error:
        raise MessageError("it is damaged") from error
    encoding, size = _encoding(index.type.raw), (video.width, video.height)
    if encoding == "nv12" and 2 * len(data) != 3 * video.width * video.height:
        raise MessageError(f"its {len(data)} bytes are not a {video.width}x{video.height} NV12 frame")
    if not data:
        raise MessageError("it is empty")
    stamp = index.frameId, index.timestampSof or index.timestampEof, index.timestampEof
    keyframe = encoding == "nv12" or bool(index.flags & _KEYFRAME)
    return EncodedFrame(encoding, index.encodeId, *stamp, *size, data, header, keyframe)


def _encoding(number: int) -> Encoding:
    numbers = schema("camera").EncodeIndex.Type.schema.enumerants
    for encoding, names in _TYPES.items():
        if any(numbers[name] == number for name in names):
            return encoding
    raise MessageError(f"its idx.type is {number}, which is not HEVC, H.264 or raw NV12")
