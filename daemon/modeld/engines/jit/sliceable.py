"""Values that are sliced before they are computed.

tinygrad computes all of a value that has several readers. A graph that slices a concatenation would then wait for
operands that it does not need, and one that takes two frames from a queue would copy the whole queue.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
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
    parts: Mapping[int, Sequence["Sliceable"]] = field(default_factory=dict, kw_only=True)
    """By axis, what it is a concatenation of."""

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(tuple(map(int, tensor.shape)), lambda box: tensor[as_slices(box)])

    @classmethod
    def joined(cls, parts: Sequence["Sliceable"], axis: int) -> Self:
        axis %= len(parts[0].shape)
        parts = [inner for part in parts for inner in part.parts.get(axis, [part])]  # one kernel, however it is nested

        def read(box: Box) -> Tensor:
            pieces, start = [], 0
            for part in parts:
                if inside := [index - start for index in box[axis] if 0 <= index - start < part.shape[axis]]:
                    pieces.append(part.read(_with(box, axis, range(inside[0], inside[-1] + 1, box[axis].step))))
                start += part.shape[axis]
            return Tensor.cat(*pieces, dim=axis) if pieces else parts[0].read(_with(box, axis, range(0)))

        shape = parts[0].shape
        return cls(
            (*shape[:axis], sum(part.shape[axis] for part in parts), *shape[axis + 1 :]), read, parts={axis: parts}
        )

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

    def unsqueezed(self, axis: int) -> "Sliceable":
        axis %= len(self.shape) + 1

        def read(box: Box) -> Tensor:
            tensor = self.read(box[:axis] + box[axis + 1 :]).unsqueeze(axis)
            return tensor[(*[slice(None)] * axis, slice(len(box[axis])))]

        return Sliceable((*self.shape[:axis], 1, *self.shape[axis:]), read)

    def permuted(self, order: Sequence[int]) -> "Sliceable":
        def read(box: Box) -> Tensor:
            return self.read(tuple(box[order.index(axis)] for axis in range(len(order)))).permute(order)

        return Sliceable(tuple(self.shape[axis] for axis in order), read)

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Sliceable":
        """`function` works element by element."""
        return Sliceable(self.shape, lambda box: function(self.read(box)))
