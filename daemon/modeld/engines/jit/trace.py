"""The step's kernels and buffers, found without running anything."""

from typing import Any

from numpy.typing import NDArray
from tinygrad import Tensor

from modeld.engines.jit import internals
from modeld.engines.jit.step import FLOATS, FRAMES, INTEGERS, Slot, Step
from modeld.models.contract import Contract


class Trace:
    def __init__(self, contract: Contract, device: str) -> None:
        tensors: list[Tensor] = []  # kept, so that no buffer's identity is reused
        self.weights: dict[int, NDArray[Any]] = {}

        def declare(slot: Slot) -> Tensor:
            tensors.append(Tensor.empty(slot.shape, dtype=slot.dtype, device=device))
            return tensors[-1]

        def upload(array: NDArray[Any]) -> Tensor:
            tensor = declare(Slot(array.shape, array.dtype.name))
            self.weights[internals.buffer_id(tensor)] = array
            return tensor

        step = Step(contract, upload, float32=device == "CPU")
        arguments = [declare(slot) for slot in (FRAMES, FLOATS, INTEGERS, step.output, *step.rings.values())]
        self.frames, self.floats, self.integers, self.output, *self.rings = map(internals.buffer_id, arguments)
        self.period = step.period
        with internals.default_device(device):
            self.calls = internals.schedule(step(*arguments))

    @property
    def searchable(self) -> dict[str, internals.Call]:
        """One call of each distinct kernel that a search can improve, by the kernel's key."""
        return {call.kernel.key: call for call in self.calls if call.kernel.searchable}
