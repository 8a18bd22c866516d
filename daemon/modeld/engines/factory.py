"""Opens an engine. Each is imported only when it is chosen, because its libraries are slow to load."""

import time

import numpy as np

from modeld.core.geometry import AR_OX, NARROW_MODEL_FRAME, WIDE_MODEL_FRAME, warp_matrix
from modeld.core.inputs import StepInputs
from modeld.core.nv12 import Image, Nv12
from modeld.engines.base import Engine, EngineOptions
from modeld.engines.devices import choose_target
from modeld.models.contract import Contract

_WARM_UP_STEPS = 3


def open_engine(contract: Contract, options: EngineOptions) -> Engine:
    """Compiles the model first, unless the cache has it."""
    target = choose_target(options)
    if target.engine == "onnxruntime":
        from modeld.engines.ort import OrtEngine

        return OrtEngine(contract)
    if target.cuda_ordinal is not None:
        from modeld.engines.cuda.engine import CudaEngine

        return CudaEngine(contract, target.cuda_ordinal, options)

    from modeld.engines.jit.toolchain import prepare_tinygrad

    prepare_tinygrad(options.home)
    from modeld.engines.jit.portable import PortableEngine

    return PortableEngine(contract, target.device, options.home)


def warm_up(engine: Engine) -> float:
    """Pays the costs of the first steps, and leaves the history empty. Returns the seconds that a step takes."""
    layout = Nv12.packed(64, 40)
    image = Image(np.full(layout.used_bytes, 128, np.uint8), layout)
    camera, inputs = AR_OX.narrow.scaled(layout.width, layout.height), StepInputs()
    inputs.warps[:] = [warp_matrix(camera, frame, (0, 0, 0)) for frame in (NARROW_MODEL_FRAME, WIDE_MODEL_FRAME)]
    durations = []
    for _ in range(_WARM_UP_STEPS):
        start = time.perf_counter()
        engine.step(image, image, inputs)
        durations.append(time.perf_counter() - start)
    engine.reset()
    return min(durations)
