"""The step's kernels and buffers, found without running anything."""

from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray
from tinygrad import Tensor

from modeld.engines.jit import internals
from modeld.engines.jit.arguments import AS_STORED, Precision, Slot, arguments
from modeld.engines.jit.network import Graph
from modeld.engines.jit.step import Step
from modeld.models.contract import Contract


class Trace:
    def __init__(
        self, contract: Contract, device: str, graph: Callable[..., Graph] = Graph, precision: Precision = AS_STORED
    ) -> None:
        tensors: list[Tensor] = []  # kept, so that no buffer's identity is reused
        self.weights: dict[int, NDArray[Any]] = {}

        def declare(slot: Slot) -> Tensor:
            tensors.append(Tensor.empty(slot.shape, dtype=slot.dtype, device=device))
            return tensors[-1]

        def upload(array: NDArray[Any]) -> Tensor:
            tensor = declare(Slot(array.shape, array.dtype.name))
            self.weights[internals.buffer_id(tensor)] = array
            return tensor

        given = [declare(slot) for slot in arguments(contract, device, precision).values()]
        self.frames, self.floats, self.integers, self.output, *self.rings = map(internals.buffer_id, given)
        with internals.default_device(device):
            functions = Step(contract, device, upload, graph, precision).functions
            self.graphs = {name: internals.schedule(function(*given)) for name, function in functions.items()}
        self.calls = [call for calls in self.graphs.values() for call in calls]

    @property
    def searchable(self) -> dict[str, internals.Call]:
        """One call of each distinct kernel that a search can improve, by the kernel's key."""
        return {call.kernel.key: call for call in self.calls if call.kernel.searchable}
