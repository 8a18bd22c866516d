"""From a contract to an engine that runs an accepted artifact.

Compiling happens in a throwaway process, so that the caller keeps neither its memory nor, on CUDA, tinygrad.
"""

import functools
import logging
import os
import time
from collections.abc import Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from modeld.core.errors import ModeldError
from modeld.core.nv12 import Nv12, Size
from modeld.engines.artifacts.cache import Building, Checked, Shelf
from modeld.engines.artifacts.pack import Pack, PackWriter
from modeld.engines.artifacts.receipt import Receipt, recipe
from modeld.engines.artifacts.validation import Run, default_limit, judge, trial_run
from modeld.engines.base import Built, Engine, EngineOptions
from modeld.engines.cuda import driver
from modeld.engines.devices import Target
from modeld.engines.fresh import in_fresh_process
from modeld.engines.jit.arguments import is_float32
from modeld.engines.jit.toolchain import prepare_tinygrad
from modeld.engines.jit.winners import Winners, report_tuning
from modeld.models.chunks import Joined
from modeld.models.contract import Contract

_FIRST_FOR_HANDWRITTEN = 80  # Ampere has the tensor core instruction that they use

log = logging.getLogger(__name__)


class _Compiled(NamedTuple):
    recipe: Receipt
    kernels: dict[str, int]
    in_memory: Run
    reference: Run


def architecture(target: Target, home: Path) -> str:
    if target.cuda_ordinal is not None:
        return driver.architecture(target.cuda_ordinal)
    prepare_tinygrad(home)
    from modeld.engines.jit.memory import open_device

    return open_device(target.device)


def can_fuse(target: Target, architecture: str, options: EngineOptions) -> bool:
    """Whether to try the hand-written kernels."""
    wanted = options.kernels == "auto" and target.cuda_ordinal is not None
    return wanted and int(architecture.removeprefix("sm_")) >= _FIRST_FOR_HANDWRITTEN


class Compiler:
    def __init__(self, contract: Contract, target: Target, options: EngineOptions) -> None:
        self._contract, self._target, self._options = contract, target, options
        self._architecture = architecture(target, options.home)
        self._fuse = can_fuse(target, self._architecture, options)
        self._winners = Winners(options.home, target.with_architecture(self._architecture))

    def artifact(self, *, exactly: bool = False, building: Building = nullcontext) -> Checked:
        """From the cache if it fits. With `exactly`, it must also have the options' cameras and form."""
        contract, device = self._contract, self._target.device
        shelf = Shelf(self._options.home, contract.name, contract.sha256, f"{device}-fused" if self._fuse else device)
        checked = shelf.take(self._recipe(), self._build, functools.partial(self._demands, exactly=exactly), building)
        kernels = checked.receipt["kernels"]
        general = self._target.cuda_ordinal is not None and not kernels.get("fused")
        report_tuning(kernels["tuned"], kernels["searchable"], contract, device, self._winners.target, general=general)
        return checked

    def load(self, file: Joined, *, overlap: bool = True) -> Engine:
        if (ordinal := self._target.cuda_ordinal) is not None:
            from modeld.engines.cuda.engine import CudaEngine

            return CudaEngine(self._contract, ordinal, Pack(file), zero_copy=self._options.zero_copy, overlap=overlap)
        prepare_tinygrad(self._options.home)
        from modeld.engines.jit import portable

        return portable.load(self._contract, self._target.device, Pack(file))

    def _recipe(self) -> Receipt:
        return recipe(self._contract, self._target.device, self._architecture, self._winners.digest)

    def _demands(self, receipt: Receipt, *, exactly: bool) -> list[str]:
        options, error, found = self._options, float(receipt["validation"]["error"]), []
        int(receipt["kernels"]["tuned"]), int(receipt["kernels"]["searchable"])  # raise now if they are damaged
        if options.max_error is not None and error > options.max_error:
            found.append(f"its error was {error:.3g} and the limit is now {options.max_error:g}")
        if exactly and not set(options.cameras) <= set(tried := _cameras_of(receipt)):
            found.append(f"it was tried on {_named(tried)} and is now wanted for {_named(options.cameras)}")
        if exactly and options.chunked is not None and options.chunked != receipt["chunked"]:
            found.append("it is whole and is now wanted in chunks" if options.chunked else "it is in chunks, not whole")
        return found

    def _build(self, descriptor: int, previous: Receipt) -> Receipt:
        if self._fuse:
            try:
                return self._attempt(descriptor, previous, fuse=True)
            except ModeldError as error:
                log.warning("trying again without the hand-written kernels, which failed: %s", error)
                os.ftruncate(descriptor, os.lseek(descriptor, 0, os.SEEK_SET))
        return self._attempt(descriptor, previous, fuse=False)

    def _attempt(self, descriptor: int, previous: Receipt, *, fuse: bool) -> Receipt:
        options, start = _inheriting(self._options, previous), time.monotonic()
        usual = default_limit(float32=is_float32(self._target.device))
        limit = usual if options.max_error is None else options.max_error
        compiled = in_fresh_process("compiler", functools.partial(self._compile, descriptor, fuse=fuse), descriptor)
        reloaded = in_fresh_process("validator", functools.partial(self._reload, descriptor), descriptor)
        errors = judge(reloaded, compiled.in_memory, compiled.reference, self._contract, limit)
        log.info("compiled and validated in %.1f s", time.monotonic() - start)
        validation = {"steps": len(reloaded.outputs), "error": max(errors.values()), "heads": errors}
        return {
            **compiled.recipe,
            "source_names": [source.name for source in self._contract.sources],
            "cameras": [vars(Nv12.padded(*size)) for size in options.cameras],
            "kernels": compiled.kernels | {"fused": fuse},
            "validation": validation | {"limit": limit, "limit_overridden": options.max_error is not None},
            "chunked": bool(options.chunked),
        }

    def _compile(self, descriptor: int, *, fuse: bool) -> _Compiled:
        os.nice(self._options.niceness)
        prepare_tinygrad(self._options.home)
        from modeld.engines.cuda.build import build as build_cuda
        from modeld.engines.fused.build import build as build_fused
        from modeld.engines.jit.portable import build as build_portable
        from modeld.engines.jit.step import check_operators
        from modeld.engines.ort import OrtEngine

        contract, device, cameras = self._contract, self._target.device, self._options.cameras
        check_operators(contract)
        reference = OrtEngine(contract)  # first, since it refuses in a second what would fail after minutes
        with os.fdopen(descriptor, "wb", closefd=False) as file:
            if fuse:
                # The same launches one at a time, so that any difference is a race between them.
                alone = functools.partial(self._load_staged, descriptor, overlap=False)
                built = Built(alone, build_fused(contract, device, self._architecture, self._winners, PackWriter(file)))
            elif self._target.cuda_ordinal is None:
                built = build_portable(contract, device, self._winners, PackWriter(file))
            else:
                built = build_cuda(contract, device, self._architecture, self._winners, PackWriter(file))
        kernels = {"searchable": len(built.kernels), "tuned": sum(key in self._winners for key in built.kernels)}
        runs = (trial_run(engine, contract, cameras) for engine in (built.in_memory(), reference))
        return _Compiled(self._recipe(), kernels, *runs)

    def _reload(self, descriptor: int) -> Run:
        os.nice(self._options.niceness)
        with closing(self._load_staged(descriptor, overlap=True)) as engine:
            return trial_run(engine, self._contract, self._options.cameras)

    def _load_staged(self, descriptor: int, *, overlap: bool) -> Engine:
        with Joined([Path(f"/proc/self/fd/{descriptor}")]) as file:
            return self.load(file, overlap=overlap)


def _inheriting(options: EngineOptions, previous: Receipt) -> EngineOptions:
    """A rebuild, as after an upgrade, keeps what the user once asked of this model and does not now gainsay."""
    with suppress(LookupError, TypeError, ValueError):
        if options.chunked is None:
            options = replace(options, chunked=previous["chunked"] is True)
        if options.max_error is None and previous["validation"]["limit_overridden"]:
            options = replace(options, max_error=float(previous["validation"]["limit"]))
    return options


def _cameras_of(receipt: Receipt) -> list[Size]:
    return [(camera["width"], camera["height"]) for camera in receipt["cameras"]]


def _named(sizes: Sequence[Size]) -> str:
    return ",".join(f"{width}x{height}" for width, height in sizes)
