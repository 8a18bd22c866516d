"""From a picture's position in a segment's video to its frame id and times."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from modeld.core.behaviour import STEP_NS

READOUT_NS = 18_000_000
"""From a frame's start to its end, where a recording does not say."""


class Stamp(NamedTuple):
    frame_id: int
    sof_ns: int
    eof_ns: int

    @classmethod
    def ending(cls, frame_id: int, eof_ns: int, sof_ns: int = 0) -> "Stamp":
        return cls(frame_id, sof_ns or max(eof_ns - READOUT_NS, 0), eof_ns)

    def later(self, frames: int) -> "Stamp":
        return Stamp(*(max(0, value + frames * step) for value, step in zip(self, (1, STEP_NS, STEP_NS), strict=True)))


class IndexEntry(NamedTuple):
    """An `EncodeIndex`. Its stamp's times are zero in logs from before late 2020."""

    segment: int
    position: int
    stamp: Stamp
    logged_ns: int


class Stamps:
    """Positions that the log does not describe continue at 20 Hz from the nearest one that it does."""

    def __init__(self, known: Mapping[int, Stamp], *, indexed: bool = False) -> None:
        self._known, self._positions = known, sorted(known)
        self.count = self._positions[-1] + 1 if indexed else None
        """How many pictures the log says that there are."""

    @classmethod
    def of(cls, index: Sequence[IndexEntry], states: Mapping[int, Stamp]) -> "Stamps | None":
        """`states` holds the camera's state messages by frame id."""
        if not index:
            lowest = min(states, default=0)
            return cls({frame_id - lowest: stamp for frame_id, stamp in states.items()}) if states else None
        ((segment, _),) = Counter(entry.segment for entry in index).most_common(1)
        entries = [entry for entry in index if entry.segment == segment]  # a neighbour's may stray in at the ends
        lowest = min(entry.position for entry in entries)  # a logger that starts late discards up to a keyframe

        def timed(entry: IndexEntry) -> Stamp:
            frame_id = entry.stamp.frame_id
            return entry.stamp if entry.stamp.eof_ns else states.get(frame_id, Stamp.ending(frame_id, entry.logged_ns))

        return cls({entry.position - lowest: timed(entry) for entry in entries}, indexed=True)

    def __getitem__(self, position: int) -> Stamp:
        nearest = self._positions[max(bisect_right(self._positions, position) - 1, 0)]
        return self._known[nearest].later(position - nearest)
