"""Random-weight models with the shape and cost of real ones, for tests and benchmarks. They cannot drive."""

import difflib
import math
from contextlib import ExitStack
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from modeld.devtools.standin.builder import graph_model
from modeld.devtools.standin.layouts import LAYOUTS, Graph, Layout
from modeld.devtools.standin.networks import big_body, small_body, tiny_body
from modeld.models.contract import TOY_KEY
from modeld.util.errors import InputError
from modeld.util.files import replacing

__all__ = ["LAYOUTS", "Layout", "build_standin", "save_standin", "standin_paths"]

_BODIES = {"tiny": tiny_body, "small": small_body, "big": big_body}
_MAX_STANDIN_BYTES = 1 << 30


def build_standin(
    kind: str, *, stateful: bool = True, layout: str | None = None, seed: int = 0, part: int = 0
) -> onnx.ModelProto:
    """Graph number `part` of the layout. The same kind and seed give the same weights, stateful or not."""
    graph = _graphs(kind, stateful, layout)[part]
    # Seeds differ, or two policies would agree on the heads that they share.
    return graph_model(graph, _BODIES[kind], seed + part, f"a {kind} stand-in with random weights")


def standin_paths(kind: str, path: Path, *, stateful: bool = True, layout: str | None = None) -> list[Path]:
    """The files that `save_standin` writes."""
    names = [graph.file for graph in _graphs(kind, stateful, layout)]
    if len(names) == 1 and not path.is_dir():
        return [path]
    if layout is None:
        raise InputError(f"{path} is a folder; name the file to write, such as {path / names[0]}")
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file, and {layout} is {len(names)} files; name a folder to write them to")
    return [path / name for name in names]


def save_standin(kind: str, path: Path, *, stateful: bool = True, layout: str | None = None, seed: int = 0) -> int:
    """Returns the number of weights. Only another stand-in is ever overwritten."""
    paths, weights = standin_paths(kind, path, stateful=stateful, layout=layout), 0
    for target in paths:
        if target.exists() and not _is_standin(target):
            raise InputError(f"{target} exists and is not a stand-in; remove it, or choose another --out")
    if len(paths) > 1:
        parts = {path / graph.file for other in LAYOUTS.values() if len(other.graphs) > 1 for graph in other.graphs}
        if stray := min(filter(Path.exists, parts - set(paths)), default=None):
            raise InputError(f"{stray} would be read as part of the new model; remove it, or choose another --out")
    with ExitStack() as stack:  # no file is replaced until all are written
        for part, target in enumerate(paths):
            model = build_standin(kind, stateful=stateful, layout=layout, seed=seed, part=part)
            stack.enter_context(replacing(target)).write_bytes(model.SerializeToString())
            weights += sum(math.prod(x.dims) for x in model.graph.initializer if x.data_type == x.FLOAT16)
    return weights


def _graphs(kind: str, stateful: bool, layout: str | None) -> tuple[Graph, ...]:
    if layout is None:
        return LAYOUTS[("big-" if kind == "big" else "") + ("stateful" if stateful else "merged")].graphs
    if kind != "tiny":
        raise InputError(f"{kind} has only its own layouts; use `standin tiny` with --layout")
    if not stateful:
        raise InputError("a layout settles whether the model is stateful; leave out --stateless")
    if layout not in LAYOUTS:
        (nearest,) = difflib.get_close_matches(layout, LAYOUTS, 1, 0)
        raise InputError(f"there is no layout {layout!r}; did you mean {nearest}? `modeld standin --list` has them all")
    return LAYOUTS[layout].graphs


def _is_standin(path: Path) -> bool:
    """Or an empty file, as `mktemp` leaves."""
    if not path.is_file() or (size := path.stat().st_size) > _MAX_STANDIN_BYTES:
        return False
    try:
        metadata = onnx.load_model_from_string(path.read_bytes()).metadata_props
    except DecodeError:
        return False
    return not size or any(entry.key == TOY_KEY and "stand-in" in entry.value for entry in metadata)
