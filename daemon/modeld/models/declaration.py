"""Reads what one ONNX file declares: inputs, states and heads. Refuses a file that is damaged or is not a model."""

import base64
import io
import math
import pickle
from collections.abc import Iterable, Mapping
from pathlib import Path

import onnx

from modeld.core.decode import Heads
from modeld.models import families
from modeld.models.contract import PREDICTIONS, TOY_KEY
from modeld.models.families import STATE_PREFIX, Declaration, TensorSpec, TensorSpecs
from modeld.models.graph import constants_of, find_queue, live_operators, read_without_weights, standardised
from modeld.models.model_files import COMPILED, OpenFiles, first_bytes
from modeld.util.errors import InputError, first_line

_WRONG_FILE_TYPES = {b"<": "it is a web page, not the model; download the raw file", b"\x80": COMPILED}
_DOMAINS = ("", "ai.onnx", "com.microsoft")
MAX_TEXT_BYTES = 64 << 10


def read_declaration(path: Path, files: OpenFiles) -> Declaration:
    try:
        for start, diagnosis in _WRONG_FILE_TYPES.items():
            if first_bytes(files.open(path.name)).startswith(start):
                raise InputError(diagnosis)
        return _declaration(path, standardised(read_without_weights(path.name, files.open)), files)
    except OSError as error:
        reason = f"cannot read the model {error.filename or path}: {error.strerror}"
        raise InputError(f"{reason}; name a readable ONNX file, or its folder") from error
    except InputError as error:
        raise InputError(f"cannot use the model {path}: {error}") from error
    except (ValueError, LookupError, TypeError, RuntimeError, ArithmeticError) as error:  # it parses, but is nonsense
        raise InputError(f"cannot use the model {path}: it is damaged ({first_line(error)}); fetch it again") from error


def _declaration(path: Path, model: onnx.ModelProto, files: OpenFiles) -> Declaration:
    graph, metadata = model.graph, {entry.key: entry.value for entry in model.metadata_props}
    for node in graph.node:
        if node.domain not in _DOMAINS or not (node.domain or onnx.defs.has(node.op_type)):
            operator = f"{node.domain}::{node.op_type}".removeprefix("::")
            raise InputError(f"it uses the operator {operator}, which no engine has; export it with ONNX's own")

    weights = {tensor.name for tensor in graph.initializer}
    inputs = _tensor_specs((value for value in graph.input if value.name not in weights), like={})
    outputs = _tensor_specs(graph.output, like={STATE_PREFIX + name: spec for name, spec in inputs.items()})
    role, constants, states = families.role_of(path.name, inputs, outputs), constants_of(graph), {}
    for name, spec in inputs.items():
        if successor := outputs.get(STATE_PREFIX + name):
            if successor != spec:
                raise InputError(
                    f"its state {name} is {spec}, but {STATE_PREFIX}{name} is {successor}; export it again"
                )
            states[name] = find_queue(graph, constants, name, spec.shape)

    if (output := next(iter(outputs)) if len(outputs) == 1 else PREDICTIONS) not in outputs:
        raise InputError(f"it has no output named {PREDICTIONS}; export its predictions under that name")
    size = math.prod(outputs[output].shape)
    has_slices = "output_slices" in metadata and not families.has_fixed_heads(role, size)
    heads = decode_slices(metadata["output_slices"], size) if has_slices else families.heads_by_size(role, size)
    about = live_operators(graph, inputs), metadata.get("model_checkpoint"), metadata.get(TOY_KEY)
    return Declaration(path, files.sources(), role, inputs, states, output, size, heads, *about)


def _tensor_specs(values: Iterable[onnx.ValueInfoProto], like: TensorSpecs) -> TensorSpecs:
    """Some exporters leave an output's shape open, although its input settles it: `like` has those."""

    def spec(value: onnx.ValueInfoProto) -> TensorSpec:
        tensor = value.type.tensor_type
        if value.name in like and any(dim.dim_value < 1 for dim in tensor.shape.dim):
            return like[value.name]
        if not tensor.elem_type or any(dim.dim_value < 1 for dim in tensor.shape.dim[1:]):
            raise InputError(f"{value.name} has no fixed shape and type; export it with static shapes")
        shape = tuple(max(dim.dim_value, 1) for dim in tensor.shape.dim)  # an open batch size is 1
        return TensorSpec(shape, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name)

    return {value.name: spec(value) for value in values}


class _SliceUnpickler(pickle._Unpickler):  # the C unpickler allocates whatever size the data claims
    """`output_slices` is a pickle inside the model file, so it may create nothing but slices."""

    def find_class(self, module: str, name: str) -> type[slice]:
        if module in ("builtins", "__builtin__") and name == "slice":
            return slice
        raise InputError(
            f"its output_slices would run {module}.{name}; do not trust the file, and fetch it from its maker"
        )


def encode_slices(slices: Mapping[str, slice]) -> str:
    return base64.encodebytes(pickle.dumps(dict(slices), protocol=4)).decode()


def decode_slices(text: str, output_size: int) -> Heads:
    """The heads, with their bounds resolved and without the padding."""
    if len(text) > MAX_TEXT_BYTES:
        raise InputError(f"its output_slices is over the limit of {MAX_TEXT_BYTES >> 10} KiB; export it again")
    try:
        table = _SliceUnpickler(io.BytesIO(base64.b64decode(text))).load()
    except InputError:
        raise
    except Exception as error:  # unpickling damaged data can raise nearly anything
        raise InputError(f"its output_slices is damaged ({first_line(error)}); fetch the file again") from error
    if not isinstance(table, dict):
        raise InputError("its output_slices is not a table of heads; export it again")
    return {name: _resolve(name, bounds, output_size) for name, bounds in table.items() if name != "pad"}


def _resolve(name: object, bounds: object, size: int) -> range:
    if not isinstance(name, str) or not isinstance(bounds, slice) or bounds.step not in (None, 1):
        raise InputError("its output_slices holds something other than names and plain slices; export it again")
    if not all(end is None or (isinstance(end, int) and abs(end) <= size) for end in (bounds.start, bounds.stop)):
        raise InputError(f"its {name} head does not lie within the {size} outputs; export it again")
    return range(size)[bounds]
