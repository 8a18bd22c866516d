"""An ONNX model without its weights.

protobuf parses only whole messages, which for a big model takes twice its size in memory. Here the weights are
stepped over, and left as references to where they lie, in ONNX's own form for external data.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper

from modeld.util.errors import InputError

_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # field numbers in a model, a graph and a tensor
_VARINT, _SIZED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}  # protobuf's wire types
INLINE_BYTES = 1024  # shapes and indices stay in the graph, where shape inference needs them
_MAX_FIELDS = 100_000
_MAX_FILE_BYTES = 2 << 30  # protobuf's own limit


class Blob(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, span: slice, /) -> bytes | bytearray: ...


class Place(NamedTuple):
    """Where a tensor's bytes lie. The model's own file has its own name."""

    file: str
    offset: int
    size: int


def read_skeleton(name: str, blob_of: Callable[[str], Blob]) -> onnx.ModelProto:
    """`blob_of` gives the file of that name, and those of its external data."""
    if len(blob := blob_of(name)) > _MAX_FILE_BYTES:
        raise InputError("it is over ONNX's limit of 2 GiB for one file; save its weights as external data")
    try:
        model = _parse(name, blob)
    except DecodeError as error:
        raise InputError("it is truncated, or is not ONNX; fetch it again") from error
    if not model.graph.node or not model.opset_import:
        raise InputError("it is empty or truncated; fetch it again")

    for tensor, is_weight in _tensors(model.graph):
        if place := place_of(tensor):
            if place.offset + place.size > len(blob := blob_of(place.file)):
                raise InputError(f"its weights in {place.file} are truncated; fetch that file again")
            if place.size <= INLINE_BYTES or not is_weight:
                tensor.raw_data = bytes(blob[place.offset : place.offset + place.size])
                tensor.ClearField("external_data")
                tensor.ClearField("data_location")
    return model


def place_of(tensor: TensorProto) -> Place | None:
    """None for a tensor that holds its own bytes."""
    if tensor.data_location != TensorProto.EXTERNAL:
        return None
    entries = {entry.key: entry.value for entry in tensor.external_data}
    try:
        size = math.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        place = Place(entries["location"], int(entries.get("offset", 0)), int(entries.get("length", size)))
        if place.size == size and min(place.offset, size, *tensor.dims) >= 0:
            return place
    except (KeyError, ValueError):
        pass
    raise InputError(f"its tensor {tensor.name} does not match its own type and shape; fetch the model again")


def _parse(name: str, blob: Blob) -> onnx.ModelProto:
    rest, graphs = _without(_GRAPH, blob, range(len(blob)))
    model = onnx.load_model_from_string(rest)
    for graph in graphs:
        rest, tensors = _without(_INITIALIZER, blob, graph)
        model.graph.MergeFromString(rest)
        for span in tensors:
            rest, raw = _without(_RAW_DATA, blob, span)
            (tensor := model.graph.initializer.add()).MergeFromString(rest)
            if raw:
                tensor.data_location = TensorProto.EXTERNAL
                tensor.ClearField("external_data")
                for key, value in (("location", name), ("offset", raw[-1].start), ("length", len(raw[-1]))):
                    tensor.external_data.add(key=key, value=str(value))
    return model


def _without(number: int, blob: Blob, message: range) -> tuple[bytes, list[range]]:
    """The message without that field, and where the field's values lie."""
    kept, spans, position = list[bytes | bytearray](), list[range](), message.start
    while position < message.stop:
        tag, body = _varint(blob, position)
        if (kind := tag & 7) in (_VARINT, _SIZED):
            value, body = _varint(blob, body)
            end = body + (value if kind == _SIZED else 0)
        else:
            end = body + _FIXED_SIZES.get(kind, message.stop)
        if end > message.stop or tag >> 3 == 0 or len(kept) + len(spans) > _MAX_FIELDS:
            raise DecodeError
        if (tag >> 3, kind) == (number, _SIZED):
            spans.append(range(body, end))
        else:
            kept.append(blob[position:end])
        position = end
    return b"".join(kept), spans


def _varint(blob: Blob, position: int) -> tuple[int, int]:
    """Its value, and the position after it."""
    value = 0
    for count, byte in enumerate(blob[position : position + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    raise DecodeError


def _tensors(graph: onnx.GraphProto, *, outermost: bool = True) -> Iterator[tuple[TensorProto, bool]]:
    """Each with whether it is one of the outermost graph's initializers."""
    yield from ((tensor, outermost) for tensor in graph.initializer)
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        yield from ((tensor, False) for tensor in (attribute.t, *attribute.tensors))
        for inner in (attribute.g, *attribute.graphs):
            yield from _tensors(inner, outermost=False)
