"""Sets up a kernel search for a model on a device."""

from collections.abc import Iterator

import numpy as np

from modeld.engines.artifacts.compiler import architecture, can_fuse
from modeld.engines.base import EngineOptions
from modeld.engines.cuda.build import prepare_nvrtc
from modeld.engines.cuda.driver import Gpu
from modeld.engines.cuda.rig import CudaRig
from modeld.engines.devices import choose_target
from modeld.engines.fused.kernels import MAX_WORKSPACE_BYTES
from modeld.engines.fused.search import Tilings
from modeld.engines.fused.trace import FusedTrace
from modeld.engines.jit.internals import Call, Compiler
from modeld.engines.jit.rig import PortableRig
from modeld.engines.jit.trace import Trace
from modeld.engines.jit.tune import Generated, Rig, Subject, Tuned, random_arguments, tune
from modeld.engines.jit.winners import Winners
from modeld.models.contract import Contract


class Tuning:
    """With `again`, shipped results do not count as done. Those searched on this machine always do."""

    def __init__(self, contract: Contract, options: EngineOptions, *, again: bool = False) -> None:
        target = choose_target(options)
        arch, self._device = architecture(target, options.home), target.device
        self._gpu = None
        if target.cuda_ordinal is not None:
            prepare_nvrtc(target.cuda_ordinal)
            self._gpu = Gpu(target.cuda_ordinal)
        self._compiler = Compiler.for_cuda(arch) if self._gpu else Compiler.for_device(target.device)
        self._trace = (FusedTrace if can_fuse(target, arch, options) else Trace)(contract, target.device)
        self.winners, self._calls = Winners(options.home, target.with_architecture(arch)), self._trace.searchable
        done = self.winners.searched_here if again else self.winners.__contains__
        self._subjects = [self._subject(call) for key, call in self._calls.items() if not done(key)]
        self.total, self.remaining = len(self._calls), len(self._subjects)

    def run(self, trials: int) -> Iterator[Tuned]:
        return tune(self._subjects, self._rig, self.winners, trials)

    def _subject(self, call: Call) -> Subject:
        if isinstance(self._trace, FusedTrace) and (handwritten := self._trace.handwritten(call)):
            return Tilings(handwritten, len(call.arguments), self._compiler)
        return Generated(call.kernel, self._compiler)

    def _rig(self, subject: Subject) -> Rig:
        arguments = random_arguments(call := self._calls[subject.key])
        if not self._gpu:
            return PortableRig(self._device, arguments)
        if not isinstance(subject, Tilings):
            return CudaRig(self._gpu, arguments)
        results = [position for position, view in enumerate(call.arguments) if view.buffer not in self._trace.weights]
        workspace = np.zeros(MAX_WORKSPACE_BYTES, np.uint8)
        return CudaRig(self._gpu, [*arguments, workspace], cached=[*results, len(arguments)])
