"""Reads a model's contract from its ONNX file."""

import hashlib
import math
from collections.abc import Iterable
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from modeld.core.decode import check_heads
from modeld.core.errors import InputError
from modeld.models import families
from modeld.models.contract import PREDICTIONS, Contract, Family, Network
from modeld.models.families import Port, Ports
from modeld.models.slices import decode_slices

TOY_KEY = "modeld.toy"
"""The metadata entry that marks a file as not a trained driving model, and says what it is."""

_SUPPORTED = (Family.MERGED, Family.STATEFUL)
_MAX_FILE_BYTES = 2 << 30  # protobuf's own limit
_IMPOSTORS = {
    b"version https://git-lfs": "it is a Git LFS pointer, not the model; run `git lfs pull` in its checkout",
    b"<": "it is a web page, not the model; download the raw file",
    b"\x80": "it is a compiled pickle, which modeld does not run; use the ONNX file that it was built from",
}


def read_contract(source: Path) -> Contract:
    """`source` is an ONNX file, or a folder that holds one driving model."""
    path = _locate(source)
    try:
        return _read(path)
    except OSError as error:
        raise InputError(f"cannot read the model {path}: {error.strerror}") from error
    except InputError as error:
        raise InputError(f"cannot use the model {path}: {error}") from error


def _locate(source: Path) -> Path:
    if not source.is_dir():
        return source
    files = sorted(path for path in source.glob("*.onnx") if not path.name.startswith((".", "dmonitoring")))
    if len(files) != 1:
        found = ", ".join(path.name for path in files) or "no ONNX driving model"
        raise InputError(f"{source} holds {found}; name one model file")
    return files[0]


def _read(path: Path) -> Contract:
    if path.stat().st_size > _MAX_FILE_BYTES or not path.is_file():
        raise InputError("an ONNX model is a plain file of at most 2 GiB")
    data = path.read_bytes()
    model = _parse(data)
    if any(tensor.data_location == onnx.TensorProto.EXTERNAL for tensor in model.graph.initializer):
        raise InputError("its weights are in separate files; save it as one file")
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = _ports((value for value in model.graph.input if value.name not in weights), like={})
    outputs = _ports(model.graph.output, like={families.STATE_PREFIX + name: port for name, port in inputs.items()})

    if (family := families.family_of(inputs, outputs)) not in _SUPPORTED:
        raise InputError(f"it is of the {family} family; use a driving_supercombo.onnx (merged or stateful)")
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    if PREDICTIONS not in outputs or "output_slices" not in metadata:
        raise InputError(f"it needs an output named {PREDICTIONS}, and output_slices in its metadata")
    size = math.prod(outputs[PREDICTIONS].shape)
    heads = decode_slices(metadata["output_slices"], size)
    check_heads(heads)

    bound = families.bind_inputs(inputs, outputs, heads)
    network = Network(path, hashlib.sha256(data).hexdigest(), bound, size, heads, metadata.get("model_checkpoint"))
    return Contract(family, (network,), families.image_size(inputs), toy=metadata.get(TOY_KEY))


def _parse(data: bytes) -> onnx.ModelProto:
    for start, diagnosis in _IMPOSTORS.items():
        if data[:256].lstrip(b" \r\n\xef\xbb\xbf").startswith(start):
            raise InputError(diagnosis)
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError as error:
        raise InputError("it is truncated, or is not ONNX; fetch it again") from error
    if not model.graph.node or not model.opset_import:
        raise InputError("it is empty or truncated; fetch it again")
    return model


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
