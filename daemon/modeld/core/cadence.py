"""What a stream's frame ids and times say about its camera."""

from collections import deque
from enum import Enum, auto
from statistics import fmean

from modeld.core.behaviour import STEP_NS, STEP_S
from modeld.core.pairing import FRAME_IDS, Frame

_LONG_GAP = 10
"""Shorter gaps are dropped frames, which are counted elsewhere."""
_MAX_DUPLICATES = 2
"""A camera that goes on filling buffers under one id and one time simply does not stamp its frames."""
_RATED_FRAMES, _LATEST_FRAMES = 20, 6
_RATE_TOLERANCE = 0.15
_USUAL_PERIODS_NS = range(STEP_NS * 9 // 10, STEP_NS * 11 // 10)
"""Well within the tolerance, so that a run of these needs no rating."""


class Slip(Enum):
    DUPLICATE = auto()
    ID_REPEATS = auto()
    IDS_RESTART = auto()
    IDS_JUMP = auto()
    TIME_STANDS = auto()
    TIME_GOES_BACK = auto()
    RATE = auto()


class Cadence:
    def __init__(self) -> None:
        self.latest: Frame | None = None
        self._repeats = self._usual = 0
        self._periods_ns: deque[int] = deque(maxlen=_RATED_FRAMES)

    def check(self, frame: Frame) -> tuple[Slip, str] | None:
        """What is wrong with the stream, going by this frame, and how to say so after the camera's name."""
        last, self.latest = self.latest, frame
        if last is None:
            return None
        step = (frame.frame_id - last.frame_id + FRAME_IDS // 2) % FRAME_IDS - FRAME_IDS // 2
        period_ns = frame.sof_ns - last.sof_ns
        self._repeats = self._repeats + 1 if step == period_ns == 0 else 0
        if step == 1 and period_ns > 0:
            self._periods_ns.append(period_ns)
            self._usual = self._usual + 1 if period_ns in _USUAL_PERIODS_NS else 0
            return None if self._usual >= _RATED_FRAMES else self._rate()
        if self._repeats and (self._repeats <= _MAX_DUPLICATES or frame.buffer == last.buffer):
            return Slip.DUPLICATE, f"announced frame {frame.frame_id} twice; ignoring the repeat"
        if step == 0:
            return Slip.ID_REPEATS, f"repeats the frame id {frame.frame_id}; taking each for a new frame"
        if step < 0:
            return Slip.IDS_RESTART, f"went back from frame {last.frame_id} to {frame.frame_id}; starting a new drive"
        if period_ns == 0:
            return Slip.TIME_STANDS, "has a clock that stands still; going by the frames' order"
        if period_ns < 0:
            return Slip.TIME_GOES_BACK, f"has a clock that went back by {-period_ns / 1e9:.3g} s; going on from there"
        if step > _LONG_GAP:
            return Slip.IDS_JUMP, f"jumped from frame {last.frame_id} to {frame.frame_id}; going on from there"
        return None

    def _rate(self) -> tuple[Slip, str] | None:
        if len(self._periods_ns) < _RATED_FRAMES:
            return None
        periods_ns = self._periods_ns
        ratio = (_RATED_FRAMES - 1) * STEP_NS / (sum(periods_ns) - max(periods_ns))  # one pause is not a rate
        if abs(ratio - 1) <= _RATE_TOLERANCE:
            return None
        rate_hz = 1e9 / fmean(list(periods_ns)[-_LATEST_FRAMES:])  # the others may be from before it changed
        return Slip.RATE, f"runs at {rate_hz:.0f} Hz, so the model misjudges every speed; set it to {1 / STEP_S:.0f} Hz"
