"""Values about which more is known than how tinygrad would compute them. Any operator can still read them."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray
from tinygrad import Tensor

from modeld.engines.fused.addressing import Positions
from modeld.engines.fused.formula import OWN, Formula, rendered
from modeld.engines.fused.kernels import Kernel
from modeld.engines.jit.sliceable import Sliceable, as_slices

Launch = Callable[[Kernel, str, Sequence[Tensor]], Tensor]
"""From a kernel, its formula in C and its inputs to its flat output."""


@dataclass(frozen=True, eq=False)
class Work:
    kernel: Kernel
    inputs: Sequence[Tensor]
    launch: Launch
    number: int = field(default_factory=itertools.count().__next__)


@dataclass(eq=False)
class Result:
    """Its kernel is launched when something first reads it. Until then, operators can still join its formula."""

    work: Work
    formula: Formula = OWN

    @functools.cached_property
    def buffer(self) -> Tensor:
        source, operands = rendered(self.formula)
        return self.work.launch(self.work.kernel, source, [*self.work.inputs, *operands])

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
        tensor = value.whole().permute(list(order)) if order else value.whole()
        return cls.stored_as(tensor.flatten().contiguous(), value.shape, order)

    @property
    def buffer(self) -> Tensor:
        return _buffer(self.source)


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


def _buffer(source: Result | Tensor) -> Tensor:
    return source.buffer if isinstance(source, Result) else source
