"""A compiled step as plain data: machine code, and which kernel runs on which memory after which."""

import base64
import json
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Self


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
    code: bytes
    grid: Sequence[int]
    block: Sequence[int]
    shared_bytes: int = 0


@dataclass(frozen=True)
class Launch:
    program: int
    arguments: Sequence[tuple[Region, int]]
    after: Sequence[int]


@dataclass(frozen=True)
class Plan:
    programs: list[Program]
    graphs: dict[str, list[Launch]]
    sizes: dict[Region, int]
    searched: int
    searchable: int
    fused: bool = False
    """Each launch itself waits for the one before, so it may start early."""

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self), default=lambda code: base64.b64encode(code).decode()).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        fields = json.loads(data)
        fields["programs"] = [Program(**p | {"code": base64.b64decode(p["code"])}) for p in fields["programs"]]
        fields["graphs"] = {name: [Launch(**launch) for launch in graph] for name, graph in fields["graphs"].items()}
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
