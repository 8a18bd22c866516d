"""A step's kernels, hand-written where a rule allows. tinygrad schedules those too, without seeing into them."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from tinygrad import Tensor, dtypes

from modeld.engines.fused.graph import FusingGraph
from modeld.engines.fused.kernels import Kernel
from modeld.engines.jit import internals
from modeld.engines.jit.arguments import AS_STORED, Precision
from modeld.engines.jit.trace import Trace
from modeld.models.contract import Contract


class Handwritten(NamedTuple):
    kernel: Kernel
    formula: str


class FusedTrace(Trace):
    def __init__(self, contract: Contract, device: str, precision: Precision = AS_STORED) -> None:
        self._labels: dict[Handwritten, str] = {}
        super().__init__(contract, device, functools.partial(FusingGraph, launch=self._launch), precision)
        self._labelled = {label: handwritten for handwritten, label in self._labels.items()}

    def handwritten(self, call: internals.Call) -> Handwritten | None:
        return self._labelled.get(call.kernel.label)

    @property
    def searchable(self) -> dict[str, internals.Call]:
        own = {handwritten.kernel.key: call for call in self.calls if (handwritten := self.handwritten(call))}
        return own | super().searchable

    def _launch(self, kernel: Kernel, formula: str, inputs: Sequence[Tensor]) -> list[Tensor]:
        size, device = kernel.rows * kernel.columns, inputs[0].device
        outputs = [Tensor.empty(size, dtype=dtypes.half, device=device) for _ in range(kernel.outputs)]
        label = self._labels.setdefault(Handwritten(kernel, formula), f"handwritten_{len(self._labels)}")
        return internals.opaque_call(label, outputs, inputs)
