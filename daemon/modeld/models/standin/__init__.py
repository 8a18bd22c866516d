"""Random-weight models with the shape and cost of real ones, for tests and benchmarks. They cannot drive."""

import math
from pathlib import Path

import onnx

from modeld.core.errors import InputError
from modeld.models.files import replacing
from modeld.models.reader import read_contract
from modeld.models.standin.interface import merged_model, stateful_model
from modeld.models.standin.small import small_body
from modeld.models.standin.tiny import tiny_body

_BODIES = {"small": small_body, "tiny": tiny_body}


def build_standin(kind: str, *, stateful: bool = True, seed: int = 0) -> onnx.ModelProto:
    """The same kind and seed give the same weights, stateful or not."""
    wrap = stateful_model if stateful else merged_model
    return wrap(_BODIES[kind], seed, f"a {kind} stand-in with random weights")


def save_standin(kind: str, path: Path, *, stateful: bool = True, seed: int = 0) -> int:
    """Returns the number of weights. Only another stand-in is ever overwritten."""
    if path.is_dir():
        raise InputError(f"{path} is a folder; name the file to write, such as {path / f'{kind}.onnx'}")
    if path.exists() and not _is_standin(path):
        raise InputError(f"{path} exists and is not a stand-in; remove it, or choose another --out")
    model = build_standin(kind, stateful=stateful, seed=seed)
    with replacing(path) as staged:
        staged.write_bytes(model.SerializeToString())
    return sum(math.prod(x.dims) for x in model.graph.initializer if x.data_type == onnx.TensorProto.FLOAT16)


def _is_standin(path: Path) -> bool:
    try:
        return "stand-in" in (read_contract(path).toy or "")
    except InputError:
        return path.is_file() and not path.stat().st_size
