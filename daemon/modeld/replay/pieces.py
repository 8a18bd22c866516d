"""From drives to pieces of work."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from itertools import groupby

from modeld.recordings.sources import Drive


class Split(Enum):
    SEGMENTS = auto()
    RUNS = auto()
    """Of consecutive unfinished segments, since one worker would gain nothing from more."""
    ROUTES = auto()


@dataclass(frozen=True)
class Piece:
    drive: Drive
    wanted: tuple[int, ...]
    """The places in the drive of the segments to write."""
    exact: bool
    """Whether it starts at the drive's first frame, however far back that is."""

    @property
    def names(self) -> list[str]:
        names = self.drive.names
        return [names[at] for at in self.wanted]


def pieces_of(drive: Drive, finished: Collection[str], split: Split) -> Iterator[Piece]:
    unfinished = [at for at, name in enumerate(drive.names) if name not in finished]

    def group(item: tuple[int, int]) -> int:
        rank, at = item
        return {Split.SEGMENTS: at, Split.RUNS: at - rank, Split.ROUTES: 0}[split]

    for _, run in groupby(enumerate(unfinished), group):
        yield Piece(drive, tuple(at for _, at in run), split is Split.ROUTES)
