"""Compiles the JIT's kernels into a plan. It needs NVRTC and the CUDA headers, but no GPU and no C compiler."""

from collections.abc import Sequence

from modeld.core.errors import ModeldError, first_line
from modeld.engines.artifacts.pack import ALIGNMENT, PackWriter
from modeld.engines.base import Built
from modeld.engines.cuda.plan import Launch, Plan, Program, Region, dependencies
from modeld.engines.jit.internals import Binary, Call, Compiler, binary_of
from modeld.engines.jit.portable import PortableEngine, capture
from modeld.engines.jit.trace import Trace
from modeld.engines.jit.winners import Winners
from modeld.engines.processes import process_pool
from modeld.models.contract import Contract

Places = dict[int, tuple[Region, int]]


def cuda_compiler(arch: str) -> Compiler:
    compiler = Compiler.for_cuda(arch)
    try:
        compiler.check("#include <cuda_fp16.h>")
    except Exception as error:  # a missing library, missing headers or an unknown architecture
        reason = f"cannot compile for CUDA {arch}: {first_line(error)}"
        raise ModeldError(f"{reason}; install the CUDA toolkit, or set NVRTC_PATH and CUDA_PATH") from error
    return compiler


def build(contract: Contract, device: str, arch: str, winners: Winners, pack: PackWriter) -> Built:
    compiler, trace = cuda_compiler(arch), Trace(contract, device)
    kernels = {call.kernel.key: call.kernel for call in trace.calls}
    with process_pool("modeld.compiler") as pool:
        codes = dict(zip(kernels, pool.map(compiler.code, kernels.values(), map(winners.get, kernels)), strict=True))
    binaries = {key: binary_of(code) for key, code in codes.items()}

    places, sizes = _place(trace, pack)
    programs = [Program(binary.name, binary.code, binary.grid, binary.block) for binary in binaries.values()]
    graphs = {name: _launches(calls, binaries, places) for name, calls in trace.graphs.items()}
    searched = sum(key in winners for key in trace.searchable)
    pack.finish(Plan(programs, graphs, sizes, searched, len(trace.searchable)).to_bytes())

    def in_memory() -> PortableEngine:
        # The same machine code under tinygrad's own run time, so that any difference is the plan's fault.
        return PortableEngine(contract, device, capture(contract, device, lambda kernel: codes[kernel.key])[0])

    return Built(in_memory, set(trace.searchable))


def _place(trace: Trace, pack: PackWriter) -> tuple[Places, dict[Region, int]]:
    """Each buffer's region and offset, and the size of each region but the weights, which go into the pack."""
    regions = {
        trace.frames: Region.FRAMES,
        trace.floats: Region.FLOATS,
        trace.integers: Region.INTEGERS,
        trace.output: Region.OUTPUT,
        **dict.fromkeys(trace.rings, Region.HISTORY),
    }
    places, sizes = Places(), dict.fromkeys(Region, 0)
    for view in (view for call in trace.calls for view in call.arguments):
        if view.buffer in places:
            continue
        if view.buffer in trace.weights:
            places[view.buffer] = Region.WEIGHTS, pack.add(trace.weights[view.buffer])
        else:
            region = regions.get(view.buffer, Region.SCRATCH)
            places[view.buffer] = region, sizes[region]
            sizes[region] += -(-view.buffer_bytes // ALIGNMENT) * ALIGNMENT
    return places, sizes


def _launches(graph: Sequence[Call], binaries: dict[str, Binary], places: Places) -> list[Launch]:
    calls = [(call, binaries[call.kernel.key]) for call in graph]
    waits = dependencies(
        ({call.arguments[i].buffer for i in binary.arguments}, {call.arguments[i].buffer for i in binary.written})
        for call, binary in calls
    )
    launches = []
    for (call, binary), after in zip(calls, waits, strict=True):
        views = [call.arguments[position] for position in binary.arguments]
        arguments = [(places[view.buffer][0], places[view.buffer][1] + view.offset) for view in views]
        launches.append(Launch(list(binaries).index(call.kernel.key), arguments, after))
    return launches
