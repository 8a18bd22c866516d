"""History on the device. A step writes one slot and reads the ones that it needs; nothing is shifted."""

from collections.abc import Sequence
from functools import partial

from tinygrad import Tensor, UOp, dtypes

from modeld.engines.jit.internals import fixed_kernel


class Ring:
    """`slots` is (depth + 1, row size), and `clock` is the position of its step count among the integers."""

    def __init__(self, slots: Tensor, integers: Tensor, clock: int) -> None:
        self._slots, self._integers, self._clock = slots, integers, clock

    def rows(self, ages: Sequence[int]) -> Tensor:
        """The rows pushed so many steps ago. The ages, each at least 1, are evenly spaced."""
        size = int(self._slots.shape[0])
        spacing = ages[0] - ages[1] if len(ages) > 1 else 0
        now = self._integers[self._clock].cast(dtypes.int32)
        return self._slots[(now + (size - ages[0]) + spacing * Tensor.arange(len(ages))) % size]

    def push(self, row: Tensor) -> Tensor:
        """The tensor whose realisation stores this step's row."""
        row = row.flatten().cast(self._slots.dtype).contiguous()
        return Tensor.custom_kernel(self._slots, row, self._integers, fxn=partial(_push_kernel, self._clock))[0]


def _push_kernel(clock: int, slots: UOp, row: UOp, integers: UOp) -> UOp:
    element = UOp.range(row.shape[0], 0)
    slot = integers[clock].cast(dtypes.int32) % slots.shape[0]
    return fixed_kernel("push", slots[slot, element].store(row[element]).end(element))
