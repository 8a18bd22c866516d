"""The warp on one device and the network on another, so that only warped frames cross to an external GPU."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from modeld.core.arrays import Bytes, Floats
from modeld.core.inputs import StepInputs
from modeld.core.nv12 import Image
from modeld.core.warp import View, Warp, as_frame
from modeld.engines.base import Engine
from modeld.engines.devices import Target
from modeld.engines.jit.toolchain import prepare_tinygrad

Warper = Callable[[Image, Floats], Bytes]


def open_warp(view: View, target: Target, home: Path) -> Warper:
    """One camera's warp, as the target's engine does it."""
    if target.engine == "onnxruntime":
        return Warp(view)
    prepare_tinygrad(home)
    from modeld.engines.jit.lone_warp import JitWarp

    return JitWarp(view, target.device)


class WarpedApart:
    """The engine is handed frames that its own warp merely copies, so the same build serves with and without this."""

    def __init__(self, engine: Engine, warps: Sequence[Warper], device: str) -> None:
        self._engine, self._warps, self._inputs = engine, warps, StepInputs()
        self.description = f"{engine.description}, with the warp on {device}"

    def attach(self, buffers: Sequence[Bytes]) -> None:
        """The engine never sees the camera's memory."""

    def prepare_launch(self) -> None:
        self._engine.prepare_launch()

    def step(self, narrow: Image, wide: Image, inputs: StepInputs) -> Floats:
        return self._engine.step(*self._warped(narrow, wide, inputs))

    def skip(self, narrow: Image, wide: Image, inputs: StepInputs) -> None:
        self._engine.skip(*self._warped(narrow, wide, inputs))

    def reset(self) -> None:
        self._engine.reset()

    def close(self) -> None:
        self._engine.close()

    def _warped(self, narrow: Image, wide: Image, inputs: StepInputs) -> tuple[Image, Image, StepInputs]:
        cameras = zip(self._warps, (narrow, wide), inputs.warps, strict=False)
        frames = [as_frame(warp(image, matrix)) for warp, image, matrix in cameras]
        self._inputs.values[:] = inputs.values
        self._inputs.warps[:] = np.eye(3)
        return frames[0], frames[-1], self._inputs
