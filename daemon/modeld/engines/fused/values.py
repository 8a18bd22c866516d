"""What rules work with: values about which more is known than how tinygrad would compute them."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from tinygrad import Tensor, dtypes

from modeld.engines.fused.addressing import Matrix, Positions, matrix_of
from modeld.engines.fused.formula import OWN, Formula, rendered
from modeld.engines.fused.kernels import VECTOR, Kernel
from modeld.engines.jit.network import Upload, Value
from modeld.engines.jit.sliceable import Box, Sliceable, as_slices

Launch = Callable[[Kernel, str, Sequence[Tensor]], Sequence[Tensor]]
"""From a kernel, its formula in C and its inputs to its flat outputs."""


class Tools(NamedTuple):
    upload: Upload
    launch: Launch


class Node(NamedTuple):
    op: str
    inputs: Sequence[Value]
    """Without the optional ones that are left out at the end."""
    attributes: Mapping[str, Any]
    opset: int
    generally: Callable[[Box], Tensor]
    """Reads its result as tinygrad computes it."""


@dataclass(frozen=True, eq=False)
class Work:
    kernel: Kernel
    inputs: Sequence[Tensor]
    weights: NDArray[Any]
    tools: Tools
    first: "Result | None" = None
    """What the kernel computes on its way, and has for a second output."""
    number: int = field(default_factory=itertools.count().__next__)


@dataclass(eq=False)
class Result:
    """Its kernel is launched when something first reads it. Until then, operators can still join its formula."""

    work: Work
    formula: Formula = OWN

    @functools.cached_property
    def buffer(self) -> Tensor:
        work, (source, operands) = self.work, rendered(self.formula)
        weights = work.tools.upload(work.weights.ravel())
        own, *others = work.tools.launch(work.kernel, source, [*work.inputs, weights, *operands])
        if work.first and not work.first.launched:
            work.first.buffer = others[0]
        return own

    @property
    def launched(self) -> bool:
        return "buffer" in vars(self)


@dataclass(frozen=True, eq=False)
class Held(Sliceable):
    """Halves in a flat buffer."""

    source: Result | Tensor
    positions: Positions
    arrange: Callable[[Tensor], Tensor]
    """Does to the buffer what has been done to `positions`."""

    @classmethod
    def at(cls, source: Result | Tensor, positions: Positions, arrange: Callable[[Tensor], Tensor]) -> Self:
        return cls(positions.shape, lambda box: arrange(_buffer(source))[as_slices(box)], source, positions, arrange)

    @classmethod
    def stored_as(cls, source: Result | Tensor, shape: Sequence[int], order: Sequence[int] = ()) -> Self:
        """`order` has the axes as they lie in the buffer, the slowest first."""
        order = order or range(len(shape))
        stored, back = [shape[axis] for axis in order], np.argsort(order).tolist()
        positions = np.arange(np.prod(shape), dtype=np.int32).reshape(stored).transpose(back)
        return cls.at(source, positions, lambda buffer: buffer.reshape(stored).permute(back))

    @classmethod
    def copy_of(cls, value: Sliceable, order: Sequence[int] = ()) -> Self:
        """tinygrad may have widened what is float16 in the graph, such as a power with a float32 exponent."""
        tensor = value.whole().permute(list(order)) if order else value.whole()
        return cls.stored_as(tensor.half().flatten().contiguous(), value.shape, order)

    @property
    def buffer(self) -> Tensor:
        return _buffer(self.source)

    @property
    def open_result(self) -> Result | None:
        """If its kernel is still to be launched, and it has each of that kernel's elements once."""
        if not isinstance(self.source, Result) or self.source.launched:
            return None
        size = self.source.work.kernel.rows * self.source.work.kernel.columns
        return self.source if self.positions.size == size and np.bincount(self.positions.ravel()).max() == 1 else None


@dataclass(frozen=True, eq=False)
class Scores(Sliceable):
    """`scale * queries @ keys + mask`, or with `normalised` its softmax."""

    queries: Sliceable
    keys: Sliceable
    mask: NDArray[np.float32]
    scale: float = 1.0
    normalised: bool = False


@dataclass(frozen=True, eq=False)
class Length(Sliceable):
    """The length of each row of `vectors`, or `floor` if that is more."""

    vectors: Sliceable
    floor: float = 0.0


def is_half(value: Sliceable) -> bool:
    return isinstance(value, Held) or value.whole().dtype == dtypes.half


def rows_of(value: Sliceable, order: Sequence[int] = ()) -> tuple[Tensor, Matrix]:
    """As a matrix, whose columns are the last axis of `order`: whole vectors. It is copied only if it must be."""

    def matrix(held: Held) -> Matrix | None:
        positions = held.positions.transpose(order) if order else held.positions
        return matrix_of(positions.reshape(-1, positions.shape[-1]))

    if isinstance(value, Held) and (found := matrix(value)) and found.in_vectors(VECTOR):
        return value.buffer, found
    found = matrix(copy := Held.copy_of(value, order))
    assert found
    return copy.buffer, found


def _buffer(source: Result | Tensor) -> Tensor:
    return source.buffer if isinstance(source, Result) else source
