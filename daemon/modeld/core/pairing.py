"""Which frames make a step, and how many were missed."""

from collections import deque
from typing import NamedTuple

from modeld.core.arrays import Bytes
from modeld.core.geometry import Stream
from modeld.core.nv12 import Image, Nv12

HALF_FRAME_NS = 25_000_000
MAX_SKEW_NS = 10_000_000
FRAME_IDS = 2**32
"""They wrap around."""
_MAX_WAITING = 12
_MAX_AHEAD_NS, _MAX_BEHIND_NS = 125_000_000, 75_000_000
"""A wide frame that began much later is no partner, and a wide camera that is further behind is not back."""
_PATIENCE_FRAMES, _PATIENCE_NS = 4, 120_000_000
"""The wide camera is waited for until both have passed, so that a burst of frames does not use the patience up."""


class Frame(NamedTuple):
    stream: Stream
    layout: Nv12
    frame_id: int
    sof_ns: int
    eof_ns: int
    buffer: int = 0
    received_ns: int = 0
    pixels: Bytes | None = None
    """The live loop leaves them in the camera's `buffer`, where its workers read them."""

    @property
    def image(self) -> Image:
        assert self.pixels is not None
        return Image(self.pixels, self.layout)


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
        # Older main frames are kept beside the newest, or a lagging wide camera would never find its partner.
        self._mains: list[Frame] = []
        self._extras: deque[Frame] = deque(maxlen=_MAX_WAITING)
        self._not_before_ns, self._main_ns = 0, -1
        self.alone = False
        """Whether the wide camera has been given up on. Until it is back, the main one feeds both views."""

    def add(self, frame: Frame) -> None:
        if self._two_cameras and frame.stream is Stream.WIDE:
            self._extras.append(frame)
            self.alone = self.alone and not -_MAX_BEHIND_NS < frame.sof_ns - self._main_ns < _MAX_AHEAD_NS
            return
        if frame.sof_ns <= self._main_ns:  # the clock stands still or went back, so only the ids tell what is old
            self._mains, self._not_before_ns = [main for main in self._mains if main.sof_ns <= frame.sof_ns], 0
            self._extras = deque((extra for extra in self._extras if extra.frame_id >= frame.frame_id), _MAX_WAITING)
        self._main_ns = frame.sof_ns
        if frame.sof_ns >= self._not_before_ns:
            self._mains.append(frame)
            if len(self._mains) > _MAX_WAITING:
                del self._mains[1]  # the first tells how long the wait has been

    def take(self) -> Pair | None:
        if not (mains := self._mains):
            return None
        for main in reversed(mains):
            for extra in self._extras:
                if -HALF_FRAME_NS < extra.sof_ns - main.sof_ns < _MAX_AHEAD_NS:
                    while self._extras.popleft() is not extra:
                        pass
                    self.alone = False
                    return self._taken(main, extra)
        if self._two_cameras and not self.alone:
            if len(mains) < _PATIENCE_FRAMES or mains[-1].received_ns - mains[0].received_ns < _PATIENCE_NS:
                return None
            self.alone = True
        return self._taken(mains[-1], mains[-1])

    def _taken(self, main: Frame, extra: Frame) -> Pair:
        self._not_before_ns = max(main.sof_ns + 1, extra.sof_ns + HALF_FRAME_NS)
        self._mains = [frame for frame in self._mains if frame.sof_ns >= self._not_before_ns]
        return Pair(main, extra)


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
