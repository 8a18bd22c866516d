"""Compiles the JIT's kernels into a plan. It needs NVRTC and the CUDA headers, but no GPU and no C compiler."""

from pathlib import Path

from modeld.core.errors import ModeldError, first_line
from modeld.engines.cuda.plan import KERNELS_FILE, WEIGHTS_FILE, Launch, Plan, Program, Region, dependencies
from modeld.engines.jit.internals import Binary, Compiler
from modeld.engines.jit.trace import Trace
from modeld.engines.jit.winners import Winners
from modeld.engines.processes import process_pool
from modeld.models.contract import Contract

_ALIGNMENT = 256


def cuda_compiler(arch: str) -> Compiler:
    compiler = Compiler.for_cuda(arch)
    try:
        compiler.check("#include <cuda_fp16.h>")
    except Exception as error:  # a missing library, missing headers or an unknown architecture
        reason = f"cannot compile for CUDA {arch}: {first_line(error)}"
        raise ModeldError(f"{reason}; install the CUDA toolkit, or set NVRTC_PATH and CUDA_PATH") from error
    return compiler


def build_plan(contract: Contract, arch: str, winners: Winners, folder: Path) -> None:
    compiler, trace = cuda_compiler(arch), Trace(contract, "CUDA")
    kernels = {call.kernel.key: call.kernel for call in trace.calls}
    with process_pool("modeld.compiler") as pool:
        compiled = pool.map(compiler.compile, kernels.values(), map(winners.get, kernels))
        binaries = dict(zip(kernels, compiled, strict=True))

    places, sizes = _place(trace)
    with (folder / WEIGHTS_FILE).open("wb") as file:
        for buffer, (region, offset) in places.items():
            if region is Region.WEIGHTS:
                file.seek(offset)
                file.write(trace.weights[buffer].data)
        file.truncate(sizes[Region.WEIGHTS])
    (folder / KERNELS_FILE).write_bytes(b"".join(binary.code for binary in binaries.values()))

    searched = sum(key in winners for key in trace.searchable)
    launches = _launches(trace, binaries, places)
    Plan(_programs(binaries), launches, sizes, trace.period, searched, len(trace.searchable)).save(folder)


def _place(trace: Trace) -> tuple[dict[int, tuple[Region, int]], dict[Region, int]]:
    """Each buffer's region and offset, and each region's size."""
    regions = {
        trace.frames: Region.FRAMES,
        trace.floats: Region.FLOATS,
        trace.integers: Region.INTEGERS,
        trace.output: Region.OUTPUT,
        **dict.fromkeys(trace.rings, Region.HISTORY),
        **dict.fromkeys(trace.weights, Region.WEIGHTS),
    }
    places, sizes = {}, dict.fromkeys(Region, 0)
    for view in (view for call in trace.calls for view in call.arguments):
        if view.buffer not in places:
            region = regions.get(view.buffer, Region.SCRATCH)
            places[view.buffer] = region, sizes[region]
            sizes[region] += -(-view.buffer_bytes // _ALIGNMENT) * _ALIGNMENT
    return places, sizes


def _programs(binaries: dict[str, Binary]) -> list[Program]:
    programs, start = [], 0
    for binary in binaries.values():
        programs.append(Program(binary.name, start, start := start + len(binary.code), binary.grid, binary.block))
    return programs


def _launches(trace: Trace, binaries: dict[str, Binary], places: dict[int, tuple[Region, int]]) -> list[Launch]:
    calls = [(call, binaries[call.kernel.key]) for call in trace.calls]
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
