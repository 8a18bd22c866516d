"""Sets up a kernel search for a model on a device."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from numpy.typing import NDArray

from modeld.engines.artifacts.compiler import architecture
from modeld.engines.base import EngineOptions
from modeld.engines.cuda.build import cuda_compiler
from modeld.engines.cuda.driver import Gpu
from modeld.engines.cuda.rig import CudaRig
from modeld.engines.devices import choose_target
from modeld.engines.jit.internals import Compiler
from modeld.engines.jit.rig import PortableRig
from modeld.engines.jit.trace import Trace
from modeld.engines.jit.tune import Rig, Tuned, tune
from modeld.engines.jit.winners import Winners
from modeld.models.contract import Contract


class Tuning:
    """With `again`, shipped results do not count as done. Those searched on this machine always do."""

    def __init__(self, contract: Contract, options: EngineOptions, *, again: bool = False) -> None:
        target = choose_target(options)
        arch, device = architecture(target, options.home), target.device
        self._make_rig: Callable[[Sequence[NDArray[Any]]], Rig]
        if target.cuda_ordinal is not None:
            self._compiler, self._make_rig = cuda_compiler(arch), partial(CudaRig, Gpu(target.cuda_ordinal))
        else:
            self._compiler, self._make_rig = Compiler.for_device(device), partial(PortableRig, device)
        self.winners = Winners(options.home, target.with_architecture(arch))
        calls = Trace(contract, device).searchable
        done = self.winners.searched_here if again else self.winners.__contains__
        self._calls = {key: call for key, call in calls.items() if not done(key)}
        self.total, self.remaining = len(calls), len(self._calls)

    def run(self, trials: int) -> Iterator[Tuned]:
        return tune(self._calls, self._compiler, self._make_rig, self.winners, trials)
