"""The tinygrad engine: warp, history and network as one JIT. On an NVIDIA GPU, `cuda/` runs its kernels."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from modeld.engines.registry import EngineSpec
from modeld.util.files import source_digest

if TYPE_CHECKING:
    from modeld.core.warp import View
    from modeld.engines.base import Building, Engine, EngineOptions, Warper
    from modeld.models.contract import Contract


def library_folder() -> Path:
    """Where tinygrad would be imported from. That may be a fork's checkout."""
    spec = find_spec("tinygrad")
    return Path(spec.origin).parent if spec and spec.origin else Path("tinygrad")


def _open(contract: Contract, device: str, options: EngineOptions, building: Building) -> Engine:
    from modeld.engines.compiling.compiler import Compiler
    from modeld.engines.devices import Target

    return Compiler(contract, Target(SPEC.name, device), options).open(building)


def _open_warp(view: View, device: str, home: Path) -> Warper:
    from modeld.engines.devices import prepare_tinygrad

    prepare_tinygrad(home)
    from modeld.engines.tinygrad.engine import JitWarp

    return JitWarp(view, device)


def _rerun_key(home: Path) -> dict[str, object]:
    tuned = {path.name: path.read_text(errors="replace") for path in sorted((home / "tuned").glob("*.json"))}
    return {"tuned": tuned, "tinygrad": source_digest(library_folder(), without="autogen")}


SPEC = EngineSpec("tinygrad", _open, devices=None, compiles=True, open_warp=_open_warp, rerun_key=_rerun_key)
