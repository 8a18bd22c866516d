"""Loads a network's graph for an engine, and finds patterns in it."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from modeld.models.chunks import Joined
from modeld.models.contract import Network, Queue, Source
from modeld.models.families import STATE_PREFIX
from modeld.models.skeleton import place_of, read_skeleton
from modeld.util.errors import ModeldError

Arrays = dict[str, NDArray[Any]]


class Loaded(NamedTuple):
    model: onnx.ModelProto
    weights: Arrays
    """The initializers that `model` only refers to."""


def load_graph(network: Network) -> Loaded:
    """Of exactly the bytes whose hashes the network has."""
    files = {source.name: _verified(source) for source in network.sources}
    model = plain(read_skeleton(network.path.name, files.__getitem__))
    weights = {
        tensor.name: np.ndarray(
            tensor.dims, helper.tensor_dtype_to_np_dtype(tensor.data_type), files[place.file], place.offset
        )
        for tensor in model.graph.initializer
        if (place := place_of(tensor))
    }
    return Loaded(model, weights)


def _verified(source: Source) -> bytearray:
    with Joined(source.parts) as file:
        data = file.read()
    if hashlib.sha256(data).hexdigest() != source.sha256:
        raise ModeldError(f"{source.parts[0]} changed while it was being loaded; try again, or fetch it again")
    return data


def plain(model: onnx.ModelProto) -> onnx.ModelProto:
    """In ONNX's own operators, where that is possible."""
    if model.functions:
        from onnx.inliner import inline_local_functions

        model = inline_local_functions(model)
    for node in model.graph.node:
        if (node.domain, node.op_type) == ("org.tinygrad", "Contiguous"):  # a hint, which our own layout replaces
            node.domain, node.op_type = "", "Identity"
    return model


def widened(array: NDArray[Any]) -> NDArray[Any]:
    return array.astype(np.float32) if array.dtype == np.float16 else array


def widen(graph: onnx.GraphProto) -> None:
    """Makes every float16 a float32: CPUs have no fast float16, and a reference needs the precision."""
    attributes = [(node, attribute) for node in graph.node for attribute in node.attribute]
    for tensor in [*graph.initializer, *(attribute.t for _, attribute in attributes)]:
        if tensor.data_type == TensorProto.FLOAT16 and place_of(tensor):
            tensor.data_type = TensorProto.FLOAT
        elif tensor.data_type == TensorProto.FLOAT16:
            tensor.CopyFrom(numpy_helper.from_array(widened(numpy_helper.to_array(tensor)), tensor.name))
    for node, attribute in attributes:
        if node.op_type == "Cast" and attribute.name == "to" and attribute.i == TensorProto.FLOAT16:
            attribute.i = TensorProto.FLOAT
    for value in [*graph.input, *graph.output, *graph.value_info]:
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    def python(value: Any) -> Any:
        if isinstance(value, TensorProto):
            return numpy_helper.to_array(value)
        return value.decode() if isinstance(value, bytes) else value

    return {attribute.name: python(helper.get_attribute_value(attribute)) for attribute in node.attribute}


def constants_of(graph: onnx.GraphProto) -> Arrays:
    """The tensors that the graph itself holds, those of Constant nodes included."""
    nodes = {node.output[0]: attributes_of(node) for node in graph.node if node.op_type == "Constant"}
    held = (tensor for tensor in graph.initializer if tensor.data_location != TensorProto.EXTERNAL)
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in held} | {
        name: attributes["value"] for name, attributes in nodes.items() if "value" in attributes
    }


def live_operators(graph: onnx.GraphProto, inputs: Iterable[str]) -> frozenset[str]:
    """Those that depend on an input's values. All others can be folded away."""
    live, operators = set(inputs), set()
    for node in graph.node:
        if node.op_type != "Shape" and live.intersection(node.input):
            live.update(node.output)
            operators.add(node.op_type)
    return frozenset(operators)


def find_queue(
    graph: onnx.GraphProto, constants: Mapping[str, NDArray[Any]], state: str, shape: tuple[int, ...]
) -> Queue | None:
    """Recognises `next_X = Concat(X[1:], newest)`, which an engine can keep as a ring."""
    producers = {output: node for node in graph.node for output in node.output}
    concat = producers.get(STATE_PREFIX + state)
    while concat is not None and concat.op_type == "Identity":
        concat = producers.pop(concat.input[0], None)  # taken out, so that a cycle ends
    if concat is None or concat.op_type != "Concat" or len(concat.input) != 2:
        return None
    cut = producers.get(concat.input[0])
    if cut is None or cut.op_type != "Slice" or cut.input[0] != state or len(cut.input) < 3:
        return None
    if not all(name in constants and constants[name].size == 1 for name in cut.input[1:]):
        return None
    start, stop, *rest = (constants[name].item() for name in cut.input[1:])
    axis, step = rest[0] % len(shape) if rest else 0, rest[1] if len(rest) > 1 else 1
    shifts = range(shape[axis])[start:stop:step] == range(1, shape[axis])
    return Queue(axis, concat.input[1]) if shifts and axis == attributes_of(concat)["axis"] % len(shape) else None
