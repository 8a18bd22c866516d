"""Joins kernels that do not depend on each other into one launch, so that a step is a single chain.

Only along a chain can a launch start, and fetch its weights, while the one before it still runs.
"""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from modeld.engines.fused.kernels import MAX_THREADS, PROCESSORS, SOURCES, Extent, constants_in_c

ENTRY = "launch"

_MAX_PARTS = 24  # their pointers must fit into 4 kB of parameters
_DEFINITION = re.compile(r'extern "C" __global__ void __launch_bounds__\(\d+\) \w+\(')
_INCLUDE = re.compile(r"^#include .*\n", re.MULTILINE)


class Part(NamedTuple):
    source: str
    """It defines `run(block, thread, pointers...)`."""
    extent: Extent
    pointers: int


def generated_part(source: str, grid: Sequence[int], block: Sequence[int], pointers: int) -> Part:
    """Of one of tinygrad's kernels."""
    blocks, threads = math.prod(grid), math.prod(block)
    # Each block takes all the registers and shared memory of the launch's greediest part, so few large ones are better.
    packed = "__syncthreads" not in source and (blocks > 2 * PROCESSORS or threads > MAX_THREADS)
    extent = Extent(-(-blocks * threads // MAX_THREADS), MAX_THREADS) if packed else Extent(blocks, threads)
    sizes = {"packed": packed, "threads": extent.threads}
    for name, lengths in (("grid", grid), ("block", block)):
        sizes |= {f"{name}_{axis}": length for axis, length in zip("xyz", (*lengths, 1, 1), strict=False)}
    function = _DEFINITION.sub("DEVICE void kernel(uint3 blockIdx, uint3 threadIdx, ", source)
    return Part("\n".join([function, constants_in_c(sizes), (SOURCES / "generated.cu").read_text()]), extent, pointers)


def chain(waits: Sequence[Sequence[int]], parts: Sequence[Part]) -> list[list[int]]:
    """The parts of each launch. Each runs as early as it can, and those with most still to follow them come first."""
    depths, heights = [0] * len(parts), [0] * len(parts)
    for part, earlier in enumerate(waits):
        depths[part] = max((depths[other] + 1 for other in earlier), default=0)
    for part, earlier in reversed(list(enumerate(waits))):
        for other in earlier:
            heights[other] = max(heights[other], heights[part] + 1)

    launches: list[list[int]] = []
    for depth in range(max(depths) + 1):
        ready = sorted((part for part, own in enumerate(depths) if own == depth), key=lambda part: -heights[part])
        # Larger blocks would leave the others too few registers.
        launches += ([part] for part in ready if parts[part].extent.threads > MAX_THREADS)
        ready = [part for part in ready if parts[part].extent.threads <= MAX_THREADS]
        launches += (ready[start : start + _MAX_PARTS] for start in range(0, len(ready), _MAX_PARTS))
    return launches


def joined(parts: Sequence[Part]) -> tuple[str, Extent]:
    """One kernel whose blocks are divided among the parts, and which takes all their pointers in turn."""
    numbers = {source: number for number, source in enumerate(dict.fromkeys(part.source for part in parts))}
    lines = sorted({line for source in numbers for line in _INCLUDE.findall(source)})
    lines += (f"namespace part{number} {{\n{_INCLUDE.sub('', source)}}}" for source, number in numbers.items())

    threads, blocks, pointers, cases = max(part.extent.threads for part in parts), 0, 0, []
    for source, extent, count in parts:
        arguments = "".join(f", Pointer{{p{pointers + i}}}" for i in range(count))
        call = f"part{numbers[source]}::run(blockIdx.x - {blocks}, threadIdx.x{arguments});"
        blocks, pointers = blocks + extent.blocks, pointers + count
        cases.append(f"if (blockIdx.x < {blocks}) {{ if (threadIdx.x < {extent.threads}) {call} }}")
    parameters = ", ".join(f"void* p{i}" for i in range(pointers))
    lines += [
        f'extern "C" __global__ void __launch_bounds__({threads}) {ENTRY}({parameters}) {{',
        "\nelse ".join(cases),
        "}",
    ]
    return "\n".join(lines), Extent(blocks, threads, max(part.extent.shared_bytes for part in parts))


def for_the_gpu(source: str) -> str:
    return "".join((SOURCES / name).read_text() for name in ("ptx.cuh", "common.cuh")) + source
