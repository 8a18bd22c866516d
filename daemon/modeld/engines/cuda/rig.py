"""Times a search's candidates as they will run: inside a graph, one after another, on memory that is not in cache.

A kernel takes a few microseconds, which is less than the jitter of launching it from Python.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from modeld.engines.cuda.driver import CudaError, Gpu, Graph
from modeld.engines.jit.internals import Binary

_COPIES, _RUNS = 8, 3
_FLUSH_BYTES = 256 << 20  # larger than any cache, and long enough in the writing for the graph to queue behind it


class CudaRig:
    def __init__(self, gpu: Gpu, arguments: Sequence[NDArray[Any]], cached: Collection[int] = ()) -> None:
        """All copies of the kernel share the `cached` arguments, as if a kernel before them had just written those."""
        self._gpu, self._arguments = gpu, arguments
        self._flush = gpu.allocate(_FLUSH_BYTES)
        shared = {position: gpu.allocate(arguments[position].nbytes) for position in cached}
        self._copies = [
            [shared.get(position) or gpu.allocate(array.nbytes) for position, array in enumerate(arguments)]
            for _ in range(_COPIES)
        ]
        for addresses in self._copies:
            self._upload(addresses)

    def results(self, binary: Binary) -> list[NDArray[Any]]:
        addresses, arrays = self._copies[0], self._arguments
        self._upload(addresses)
        with self._chain(binary, [addresses]) as graph:
            graph.launch(self._gpu.stream)
            return [self._gpu.download(addresses[i], arrays[i].nbytes).view(arrays[i].dtype) for i in binary.written]

    def time(self, binary: Binary) -> float:
        def run(graph: Graph) -> float:
            self._gpu.zero(self._flush, _FLUSH_BYTES)
            return self._gpu.time(graph) / _COPIES

        try:
            with self._chain(binary, self._copies) as graph:
                return min(run(graph) for _ in range(_RUNS))
        except CudaError:
            self._gpu.synchronize()  # raises again if the fault has ruined the context
            return math.inf

    def close(self) -> None:
        for address in {self._flush, *(address for addresses in self._copies for address in addresses)}:
            self._gpu.free(address)

    def _upload(self, addresses: list[int]) -> None:
        for address, array in zip(addresses, self._arguments, strict=True):
            self._gpu.upload(address, array.view(np.uint8))

    @contextmanager
    def _chain(self, binary: Binary, copies: list[list[int]]) -> Iterator[Graph]:
        (module, function), graph = (
            self._gpu.load(binary.code, binary.name, binary.shared_bytes),
            Graph(overlapping=binary.elf is None and self._gpu.can_overlap),
        )
        for position, addresses in enumerate(copies):
            after = [position - 1] if position else []
            graph.add(
                function,
                binary.grid,
                binary.block,
                [addresses[i] for i in binary.arguments],
                after,
                binary.shared_bytes,
            )
        graph.instantiate()
        yield graph
        graph.destroy()
        self._gpu.unload(module)
