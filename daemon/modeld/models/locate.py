"""From what the user names to the ONNX files of one model."""

import os
from collections.abc import Sequence
from pathlib import Path

from modeld.models.chunks import whole_name
from modeld.models.contract import BIG_PREFIX
from modeld.util.errors import InputError
from modeld.util.files import user_path

SAMPLE = Path(__file__).with_name("sample.onnx")
COMPILED = (
    "it was compiled for one device and one runner, and modeld runs only what it compiles itself; use the ONNX files "
    "that it was built from, which are in selfdrive/modeld/models of its fork at the model's commit (`git lfs pull`)"
)
_COMPILED_SUFFIXES = (".pkl", ".thneed", ".dlc")
_DRIVING_PREFIXES, _DRIVER_PREFIX, _MAP_PREFIX = ("driving", "supercombo"), "dmonitoring", "navmodel"
_SPLIT_STEMS = ("driving_vision", "driving_policy", "driving_on_policy", "driving_off_policy")


def model_files(paths: Sequence[Path], *, driver: bool = False) -> list[Path]:
    """A folder stands for its driving model or, with `driver` or without one, for its driver-monitoring model."""
    paths = [part for path in paths for part in _listed(path)]
    files = [file for path in paths for file in (_in_folder(path, driver) if path.is_dir() else [whole_name(path)])]
    for file in files:
        if file.suffix.lower() in _COMPILED_SUFFIXES:
            raise InputError(f"cannot use the model {file}: {COMPILED}")
    return list(dict.fromkeys(files + _partners(files[0]) if len(files) == 1 else files))


def _listed(path: Path) -> list[Path]:
    """A flag or a setting has one value, so there several files go between commas."""
    parts = [user_path(part.strip()) for part in str(path).split(",") if part.strip()]
    return parts if parts != [path] and not is_stored(path) and any(map(is_stored, parts)) else [path]


def is_stored(path: Path) -> bool:
    """Whole or in chunks."""
    return os.path.lexists(path) or (os.path.isdir(path.parent) and path in _names(path.parent))  # noqa: PTH112


def _names(folder: Path) -> list[Path]:
    return sorted(
        {whole_name(path) for path in folder.iterdir() if not path.name.startswith(".") and not path.is_dir()}
    )


def _in_folder(folder: Path, driver: bool) -> list[Path]:
    names = _names(folder)
    graphs = [path for path in names if path.suffix.lower() == ".onnx" and not path.name.startswith(_MAP_PREFIX)]
    compiled = [path for path in names if path.suffix.lower() in _COMPILED_SUFFIXES]
    monitoring = _starting(graphs, _DRIVER_PREFIX)
    driving = [path for path in graphs if path not in monitoring]
    # A release may ship one model compiled and the other as ONNX. The first is then refused, not passed over.
    if driver:
        chosen = monitoring or _starting(compiled, _DRIVER_PREFIX) or driving
    else:
        chosen = driving or _starting(compiled, *_DRIVING_PREFIXES) or monitoring
    # openpilot keeps its standard and its big model in one folder.
    chosen = [path for path in chosen if not path.name.startswith(BIG_PREFIX)] or chosen
    if not (chosen := chosen or compiled):
        raise InputError(f"{folder} holds no ONNX model; name the folder that does, or the files")
    return chosen


def _starting(paths: Sequence[Path], *prefixes: str) -> list[Path]:
    return [path for path in paths if path.name.removeprefix(BIG_PREFIX).startswith(prefixes)]


def _partners(file: Path) -> list[Path]:
    """One file of a split model stands for them all."""
    prefix = BIG_PREFIX if file.name.startswith(BIG_PREFIX) else ""
    names = [file.with_name(f"{prefix}{stem}.onnx") for stem in _SPLIT_STEMS]
    return [path for path in _names(file.parent) if path in names] if file in names and file.parent.is_dir() else []
