"""Runs a plan. A step writes a few hundred bytes of mapped memory, launches one graph, and waits."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from modeld.core.arrays import Bytes, Floats
from modeld.core.inputs import StepInputs
from modeld.core.nv12 import MAX_FRAME_BYTES, Image
from modeld.engines.base import EngineOptions
from modeld.engines.cache import Artifact
from modeld.engines.cuda.driver import CudaError, Gpu, Graph
from modeld.engines.cuda.plan import KERNELS_FILE, WEIGHTS_FILE, Plan, Region
from modeld.engines.jit.integers import COUNT, pack_integers
from modeld.engines.jit.winners import Winners, report_tuning
from modeld.models.contract import Contract

log = logging.getLogger(__name__)


class CudaEngine:
    _step: int

    def __init__(self, contract: Contract, ordinal: int, options: EngineOptions) -> None:
        gpu = self._gpu = Gpu(ordinal)
        self._zero_copy = options.zero_copy
        self._registered: dict[int, tuple[Bytes, int]] = {}
        winners = Winners(options.home, gpu.target)

        def build(folder: Path) -> None:
            from modeld.engines.cuda.build import build_plan  # it imports tinygrad, which a cached start is spared

            build_plan(contract, gpu.arch, winners, folder)

        folder = Artifact(options.home, contract, gpu.target, winners.digest).open(build, load=Path)
        plan = self._plan = Plan.load(folder)
        report_tuning(plan.searched, plan.searchable, contract.networks[0].path, f"CUDA:{ordinal}", gpu.target)
        tuning = f"{plan.searched} of {plan.searchable} kernels tuned"
        self.description = f"the tinygrad JIT as one CUDA graph on {gpu.name}, {tuning}"

        mapped = {
            region: gpu.allocate_mapped(plan.sizes[region])
            for region in (Region.FLOATS, Region.INTEGERS, Region.OUTPUT)
        }
        self._floats = mapped[Region.FLOATS][0].view(np.float32)[: StepInputs.SIZE]
        self._integers = mapped[Region.INTEGERS][0][: 8 * COUNT].data
        self._output = mapped[Region.OUTPUT][0].view(np.float32)[: contract.output_size]
        self._bases = {Region.FRAMES: 0} | {region: address for region, (_, address) in mapped.items()}
        self._bases |= {region: gpu.allocate(plan.sizes[region]) for region in Region if region not in self._bases}
        self._staging = gpu.allocate(MAX_FRAME_BYTES), gpu.allocate(MAX_FRAME_BYTES)
        gpu.upload(self._bases[Region.WEIGHTS], np.memmap(folder / WEIGHTS_FILE, np.uint8, "r"))
        self._graph = self._instantiate((folder / KERNELS_FILE).read_bytes())
        self.reset()

    def attach(self, buffers: Sequence[Bytes]) -> None:
        self._gpu.activate()
        while self._registered:
            self._gpu.unregister(self._registered.popitem()[1][0])
        try:
            for buffer in buffers if self._zero_copy else ():
                self._registered[id(buffer)] = buffer, self._gpu.register(buffer)
        except CudaError as error:
            log.warning("the GPU cannot read the camera's memory, so frames will be copied (%s)", error)

    def step(self, narrow: Image, wide: Image, inputs: StepInputs) -> Floats:
        self._gpu.activate()
        narrow_start = self._locate(narrow, self._staging[0])
        wide_start = narrow_start if wide.pixels is narrow.pixels else self._locate(wide, self._staging[1])
        self._floats[:] = inputs.values
        self._integers[:] = pack_integers(narrow_start, narrow.layout, wide_start, wide.layout, self._step)
        self._graph.launch(self._gpu.stream)
        self._step = (self._step + 1) % self._plan.period
        self._gpu.synchronize()
        return self._output

    def reset(self) -> None:
        self._gpu.activate()
        self._gpu.zero(self._bases[Region.HISTORY], self._plan.sizes[Region.HISTORY])
        self._gpu.synchronize()
        self._step = 0

    def close(self) -> None:
        self.attach(())
        self._gpu.close()

    def _locate(self, image: Image, staging: int) -> int:
        """Where the warp finds the frame, after copying it if it must."""
        if registered := self._registered.get(id(image.pixels)):
            return registered[1]
        self._gpu.upload(staging, image.pixels[: image.layout.used_bytes])
        return staging

    def _instantiate(self, code: bytes) -> Graph:
        graph, programs = Graph(), self._plan.programs
        functions = [self._gpu.load(code[program.start : program.stop], program.name)[1] for program in programs]
        for launch in self._plan.launches:
            program = programs[launch.program]
            addresses = [self._bases[region] + offset for region, offset in launch.arguments]
            graph.add(functions[launch.program], program.grid, program.block, addresses, launch.after)
        graph.instantiate()
        return graph
