"""The engine for any tinygrad device: it calls the TinyJit, and copies frames to the device."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from numpy.typing import NDArray
from tinygrad import Tensor

from modeld.core.arrays import Bytes, Floats
from modeld.core.inputs import StepInputs
from modeld.core.nv12 import Image
from modeld.engines.artifacts.pack import Pack, PackWriter
from modeld.engines.base import Built
from modeld.engines.jit import internals
from modeld.engines.jit.arguments import AS_STORED, Clocks, Precision, arguments, ring_slots
from modeld.engines.jit.memory import Inbox, empty, upload
from modeld.engines.jit.step import Step
from modeld.engines.jit.winners import Winners
from modeld.models.contract import Contract

Jits = Mapping[str, Callable[..., None]]


class PortableEngine:
    def __init__(self, contract: Contract, device: str, jits: Jits, precision: Precision = AS_STORED) -> None:
        self.description = f"the tinygrad JIT on {device}"
        self._device, self._jits, self._slots = device, jits, ring_slots(contract, device, precision).values()
        self._inbox, self._output = Inbox(device), empty(arguments(contract, device)["output"], device)
        self._clocks = Clocks(contract, device)
        self.reset()

    def attach(self, buffers: Sequence[Bytes]) -> None:
        """There is nothing to prepare: frames are copied."""

    def prepare_launch(self) -> None:
        """A step is too long for that to matter."""

    def step(self, narrow: Image, wide: Image, inputs: StepInputs) -> Floats:
        self._call("step", narrow, wide, inputs)
        return self._output.numpy()

    def skip(self, narrow: Image, wide: Image, inputs: StepInputs) -> None:
        if "skip" in self._jits:
            self._call("skip", narrow, wide, inputs)

    def reset(self) -> None:
        self._rings = [upload(slot.zeros(), self._device) for slot in self._slots]
        self._clocks.reset()

    def close(self) -> None:
        self._rings.clear()

    def _call(self, name: str, narrow: Image, wide: Image, inputs: StepInputs) -> None:
        self._inbox.fill(narrow, wide, inputs.values, self._clocks.runs, self._clocks.frames)
        self._jits[name](*self._inbox.tensors, self._output, *self._rings)
        self._clocks.advance(ran=name == "step")


def capture(
    contract: Contract,
    device: str,
    choose: Callable[[internals.Kernel], internals.Code],
    precision: Precision = AS_STORED,
) -> tuple[Jits, list[tuple[Tensor, NDArray[Any]]]]:
    """The step's JITs, and the weights that they hold."""
    weights: list[tuple[Tensor, NDArray[Any]]] = []

    def keep(array: NDArray[Any]) -> Tensor:
        weights.append((upload(array, device), array))
        return weights[-1][0]

    def realised(function: Callable[..., list[Tensor]], *tensors: Tensor) -> None:
        Tensor.realize(*function(*tensors))

    def fresh_arguments() -> list[Tensor]:
        _, _, _, *slots = arguments(contract, device, precision).values()
        return [*Inbox(device).tensors, *(upload(slot.zeros(), device) for slot in slots)]

    jits = {
        name: internals.captured(partial(realised, function), fresh_arguments(), device, choose)
        for name, function in Step(contract, device, keep, precision=precision).functions.items()
    }
    return jits, weights


def build(contract: Contract, device: str, winners: Winners, pack: PackWriter, precision: Precision) -> Built:
    keys: set[str] = set()

    def choose(kernel: internals.Kernel) -> internals.Code:
        keys.update([kernel.key] if kernel.searchable else [])
        return kernel.with_opts(winners.get(kernel.key))

    jits, weights = capture(contract, device, choose, precision)
    pack.finish(internals.dumps(jits, {internals.buffer_id(tensor): pack.add(array) for tensor, array in weights}))
    return Built(lambda: PortableEngine(contract, device, jits, precision), keys)


def load(contract: Contract, device: str, pack: Pack, precision: Precision) -> PortableEngine:
    return PortableEngine(contract, device, internals.loads(pack.program, pack), precision)
