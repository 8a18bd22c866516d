"""One camera's warp as a JIT of its own."""

import numpy as np
from tinygrad import Tensor

from modeld.core.arrays import Bytes, Floats
from modeld.core.nv12 import Image
from modeld.core.warp import View
from modeld.engines.jit import internals
from modeld.engines.jit.arguments import Slot
from modeld.engines.jit.memory import Inbox, empty, open_device
from modeld.engines.jit.warp import warp


class JitWarp:
    def __init__(self, view: View, device: str) -> None:
        def run(frames: Tensor, matrix: Tensor, integers: Tensor, planes: Tensor) -> None:
            planes.assign(warp(frames, matrix, integers, view, cameras=1)[0]).realize()

        def choose(kernel: internals.Kernel) -> internals.Code:
            # tinygrad would make PTX, which a driver refuses from an NVRTC that is at all newer than itself.
            return internals.Compiler.for_cuda(arch).code(kernel, None) if device.startswith("CUDA") else kernel.ast

        arch = open_device(device)
        self._inbox, self._planes = Inbox(device), empty(Slot(view.shape[1:], "uint8"), device)
        self._jit = internals.captured(run, [*self._inbox.tensors, self._planes], device, choose)

    def __call__(self, image: Image, matrix: Floats) -> Bytes:
        self._inbox.fill(image, image, np.array(matrix, np.float32).ravel())
        self._jit(*self._inbox.tensors, self._planes)
        return self._planes.numpy().copy()
