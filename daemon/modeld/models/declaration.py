"""Reads what one ONNX file says of itself, and refuses one that is not what it seems."""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import onnx

from modeld.core.errors import InputError, first_line
from modeld.models import families
from modeld.models.chunks import Joined, find_parts
from modeld.models.contract import PREDICTIONS, TOY_KEY, Source
from modeld.models.families import STATE_PREFIX, Declared, Port, Ports
from modeld.models.graph import constants_of, find_queue, live_operators, plain
from modeld.models.locate import COMPILED
from modeld.models.skeleton import read_skeleton
from modeld.models.slices import decode_slices

_LFS_POINTER = b"version https://git-lfs"
_IMPOSTORS = {b"<": "it is a web page, not the model; download the raw file", b"\x80": COMPILED}
_DOMAINS = ("", "ai.onnx", "com.microsoft")


class _Files(ExitStack):
    """A graph's file and those of its weights, each opened when it is first asked for."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path, self._opened = path, dict[str, tuple[list[Path], Joined]]()

    def open(self, name: str) -> Joined:
        if name not in self._opened:
            parts = find_parts(self._path) if name == self._path.name else self._weights(name)
            for part in parts:
                with Joined([part]) as file:
                    if _opening(file).startswith(_LFS_POINTER):
                        raise InputError(f"{part.name} is a Git LFS pointer; run `git lfs pull` in its checkout")
            self._opened[name] = parts, self.enter_context(Joined(parts))
        return self._opened[name][1]

    def sources(self) -> tuple[Source, ...]:
        return tuple(Source(name, tuple(parts), len(f), f.sha256()) for name, (parts, f) in self._opened.items())

    def _weights(self, name: str) -> list[Path]:
        # Model caches link every file to a folder of blobs, so that folder is the model's too.
        folders = self._path.parent.resolve(), self._path.resolve().parent
        if name.isprintable() and not Path(name).is_absolute() and ".." not in Path(name).parts:
            parts = find_parts(self._path.parent / name)
            if all(any(map(part.resolve().is_relative_to, folders)) for part in parts):
                if not parts[0].exists():
                    raise InputError(f"its weights are in {name}, which is missing; copy that file beside it")
                return parts
        raise InputError(f"its weights are in {name}, outside its folder; save it with its external data beside it")


def read_declaration(path: Path) -> Declared:
    try:
        with _Files(path) as files:
            for start, diagnosis in _IMPOSTORS.items():
                if _opening(files.open(path.name)).startswith(start):
                    raise InputError(diagnosis)
            return _declared(path, plain(read_skeleton(path.name, files.open)), files)
    except OSError as error:
        reason = f"cannot read the model {error.filename or path}: {error.strerror}"
        raise InputError(f"{reason}; name a readable ONNX file, or its folder") from error
    except InputError as error:
        raise InputError(f"cannot use the model {path}: {error}") from error
    except (ValueError, LookupError, TypeError, RuntimeError, ArithmeticError) as error:  # it parses, but is nonsense
        raise InputError(f"cannot use the model {path}: it is damaged ({first_line(error)}); fetch it again") from error


def _opening(file: Joined) -> bytes:
    return file[:256].lstrip(b" \t\r\n\xef\xbb\xbf")


def _declared(path: Path, model: onnx.ModelProto, files: _Files) -> Declared:
    graph, metadata = model.graph, {entry.key: entry.value for entry in model.metadata_props}
    for node in graph.node:
        if node.domain not in _DOMAINS or not (node.domain or onnx.defs.has(node.op_type)):
            operator = f"{node.domain}::{node.op_type}".removeprefix("::")
            raise InputError(f"it uses the operator {operator}, which no engine has; export it with ONNX's own")

    weights = {tensor.name for tensor in graph.initializer}
    inputs = _ports((value for value in graph.input if value.name not in weights), like={})
    outputs = _ports(graph.output, like={STATE_PREFIX + name: port for name, port in inputs.items()})
    role, constants, states = families.role_of(path.name, inputs, outputs), constants_of(graph), {}
    for name, port in inputs.items():
        if successor := outputs.get(STATE_PREFIX + name):
            if successor != port:
                raise InputError(
                    f"its state {name} is {port}, but {STATE_PREFIX}{name} is {successor}; export it again"
                )
            states[name] = find_queue(graph, constants, name, port.shape)

    if (output := next(iter(outputs)) if len(outputs) == 1 else PREDICTIONS) not in outputs:
        raise InputError(f"it has no output named {PREDICTIONS}; export its predictions under that name")
    size, table = math.prod(outputs[output].shape), metadata.get("output_slices")
    heads = families.untabled_heads(role, size) if table is None else decode_slices(table, size)
    about = live_operators(graph, inputs), metadata.get("model_checkpoint"), metadata.get(TOY_KEY)
    return Declared(path, files.sources(), role, inputs, states, output, size, heads, *about)


def _ports(values: Iterable[onnx.ValueInfoProto], like: Ports) -> Ports:
    """Some exporters leave an output's shape open, although its input settles it: `like` has those."""

    def port(value: onnx.ValueInfoProto) -> Port:
        tensor = value.type.tensor_type
        if value.name in like and any(dim.dim_value < 1 for dim in tensor.shape.dim):
            return like[value.name]
        if not tensor.elem_type or any(dim.dim_value < 1 for dim in tensor.shape.dim[1:]):
            raise InputError(f"{value.name} has no fixed shape and type; export it with static shapes")
        shape = tuple(max(dim.dim_value, 1) for dim in tensor.shape.dim)  # an open batch size is 1
        return Port(shape, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name)

    return {value.name: port(value) for value in values}
