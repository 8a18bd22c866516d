"""Values that are sliced before they are computed.

tinygrad computes all of a value that has several readers. A graph that slices a concatenation would then wait for
operands that it does not need, and one that takes two frames from a queue would copy the whole queue.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from tinygrad import Tensor

Box = tuple[range, ...]
"""The indices to take along each axis. Steps are positive."""


def as_slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(indices.start, indices.stop, indices.step) for indices in box)


def _with(box: Box, axis: int, indices: range) -> Box:
    return (*box[:axis], indices, *box[axis + 1 :])


@dataclass(frozen=True)
class Sliceable:
    shape: tuple[int, ...]
    read: Callable[[Box], Tensor]

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(tuple(map(int, tensor.shape)), lambda box: tensor[as_slices(box)])

    @classmethod
    def joined(cls, parts: Sequence["Sliceable"], axis: int) -> Self:
        axis %= len(parts[0].shape)

        def read(box: Box) -> Tensor:
            pieces, start = [], 0
            for part in parts:
                if inside := [index - start for index in box[axis] if 0 <= index - start < part.shape[axis]]:
                    pieces.append(part.read(_with(box, axis, range(inside[0], inside[-1] + 1, box[axis].step))))
                start += part.shape[axis]
            return Tensor.cat(*pieces, dim=axis) if pieces else parts[0].read(_with(box, axis, range(0)))

        shape = parts[0].shape
        return cls((*shape[:axis], sum(part.shape[axis] for part in parts), *shape[axis + 1 :]), read)

    def whole(self) -> Tensor:
        return self.read(tuple(map(range, self.shape)))

    def sliced(self, axis: int, cut: slice) -> "Sliceable":
        axis %= len(self.shape)
        kept = range(self.shape[axis])[cut]
        shape = (*self.shape[:axis], len(kept), *self.shape[axis + 1 :])
        return Sliceable(shape, lambda box: self.read(_with(box, axis, kept[as_slices(box)[axis]])))

    def selected(self, axis: int, index: int) -> "Sliceable":
        axis %= len(self.shape)
        index %= self.shape[axis]
        shape = self.shape[:axis] + self.shape[axis + 1 :]
        return Sliceable(
            shape, lambda box: self.read((*box[:axis], range(index, index + 1), *box[axis:])).squeeze(axis)
        )

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Sliceable":
        """`function` works element by element."""
        return Sliceable(self.shape, lambda box: function(self.read(box)))
