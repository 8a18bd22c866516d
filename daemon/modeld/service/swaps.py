"""What became of the latest requests for a model."""

from collections.abc import Iterator
from typing import NamedTuple

FINAL = ("done", "refused", "reverted", "superseded")
_KEPT = 8


class Swap(NamedTuple):
    """The fields of `ModeldStatus.Swap`."""

    request: str
    name: str
    phase: str
    detail: str = ""
    progress: float = -1.0


class Swaps:
    def __init__(self) -> None:
        self._swaps: dict[str, Swap] = {}

    def __iter__(self) -> Iterator[Swap]:
        return reversed(self._swaps.values())

    @property
    def pending(self) -> Swap | None:
        return next((swap for swap in self if swap.phase not in FINAL), None)

    def note(self, swap: Swap) -> None:
        if (before := self._swaps.get(swap.request)) and before.phase in FINAL:
            del self._swaps[swap.request]  # asked for again, it is the newest
        self._swaps[swap.request] = swap
        # What is under way is never pushed out, however much rubbish is refused meanwhile.
        for old in [old for old in self if old.phase in FINAL][_KEPT:]:
            del self._swaps[old.request]
