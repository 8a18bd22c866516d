"""Which frames make a step, and how many were missed."""

from collections import deque
from typing import NamedTuple

from modeld.core.geometry import Stream
from modeld.core.nv12 import Nv12

HALF_FRAME_NS = 25_000_000
MAX_SKEW_NS = 10_000_000
_MAX_WAITING = 64


class Frame(NamedTuple):
    """A frame without its pixels."""

    stream: Stream
    layout: Nv12
    frame_id: int
    sof_ns: int
    eof_ns: int
    buffer: int = 0
    received_ns: int = 0


class Pair(NamedTuple):
    """The sources of the narrow and the wide model frame. With one camera they are the same frame."""

    main: Frame
    extra: Frame

    @property
    def skewed(self) -> bool:
        return abs(self.main.sof_ns - self.extra.sof_ns) > MAX_SKEW_NS


class Pairer:
    """Matches frames by their start times. Of the main frames that have a partner, the newest wins."""

    def __init__(self, *, two_cameras: bool) -> None:
        self._two_cameras = two_cameras
        # The oldest main frame is kept beside the newest, or a lagging wide camera would never find its partner.
        self._mains: list[Frame] = []
        self._extras: deque[Frame] = deque(maxlen=_MAX_WAITING)
        self._not_before_ns = 0

    def add(self, frame: Frame) -> None:
        if self._two_cameras and frame.stream is Stream.WIDE:
            self._extras.append(frame)
        elif frame.sof_ns >= self._not_before_ns:
            self._mains[1:] = [frame]

    def take(self) -> Pair | None:
        for main in reversed(self._mains):
            extras = self._extras if self._two_cameras else (main,)
            if extra := next((frame for frame in extras if frame.sof_ns > main.sof_ns - HALF_FRAME_NS), None):
                self._not_before_ns = extra.sof_ns + HALF_FRAME_NS
                self._mains = [frame for frame in self._mains if frame.sof_ns >= self._not_before_ns]
                while self._extras and self._extras.popleft() is not extra:
                    pass
                return Pair(main, extra)
        return None


class DropMeter:
    """Counts skipped frame ids, and smooths them into `frameDropPerc`."""

    _SETTLING_STEPS = 10
    _MAX_COUNTED = 10
    _GAIN = 1 / 201  # a time constant of 10 s

    def __init__(self) -> None:
        self._last_id = 0
        self._steps = 0
        self._rate = 0.0

    def missed(self, frame_id: int) -> int:
        return max(0, frame_id - self._last_id - 1) if self._steps else 0

    def update(self, frame_id: int) -> tuple[bool, int, float]:
        """Whether there is a gap before this frame, how many frames it holds, and the percentage.

        As in openpilot, a first frame with an id above 1 follows a gap. No frame was dropped in it.
        """
        dropped = max(0, frame_id - self._last_id - 1)
        if self._steps >= self._SETTLING_STEPS:
            self._rate += (min(dropped, self._MAX_COUNTED) - self._rate) * self._GAIN
        self._last_id = frame_id
        self._steps += 1
        return dropped > 0, dropped if self._steps > 1 else 0, 100 * self._rate / (1 + self._rate)
