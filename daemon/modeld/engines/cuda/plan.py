"""A compiled step as plain data: machine code, weights, and which kernel runs on which memory after which."""

import json
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path
from typing import Self

WEIGHTS_FILE, KERNELS_FILE, _PLAN_FILE = "weights.bin", "kernels.bin", "plan.json"


class Region(StrEnum):
    """Each is one allocation."""

    WEIGHTS = "weights"
    SCRATCH = "scratch"
    HISTORY = "history"
    FLOATS = "floats"
    INTEGERS = "integers"
    OUTPUT = "output"
    FRAMES = "frames"
    """It starts at address 0, so that a frame's first byte, an integer input, can be anywhere."""


@dataclass(frozen=True)
class Program:
    name: str
    start: int
    stop: int
    """Its bytes in the kernels file."""
    grid: Sequence[int]
    block: Sequence[int]


@dataclass(frozen=True)
class Launch:
    program: int
    arguments: Sequence[tuple[Region, int]]
    after: Sequence[int]


@dataclass(frozen=True)
class Plan:
    programs: list[Program]
    launches: list[Launch]
    sizes: dict[Region, int]
    period: int
    searched: int
    searchable: int

    def save(self, folder: Path) -> None:
        (folder / _PLAN_FILE).write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, folder: Path) -> Self:
        fields = json.loads((folder / _PLAN_FILE).read_bytes())
        fields["programs"] = [Program(**program) for program in fields["programs"]]
        fields["launches"] = [Launch(**launch) for launch in fields["launches"]]
        return cls(**fields)


def dependencies(accesses: Iterable[tuple[set[Hashable], set[Hashable]]]) -> list[list[int]]:
    """From what each kernel in turn uses and writes, the fewest earlier kernels that it must wait for."""
    earlier: list[tuple[set[Hashable], set[Hashable], set[int]]] = []
    result = []
    for used, written in accesses:
        direct: list[int] = []
        ancestors: set[int] = set()
        for position, (their_used, their_written, their_ancestors) in reversed(list(enumerate(earlier))):
            if position not in ancestors and (used & their_written or written & their_used):
                direct.append(position)
                ancestors |= their_ancestors | {position}
        earlier.append((used, written, ancestors))
        result.append(direct)
    return result
