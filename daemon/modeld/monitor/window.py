"""The last few seconds of frames, as rates and percentiles."""

from collections import Counter, deque
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from modeld.core.timing import CAUSES, STAGES
from modeld.monitor.watch import Timing

SPAN_S = 10.0
PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}
_TIMES = (*STAGES, "latency")
_MAX_FRAMES = 10_000


class _Frame(NamedTuple):
    heard_s: float
    seconds: list[float]
    cause: str
    dropped: dict[str, int]


class Window:
    def __init__(self) -> None:
        self._frames: deque[_Frame] = deque(maxlen=_MAX_FRAMES)
        self._now_s = 0.0

    def advance(self, timings: Iterable[Timing], now_s: float) -> None:
        self._now_s = now_s
        for timing in timings:
            seconds = [getattr(timing, name) for name in _TIMES]
            dropped = {cause: getattr(timing.droppedBy, cause) for cause in CAUSES}
            self._frames.append(_Frame(now_s, seconds, timing.cause, dropped))
        while self._frames and self._frames[0].heard_s <= now_s - SPAN_S:
            self._frames.popleft()

    @property
    def rate_hz(self) -> float:
        """Up to now, so that it falls as soon as frames stop."""
        span_s = self._now_s - self._frames[0].heard_s if self._frames else 0
        return (len(self._frames) - 1) / span_s if span_s else 0.0

    @property
    def percentiles_s(self) -> dict[str, list[float]]:
        """By stage, and for the whole `latency`."""
        if not self._frames:
            return {}
        table = np.percentile([frame.seconds for frame in self._frames], list(PERCENTILES.values()), axis=0)
        return dict(zip(_TIMES, table.T.tolist(), strict=True))

    @property
    def late(self) -> Counter[str]:
        return Counter(frame.cause for frame in self._frames if frame.cause != "none")

    @property
    def dropped(self) -> Counter[str]:
        return Counter({cause: sum(frame.dropped[cause] for frame in self._frames) for cause in CAUSES})
