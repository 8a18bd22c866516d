"""The plain loop, with the kernels of our general path and their search results in its TinyJit."""

from pathlib import Path

import numpy as np

from modeld.core.arrays import Floats
from modeld.core.inputs import StepInputs
from modeld.core.nv12 import Image
from modeld.devtools.bench import LAYOUT, plain_loop
from modeld.engines.base import Engine
from modeld.engines.compiling.compiler import architecture
from modeld.engines.devices import Target
from modeld.engines.tinygrad.search import TuningResults
from modeld.models.contract import Contract
from modeld.util.memory import process_pool


def _jit(contract: Contract, device: str, home: Path) -> Engine:
    from modeld.engines.tinygrad.engine import TinygradEngine, capture
    from modeld.engines.tinygrad.internals import KernelCompiler
    from modeld.engines.tinygrad.step import Trace

    arch = architecture(target := Target("tinygrad", device), home)
    tuned, trace = TuningResults(home, target.with_architecture(arch)), Trace(contract, device)
    print(f"searched: {sum(key in tuned for key in trace.searchable)} of {len(trace.searchable)} kernels tuned")
    compiler = KernelCompiler.for_device(device) if target.cuda_ordinal is None else KernelCompiler.for_cuda(arch)
    kernels = {call.kernel.key: call.kernel for call in trace.calls}
    with process_pool("modeld.compiler") as pool:
        codes = dict(zip(kernels, pool.map(compiler.code, kernels.values(), map(tuned.get, kernels)), strict=True))
    return TinygradEngine(contract, device, capture(contract, device, lambda kernel: codes[kernel.key])[0])


def open_step(contract: Contract, device: str, home: Path) -> plain_loop.StepFunction:
    jit, packed = _jit(contract, device, home), np.zeros((2, LAYOUT.used_bytes), np.uint8)
    copies = [Image(row, LAYOUT) for row in packed]

    def step(narrow: Image, wide: Image, inputs: StepInputs) -> Floats:
        for copy, image in zip(copies, (narrow, wide), strict=True):
            copy.pixels[:] = image.pixels[: LAYOUT.used_bytes]
        return jit.step(*copies, inputs)

    jit.step(*copies, StepInputs())
    jit.reset()
    return step


if __name__ == "__main__":
    plain_loop.main(open_step)
