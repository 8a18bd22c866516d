"""Makes the plan of a step with hand-written kernels."""

from collections.abc import Callable, Iterable, Sequence

from modeld.engines.artifacts.pack import PackWriter
from modeld.engines.cuda.build import Access, Memory, waits_of
from modeld.engines.cuda.plan import Launch, Plan, Program, Region
from modeld.engines.fused.kernels import Kernel, Tiling
from modeld.engines.fused.launches import ENTRY, Part, chain, for_the_gpu, generated_part, joined
from modeld.engines.fused.trace import FusedTrace, Handwritten
from modeld.engines.jit.arguments import Precision
from modeld.engines.jit.internals import Call, Compiler, binary_of
from modeld.engines.jit.winners import Opts, Winners
from modeld.models.contract import Contract
from modeld.util.memory import process_pool

Compile = Callable[[Sequence[str]], Iterable[bytes]]
"""From each launch's source to its code."""


def build(
    contract: Contract, device: str, arch: str, winners: Winners, pack: PackWriter, precision: Precision
) -> set[str]:
    """Returns the keys of the kernels that a search can improve."""
    compiler, trace = Compiler.for_cuda(arch), FusedTrace(contract, device, precision)

    def compile_all(sources: Sequence[str]) -> list[bytes]:
        with process_pool("modeld.compiler") as pool:
            return list(pool.map(compiler.from_source, map(for_the_gpu, sources)))

    pack.finish(plan_of(trace, arch, winners, pack, compile_all).to_bytes())
    return set(trace.searchable)


def plan_of(trace: FusedTrace, arch: str, winners: Winners, pack: PackWriter, compile_all: Compile) -> Plan:
    parts, accesses = _parts(trace, arch, winners)
    memory, numbers = Memory(trace, pack), dict[tuple[Part, ...], int]()

    def launches(calls: Sequence[Call]) -> list[Launch]:
        own = [parts[call.kernel.key] for call in calls]
        waits = waits_of(calls, [accesses[call.kernel.key] for call in calls])
        return [
            Launch(
                numbers.setdefault(tuple(own[i] for i in members), len(numbers)),
                [pointer for i in members for pointer in pointers(calls[i])],
                after=[position - 1] if position else [],
            )
            for position, members in enumerate(chain(waits, own))
        ]

    def pointers(call: Call) -> list[tuple[Region, int]]:
        workspace = [memory.reserve(parts[call.kernel.key].extent.workspace_bytes)] if trace.handwritten(call) else []
        return workspace + [memory.place(call.arguments[position]) for position in accesses[call.kernel.key].used]

    graphs = {name: launches(calls) for name, calls in trace.graphs.items()}
    sources, extents = zip(*map(joined, numbers), strict=True)
    programs = [
        Program(ENTRY, code, (extent.blocks, 1, 1), (extent.threads, 1, 1), extent.shared_bytes)
        for code, extent in zip(compile_all(sources), extents, strict=True)
    ]
    keys = trace.searchable
    return Plan(programs, graphs, memory.sizes, sum(key in winners for key in keys), len(keys), fused=True)


def handwritten_part(handwritten: Handwritten, arguments: int, opts: Opts | None) -> Part:
    """Its first pointer is to its workspace."""
    kernel, tiling = handwritten.kernel, _tiling(handwritten.kernel, opts)
    return Part(kernel.source(tiling, handwritten.formula), kernel.extent(tiling), 1 + arguments)


def as_opts(tiling: Tiling) -> Opts:
    return tuple((name, 0, amount) for name, amount in tiling.items())


def _tiling(kernel: Kernel, opts: Opts | None) -> Tiling:
    """A stored result that this version cannot use gives way to the best guess."""
    tilings = kernel.tilings()
    return next((tiling for tiling in tilings if as_opts(tiling) == opts), tilings[0])


def _parts(trace: FusedTrace, arch: str, winners: Winners) -> tuple[dict[str, Part], dict[str, Access]]:
    parts, accesses, generated = {}, {}, {}
    for key, call in {call.kernel.key: call for call in trace.calls}.items():
        if handwritten := trace.handwritten(call):
            parts[key] = handwritten_part(handwritten, len(call.arguments), winners.get(handwritten.kernel.key))
            accesses[key] = Access(range(len(call.arguments)), range(handwritten.kernel.outputs))
        else:
            generated[key] = call.kernel
    with process_pool("modeld.compiler") as pool:
        codes = pool.map(Compiler.for_cuda_source(arch).code, generated.values(), map(winners.get, generated))
        for key, binary in zip(generated, map(binary_of, codes), strict=True):
            parts[key] = generated_part(binary.code.decode(), binary.grid, binary.block, len(binary.arguments))
            accesses[key] = Access(binary.arguments, binary.written)
    return parts, accesses
