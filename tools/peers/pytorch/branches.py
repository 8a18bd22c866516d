"""Cuts a step into pieces that can run side by side, since Inductor puts all of a graph on one stream."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from tools.peers.pytorch.operators import OPERATORS
from tools.peers.pytorch.program import Call
from tools.peers.pytorch.step import Step

_JOINING = tuple(OPERATORS[op] for op in ("Cast", "Concat", "Identity"))


class Piece(NamedTuple):
    calls: tuple[Call, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    after: tuple[int, ...]
    """The earlier pieces whose outputs it reads."""


def run_piece(piece: Piece, *inputs: Tensor) -> list[Tensor]:
    values = dict(zip(piece.inputs, inputs, strict=True))
    for call in piece.calls:
        values[call.output] = call.run(values)
    return [values[name] for name in piece.outputs]


def pieces(step: Step, *, serial: bool) -> list[Piece]:
    """In an order that they can run in. The last one waits for all others, and alone writes to the rings.

    The warp is a piece of its own, or it would be fused into its readers and cross the bus once for each.
    """
    calls = step.program.needed_for([step.output, *step.pushes])
    warp, rest = [step.program.calls[step.warped]], [call for call in calls if call.output != step.warped]
    groups = [warp, *([rest] if serial else _by_heads(step, rest))]
    maker = {call.output: number for number, group in enumerate(groups) for call in group}
    inputs = [
        tuple(dict.fromkeys(name for call in group for name in call.inputs if maker.get(name) != number))
        for number, group in enumerate(groups)
    ]
    shared = {step.output, *(name for names in inputs for name in names)}
    return [
        Piece(
            tuple(group),
            names,
            tuple(call.output for call in group if call.output in shared),
            tuple(sorted({maker[name] for name in names if name in maker})),
        )
        for group, names in zip(groups, inputs, strict=True)
    ]


def _by_heads(step: Step, calls: Sequence[Call]) -> list[list[Call]]:
    """Calls that serve the same heads belong together."""
    served: dict[str, frozenset[str]] = defaultdict(frozenset)
    served |= {head: frozenset([head]) for head in _heads(step, step.program.calls[step.output].inputs[0])}
    for call in reversed(calls):
        for name in call.inputs:
            served[name] |= served[call.output]
    groups = defaultdict(list)
    for call in calls:
        groups[served[call.output]].append(call)
    return [groups[heads] for heads in sorted(groups, key=len, reverse=True)]


def _heads(step: Step, name: str) -> Iterator[str]:
    if (call := step.program.calls.get(name)) and call.function in _JOINING:
        for part in call.inputs:
            yield from _heads(step, part)
    else:
        yield name
