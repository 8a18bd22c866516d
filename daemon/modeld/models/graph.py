"""Loads a network's graph for an engine, and finds patterns in it."""

import hashlib
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, numpy_helper

from modeld.core.errors import ModeldError
from modeld.models.contract import Network
from modeld.models.families import STATE_PREFIX


def load_graph(network: Network, *, float32: bool) -> onnx.ModelProto:
    """With `float32`, every float16 is widened: CPUs have no fast float16, and a reference needs the precision."""
    data = network.path.read_bytes()
    if hashlib.sha256(data).hexdigest() != network.sha256:
        raise ModeldError(f"{network.path} changed while it was being loaded; try again")
    model = onnx.load_model_from_string(data)
    if float32:
        _widen(model.graph)
    return model


def _widen(graph: onnx.GraphProto) -> None:
    attributes = [(node, attribute) for node in graph.node for attribute in node.attribute]
    for tensor in [*graph.initializer, *(attribute.t for _, attribute in attributes if attribute.HasField("t"))]:
        if tensor.data_type == TensorProto.FLOAT16:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for node, attribute in attributes:
        if node.op_type == "Cast" and attribute.name == "to" and attribute.i == TensorProto.FLOAT16:
            attribute.i = TensorProto.FLOAT
    for value in [*graph.input, *graph.output, *graph.value_info]:
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, TensorProto):
            return numpy_helper.to_array(value)
        return value.decode() if isinstance(value, bytes) else value

    return {attribute.name: plain(onnx.helper.get_attribute_value(attribute)) for attribute in node.attribute}


def constants_of(graph: onnx.GraphProto) -> dict[str, NDArray[Any]]:
    """The weights, and the tensors of Constant nodes."""
    nodes = {node.output[0]: attributes_of(node) for node in graph.node if node.op_type == "Constant"}
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer} | {
        name: attributes["value"] for name, attributes in nodes.items() if "value" in attributes
    }


class Queue(NamedTuple):
    """A state that each step shifts by one along `axis`, with the value named `newest` appended."""

    axis: int
    newest: str


def find_queue(
    graph: onnx.GraphProto, constants: dict[str, NDArray[Any]], state: str, shape: tuple[int, ...]
) -> Queue | None:
    """Recognises `next_X = Concat(X[1:], newest)`, which an engine can keep as a ring."""
    producers = {output: node for node in graph.node for output in node.output}
    concat = producers.get(STATE_PREFIX + state)
    while concat is not None and concat.op_type == "Identity":
        concat = producers.get(concat.input[0])
    if concat is None or concat.op_type != "Concat" or len(concat.input) != 2:
        return None
    cut = producers.get(concat.input[0])
    if cut is None or cut.op_type != "Slice" or cut.input[0] != state or len(cut.input) < 3:
        return None
    if not all(name in constants and constants[name].size == 1 for name in cut.input[1:]):
        return None
    start, stop, *rest = (constants[name].item() for name in cut.input[1:])
    axis, step = rest[0] if rest else 0, rest[1] if len(rest) > 1 else 1
    axis %= len(shape)
    shifts = axis == attributes_of(concat)["axis"] % len(shape) and range(shape[axis])[start:stop:step] == range(
        1, shape[axis]
    )
    return Queue(axis, concat.input[1]) if shifts else None
