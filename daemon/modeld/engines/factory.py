"""Opens an engine. Each is imported only when it is chosen, because its libraries are slow to load."""

import time
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace

from modeld.core.synthetic import synthetic_steps
from modeld.core.warp import View
from modeld.engines import head_start
from modeld.engines.apart import WarpedApart, open_warp
from modeld.engines.artifacts.cache import Building
from modeld.engines.artifacts.compiler import Compiler, Variant
from modeld.engines.base import Engine, EngineOptions
from modeld.engines.cuda.toolkit import NoCompiler
from modeld.engines.devices import Target, choose_target, cpu_instead, preferred_target
from modeld.models.contract import Contract

_WARM_UP_STEPS, _WARM_UP_SIZE = 3, (64, 40)


def target_for(contract: Contract, options: EngineOptions) -> Target:
    """Where `open_engine` would run the model."""
    return choose_target(options, lambda target: Compiler(contract, target, options).is_built())


def build(contract: Contract, options: EngineOptions) -> None:
    """Fills the cache that `open_engine` starts from. An engine that has nothing to build is only tried."""
    if (target := target_for(contract, options)).engine == "tinygrad":
        Compiler(contract, target, options).artifact(exactly=True).file.close()
        return
    with closing(_open(contract, target, options, nullcontext)) as engine:
        warm_up(engine, contract.view)


def open_engine(contract: Contract, options: EngineOptions, building: Building = nullcontext) -> Engine:
    """Compiles the model first, within `building`, unless the cache has it."""
    return open_with_target(contract, options, building)[0]


def open_with_target(contract: Contract, options: EngineOptions, building: Building) -> tuple[Engine, Target]:
    """It looks for a compiler only once the cache has failed, so that a cached start does not pay for that."""
    target = preferred_target(options)
    try:
        return _open_with_warp(contract, target, options, building), target
    except NoCompiler as error:
        target = cpu_instead(options, error)
    return _open_with_warp(contract, target, options, building), target


def _open_with_warp(contract: Contract, target: Target, options: EngineOptions, building: Building) -> Engine:
    if target.cuda_ordinal is None:
        head_start.give_up()
    apart = choose_target(replace(options, engine="auto", device=options.warp_device or target.device))
    if apart.device == target.device:
        return _open(contract, target, options, building)
    warps = [open_warp(contract.view, apart, options.home) for _ in range(contract.view.shape[0])]
    return WarpedApart(_open(contract, target, options, building), warps, apart.device)


def _open(contract: Contract, target: Target, options: EngineOptions, building: Building) -> Engine:
    if target.engine == "onnxruntime":
        from modeld.engines.ort import OrtEngine

        return OrtEngine(contract, rewritten=True)

    def building_alone() -> AbstractContextManager[object]:
        head_start.give_up()  # a GPU in exclusive mode would refuse the compiler
        return building()

    compiler = Compiler(contract, target, options)
    _, receipt, file = compiler.artifact(building=building_alone)
    with file:
        return compiler.load(file, Variant(receipt["variant"]))


def warm_up(engine: Engine, view: View) -> float:
    """Pays the costs of the first steps, and leaves the history empty. Returns the seconds that a step takes."""
    durations = []
    for step in synthetic_steps(view, [_WARM_UP_SIZE], _WARM_UP_STEPS):
        engine.skip(*step)
        start = time.perf_counter()
        engine.step(*step)
        durations.append(time.perf_counter() - start)
    engine.reset()
    return min(durations)
