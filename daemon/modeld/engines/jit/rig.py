"""Times a search's candidates on any tinygrad device."""

import math
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray
from tinygrad import Tensor

from modeld.engines.jit.internals import Binary, time_binary

_RUNS = 5


class PortableRig:
    def __init__(self, device: str, arguments: Sequence[NDArray[Any]]) -> None:
        self._device, self._arguments = device, arguments
        self._tensors = self._upload()

    def results(self, binary: Binary) -> list[NDArray[Any]]:
        tensors = self._upload()
        time_binary(self._device, binary, tensors)
        return [tensors[position].numpy() for position in binary.written]

    def time(self, binary: Binary) -> float:
        try:
            return min(time_binary(self._device, binary, self._tensors) for _ in range(_RUNS))
        except RuntimeError:
            return math.inf

    def close(self) -> None:
        self._tensors.clear()

    def _upload(self) -> list[Tensor]:
        return [Tensor(array.copy(), self._device).realize() for array in self._arguments]
