"""The worst moments of a signal: the peaks of separate events, not neighbouring frames of one."""

from typing import Generic, NamedTuple, TypeVar

_SAME_EVENT_FRAMES = 40

Detail = TypeVar("Detail")


class Peak(NamedTuple, Generic[Detail]):
    difference: float
    drive: int
    frame_id: int
    detail: Detail


class Worst(Generic[Detail]):
    def __init__(self, count: int) -> None:
        self._count = count
        self.peaks: list[Peak[Detail]] = []
        """The largest first, and among equals the earliest."""

    def offer(self, peak: Peak[Detail]) -> None:
        def is_near(other: Peak[Detail]) -> bool:
            return other.drive == peak.drive and abs(other.frame_id - peak.frame_id) < _SAME_EVENT_FRAMES

        if peak.difference > max((other.difference for other in self.peaks if is_near(other)), default=0):
            kept = [*(other for other in self.peaks if not is_near(other)), peak]
            self.peaks = sorted(kept, key=lambda each: -each.difference)[: self._count]
