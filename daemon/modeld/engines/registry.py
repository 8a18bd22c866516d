"""Lists the engines, and what each can do. Code outside this package asks an `EngineSpec`, and never compares names.

To add an engine, write a module that has a `SPEC`, and add its name to `MODULES`. Every command imports these
modules, and `modeld run` does so before it starts its first worker, so they import their libraries inside functions.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from modeld.core.warp import View
    from modeld.engines.base import Building, Engine, EngineOptions, Warper
    from modeld.models.contract import Contract

MODULES = [
    "modeld.engines.ort",
    "modeld.engines.tinygrad",
]
"""The engine `auto` is the first of these that runs on the device."""


class EngineSpec(NamedTuple):
    name: str
    """The value of the `engine` setting."""
    open: Callable[[Contract, str, EngineOptions, Building], Engine]
    """Loads a model on a device. If it has to compile first, it does that inside `Building`."""
    devices: tuple[str, ...] | None = ("CPU",)
    """The kinds of device that it runs on. The device `auto` is the first. None means all that tinygrad has."""
    compiles: bool = False
    """Whether it runs an artifact from `compiling/`. Otherwise it reads the ONNX file at every start."""
    open_warp: Callable[[View, str, Path], Warper] | None = None
    """Makes one camera's warp on a device, given the home folder. None means that the engine warps with NumPy."""
    uses_all_cores: bool = False
    """Whether it starts a thread for each core that the process may use while it opens."""
    rerun_key: Callable[[Path], Mapping[str, object]] = lambda home: {}
    """Anything besides the options, modeld's source and library versions that can change its results."""

    @property
    def cpu_only(self) -> bool:
        return self.devices == ("CPU",)

    @property
    def warps_on_host(self) -> bool:
        """NumPy's warp takes milliseconds to follow a new calibration, so such an engine should get it early."""
        return self.open_warp is None

    def runs_on(self, device: str) -> bool:
        return self.devices is None or device.partition(":")[0] in self.devices


def engines() -> dict[str, EngineSpec]:
    return {spec.name: spec for spec in (import_module(module).SPEC for module in MODULES)}


def may_use_gpu(engine: str) -> bool:
    """For any value of the `engine` setting, also `auto` or one that is not checked yet."""
    return not ((spec := engines().get(engine)) and spec.cpu_only)
