"""Sending frames to a daemon from one's own code."""

import time
from typing import Any, Literal, Self

from modeld_msgs._bus import Bus
from modeld_msgs._events import encode

_SERVICES = {"narrow": "roadEncodeData", "wide": "wideRoadEncodeData", "driver": "driverEncodeData"}
_KEYFRAME = 8
_BACKLOG = 4


class FramePublisher:
    """One camera's raw frames, for a daemon that runs with `--remote-camera`. It needs pyzmq."""

    def __init__(self, bus: Bus, camera: Literal["narrow", "wide", "driver"] = "narrow") -> None:
        """Raises `OSError` if the bus's address cannot be bound."""
        import zmq

        if camera not in _SERVICES:
            raise ValueError(f"there is no {camera!r} camera; choose from {', '.join(_SERVICES)}")
        if bus.transport != "zmq":
            raise ValueError("frames are sent over ZeroMQ; use a Bus with the default transport")
        self._service, self._sent, self._frame_id = _SERVICES[camera], 0, -1
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.PUB)
        self._socket.setsockopt(zmq.SNDHWM, _BACKLOG)
        try:
            self._socket.bind(endpoint := bus.endpoint(self._service))
        except zmq.ZMQError as error:
            self.close()
            raise OSError(error.errno, f"cannot publish at {endpoint}: {zmq.strerror(error.errno or 0)}") from error

    def send(
        self, nv12: Any, width: int, height: int, *, frame_id: int | None = None, time_ns: int | None = None
    ) -> None:
        """Never waits: a daemon that is absent or slow misses frames.

        `nv12` is bytes or an array, without padding. Ids count up unless given, and the time is now unless given.
        """
        pixels = memoryview(nv12).tobytes()
        if min(width, height) < 2 or width % 2 or height % 2:
            raise ValueError(f"a {width}x{height} frame cannot be NV12; use an even width and height")
        if len(pixels) != (size := width * height * 3 // 2):
            raise ValueError(f"a {width}x{height} NV12 frame has {size} bytes, not {len(pixels)}")
        self._frame_id = (self._frame_id + 1 if frame_id is None else frame_id) % 2**32
        time_ns = time.monotonic_ns() if time_ns is None else time_ns
        index = {
            "type": "bigBoxLossless",
            "frameId": self._frame_id,
            "encodeId": self._sent % 2**32,
            "timestampSof": time_ns,
            "timestampEof": time_ns,
            "flags": _KEYFRAME,
            "len": size,
        }
        self._socket.send(encode(self._service, {"idx": index, "data": pixels, "width": width, "height": height}))
        self._sent += 1

    def close(self) -> None:
        self._context.destroy(linger=100)  # time to send the last frames

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
