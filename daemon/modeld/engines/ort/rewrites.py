"""Rewrites that make a graph cheaper for onnxruntime. Each matches a pattern, and changes outputs by rounding only."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

from modeld.core.arrays import Floats
from modeld.core.inputs import IMAGE_SIGNALS, Signal, Window
from modeld.models.contract import Input, Network
from modeld.models.families import STATE_PREFIX
from modeld.models.graph import INLINE_BYTES, LoadedGraph, attributes_of, constants_of, widen, widened

Ports = Sequence[onnx.ValueInfoProto]


def is_op(node: NodeProto | None, *op_types: str) -> bool:
    return node is not None and node.op_type in op_types and node.domain in ("", "ai.onnx")


def has_subgraphs(graph: onnx.GraphProto) -> bool:
    """They read values without naming them as inputs, which `EditableGraph` would not see."""
    return any(attribute.HasField("g") or attribute.graphs for node in graph.node for attribute in node.attribute)


class EditableGraph:
    """In float32. `nodes` stay in the order that they run, and may be edited in place; call `reindex` after."""

    def __init__(self, loaded: LoadedGraph) -> None:
        self.model, self._names = loaded.model, count()
        widen(graph := self.model.graph)
        self.nodes = list(graph.node)
        self.constants = constants_of(graph) | loaded.weights
        self.inputs = {value.name: value for value in graph.input if value.name not in self.constants}
        self.outputs = {value.name: value for value in graph.output}
        self.shapes: dict[str, tuple[int, ...]] = {name: array.shape for name, array in self.constants.items()}
        """Of the values whose shape is known."""
        self.types: dict[str, int] = {}
        inferred = onnx.shape_inference.infer_shapes(self.model, data_prop=True).graph
        for value in (*inferred.input, *inferred.value_info, *inferred.output):
            self.types[value.name] = (tensor := value.type.tensor_type).elem_type
            if tensor.HasField("shape") and all(dim.dim_value > 0 for dim in tensor.shape.dim):
                self.shapes[value.name] = tuple(dim.dim_value for dim in tensor.shape.dim)
        self.reindex()

    def reindex(self) -> None:
        """Drops the nodes that no output needs, and records each value's producer and readers."""
        self.producers: dict[str, NodeProto] = {}
        self.readers: dict[str, list[NodeProto]] = defaultdict(list)
        kept = []
        for node in reversed(self.nodes):
            if any(name in self.outputs or name in self.readers for name in node.output if name not in self.constants):
                kept.append(node)
                self.producers |= dict.fromkeys(node.output, node)
                for name in filter(None, node.input):
                    self.readers[name].append(node)
        self.nodes = kept[::-1]

    def sole_producer(self, name: str, *op_types: str) -> NodeProto | None:
        """The node that makes a value, if it is of such a type and the value has only one use."""
        node = self.producers.get(name)
        return node if is_op(node, *op_types) and len(self.readers[name]) == 1 and name not in self.outputs else None

    def weights(self, name: str) -> NDArray[Any] | None:
        return widened(self.constants[name]) if name in self.constants else None

    def new_name(self) -> str:
        return f"modeld/{next(self._names)}"

    def constant(self, array: NDArray[Any]) -> str:
        self.constants[name := self.new_name()], self.shapes[name] = array, array.shape
        return name

    def insert(self, before: NodeProto, op_type: str, inputs: Sequence[str], **attributes: Any) -> str:
        """Returns the name of the new node's result."""
        position = next(position for position, node in enumerate(self.nodes) if node is before)
        self.nodes.insert(position, helper.make_node(op_type, inputs, [name := self.new_name()], name, **attributes))
        return name

    def finished(self) -> LoadedGraph:
        return self.subgraph(self.nodes, [*self.inputs.values()], [*self.outputs.values()])

    def subgraph(self, nodes: Sequence[NodeProto], inputs: Ports, outputs: Ports) -> LoadedGraph:
        """A model of these nodes, with the constants that they need."""
        names = {name for node in nodes for name in node.input} | {value.name for value in outputs}
        used = {name: array for name, array in self.constants.items() if name in names}
        weights = {name: array for name, array in used.items() if array.nbytes > INLINE_BYTES}
        tensors = [_tensor(name, array) for name, array in used.items()]
        graph = helper.make_graph(nodes, "rewritten", inputs, outputs, tensors)
        # Before version 4, every initializer had to be an input too.
        version = max(self.model.ir_version, 4)
        return LoadedGraph(helper.make_model(graph, opset_imports=self.model.opset_import, ir_version=version), weights)


def replace_node(node: NodeProto, op_type: str, inputs: Sequence[str], **attributes: Any) -> None:
    """The node computes the same results in another way."""
    node.CopyFrom(helper.make_node(op_type, list(inputs), list(node.output), node.name, **attributes))


def _tensor(name: str, array: NDArray[Any]) -> TensorProto:
    if array.nbytes <= INLINE_BYTES:
        return numpy_helper.from_array(array, name)
    kind = helper.np_dtype_to_tensor_dtype(array.dtype)
    tensor = TensorProto(name=name, dims=array.shape, data_type=kind, data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value=name)
    return tensor


# The rewrites that leave a graph's inputs and outputs as they are. Each takes one node, and says whether it fired.


_ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Relu", "Gelu", "Erf", "Sigmoid", "Tanh", "Cast", "Identity")


def repeat_channels(editable: EditableGraph, conv: NodeProto) -> bool:
    """A convolution that makes several channels of each one becomes a depthwise one over repeated channels.

    onnxruntime has a fast kernel only for the second. For the first it runs a small matrix product for each channel.
    """
    if not is_op(conv, "Conv") or not (shape := editable.shapes.get(conv.input[1])):
        return False
    attributes, (channels, each, *_) = attributes_of(conv), shape
    if each != 1 or not 1 < (groups := attributes.get("group", 1)) < channels or channels % groups:
        return False
    sources = editable.constant(np.arange(groups, dtype=np.int64).repeat(channels // groups))
    repeated = editable.insert(conv, "Gather", [conv.input[0], sources], axis=1)
    replace_node(conv, "Conv", [repeated, *conv.input[1:]], **attributes | {"group": channels})
    return True


def fold_input_scale(editable: EditableGraph, conv: NodeProto) -> bool:
    """A scale for each channel goes into the weights of the convolution after it. A shift cannot: padding is zero."""
    if not is_op(conv, "Conv") or not (scaling := editable.sole_producer(conv.input[0], "Div", "Mul")):
        return False
    value, factor = sorted(scaling.input, key=editable.constants.__contains__)
    weights, scale, shape = editable.weights(conv.input[1]), editable.weights(factor), editable.shapes.get(value)
    if weights is None or scale is None or not shape or shape != editable.shapes.get(conv.input[0]):
        return False
    scale = scale.reshape((1,) * (len(shape) - scale.ndim) + scale.shape)
    if scale.size != scale.shape[1] or shape[1] != weights.shape[1]:
        return False
    if scaling.op_type == "Div" and (factor != scaling.input[1] or not scale.all()):
        return False
    conv.input[:2] = value, editable.constant(weights / scale if scaling.op_type == "Div" else weights * scale)
    return True


def join_before_casting(editable: EditableGraph, concat: NodeProto) -> bool:
    """Bytes are joined as bytes, which moves a quarter as much."""
    if not is_op(concat, "Concat"):
        return False
    casts = [cast for name in concat.input if (cast := editable.sole_producer(name, "Cast"))]
    sources = [cast.input[0] for cast in casts if editable.types.get(cast.input[0]) == TensorProto.UINT8]
    if len(sources) != len(concat.input):
        return False
    replace_node(
        concat, "Cast", [editable.insert(concat, "Concat", sources, **attributes_of(concat))], **attributes_of(casts[0])
    )
    return True


def merge_linear_layers(editable: EditableGraph, first: NodeProto) -> bool:
    """A linear layer that only linear layers read is multiplied into them, if that leaves fewer weights to read."""
    if not _is_linear(editable, first) or (result := first.output[0]) in editable.outputs:
        return False
    seconds = editable.readers[result]
    if not all(_is_linear(editable, second) for second in seconds):
        return False
    width, inner = _linear_shape(editable, first)
    outer = sum(_linear_shape(editable, second)[1] for second in seconds)
    if width * outer >= inner * (width + outer):
        return False
    weights, bias = _linear(editable, first)
    for second in seconds:
        then, then_bias = _linear(editable, second)
        replace_node(
            second,
            "Gemm",
            [first.input[0], editable.constant(weights @ then), editable.constant(bias @ then + then_bias)],
        )
    return True


def _is_linear(editable: EditableGraph, node: NodeProto) -> bool:
    if not is_op(node, "Gemm") or not all(name in editable.constants for name in node.input[1:] if name):
        return False
    attributes = attributes_of(node)
    plain = attributes.get("alpha", 1) == attributes.get("beta", 1) == 1 and not attributes.get("transA")
    return plain and all(len(editable.shapes[name]) <= 1 for name in node.input[2:] if name)


def _linear_shape(editable: EditableGraph, gemm: NodeProto) -> tuple[int, ...]:
    return editable.shapes[gemm.input[1]][:: -1 if attributes_of(gemm).get("transB") else 1]


def _linear(editable: EditableGraph, gemm: NodeProto) -> tuple[Floats, Floats]:
    weights, *bias = (array for name in gemm.input[1:] if (array := editable.weights(name)) is not None)
    weights = weights.T if attributes_of(gemm).get("transB") else weights
    return weights, sum(bias, np.zeros(weights.shape[1], weights.dtype))


def select_early(editable: EditableGraph, gather: NodeProto) -> bool:
    """Where one token of many is read, the layers before that treat each token alone compute only that one."""
    if not is_op(gather, "Gather") or not (shape := editable.shapes.get(gather.input[0])):
        return False
    index, axis = (
        editable.constants.get(gather.input[1]),
        attributes_of(gather).get("axis", 0) % len(shape) - len(shape),
    )
    if index is None or index.ndim or axis == -1 or shape[axis] == 1:
        return False
    region = {id(gather): gather}
    for node in reversed(editable.nodes):
        result = node.output[0]
        unshared = result not in editable.outputs and all(id(reader) in region for reader in editable.readers[result])
        if unshared and _is_tokenwise(editable, node) and _length(editable, result, axis) == shape[axis]:
            region[id(node)] = node
    layers = list(region.values())[:0:-1]
    if not any(is_op(node, "MatMul") for node in layers):
        return False

    position, narrowed = editable.constant(index.reshape(1)), {node.output[0]: node.output[0] for node in layers}
    for node in layers:
        for number, name in enumerate(node.input if is_op(node, *_ELEMENTWISE) else node.input[:1]):
            if name not in narrowed and _length(editable, name, axis) > 1:
                narrowed[name] = editable.insert(
                    node, "Gather", [name, position], axis=len(editable.shapes[name]) + axis
                )
            node.input[number] = narrowed.get(name, name)
    for node in layers:
        del editable.shapes[node.output[0]]
    gather.input[1] = editable.constant(np.zeros_like(index))
    return True


def _length(editable: EditableGraph, name: str, axis: int) -> int:
    """`axis` counts from the end, as broadcasting does."""
    return shape[axis] if len(shape := editable.shapes[name]) >= -axis else 1


def _is_tokenwise(editable: EditableGraph, node: NodeProto) -> bool:
    """Whether it mixes values along the last axis at most."""
    if len(node.output) != 1 or not all(name in editable.shapes for name in (*node.input, *node.output)):
        return False
    ranks = [len(editable.shapes[name]) for name in node.input]
    if is_op(node, "MatMul"):
        return ranks[1] == 2 and node.input[1] in editable.constants
    if is_op(node, "LayerNormalization"):
        return attributes_of(node).get("axis", -1) in (-1, ranks[0] - 1) and max(ranks[1:]) <= 1
    return is_op(node, *_ELEMENTWISE)


PATTERNS = repeat_channels, fold_input_scale, join_before_casting, merge_linear_layers, select_early


def apply_patterns(editable: EditableGraph) -> list[str]:
    """Returns the name of a pattern for each time that it fired."""
    fired = []
    for pattern in PATTERNS:
        for node in list(editable.nodes):
            if node.output[0] in editable.producers and pattern(editable, node):
                fired.append(pattern.__name__)
                editable.reindex()
    return fired


# Takes a stateful graph's queues of images out of it, and gives it just the past frames that it reads.
#
# Exporters write the shifting and picking in many ways, so no form is matched. The nodes that merely move pixels are
# run on labels in place of pixels, and the labels that come out say which frames were wanted.


Labels = dict[str, NDArray[np.int32]]
"""Each is `(2 * age + camera) * frame size + position`, or negative for what a queue held at first."""

_MOVES = ("Concat", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")
_CAMERAS = Signal.NARROW_IMAGE, Signal.WIDE_IMAGE
_MAX_DEPTH = 32


def unqueue_images(editable: EditableGraph, network: Network, open_session: Callable[[LoadedGraph], Any]) -> Network:
    """Returns the network with the inputs that the graph has now."""
    images = [spec for spec in network.inputs if spec.signal in IMAGE_SIGNALS]
    queues = [spec for spec in network.inputs if spec.queue and spec.dtype == "uint8" and spec.depth <= _MAX_DEPTH]
    if not queues or [(spec.signal, spec.depth, spec.dtype) for spec in images] != [(Signal.BOTH_IMAGES, 0, "uint8")]:
        return network
    replaced, successors = [*images, *queues], [STATE_PREFIX + queue.name for queue in queues]
    moves, moved = _moves(editable, [spec.name for spec in replaced])
    inside = set(map(id, moves))
    read = [name for name in moved if any(id(reader) not in inside for reader in editable.readers[name])]
    if set(moved) & editable.outputs.keys() != set(successors) or not all(name in editable.producers for name in read):
        return network

    session = open_session(_on_labels(editable, moves, replaced, [*successors, *read]))
    size = math.prod(images[0].shape) // len(_CAMERAS)
    labels = _steady_labels(session, images[0], queues)
    frames = {name: _whole_frames(labels[name], size) for name in read} if labels else {}
    if not frames or not all(frames.values()) or any(len(editable.producers[name].output) > 1 for name in read):
        return network

    given = {
        frame: Input(editable.new_name(), (size,), "uint8", _CAMERAS[frame % 2], Window((frame // 2,)))
        for frame in sorted({frame for wanted in frames.values() for frame in wanted})
    }
    for name, wanted in frames.items():
        joined = editable.insert(
            maker := editable.producers[name], "Concat", [given[frame].name for frame in wanted], axis=0
        )
        replace_node(maker, "Reshape", [joined, editable.constant(np.array(labels[name].shape, np.int64))])
    for spec in replaced:
        del editable.inputs[spec.name]
    for name in successors:
        del editable.outputs[name]
    editable.inputs |= {spec.name: _port(spec, TensorProto.UINT8) for spec in given.values()}
    editable.reindex()
    return replace(network, inputs=(*(spec for spec in network.inputs if spec not in replaced), *given.values()))


def _port(spec: Input, kind: int) -> Any:
    return helper.make_tensor_value_info(spec.name, kind, spec.shape)


def _moves(editable: EditableGraph, sources: Sequence[str]) -> tuple[list[NodeProto], list[str]]:
    """The nodes that only rearrange the sources, and all values that hold nothing else."""
    nodes, moved = [], list(sources)
    for node in (node for node in editable.nodes if is_op(node, *_MOVES)):
        data = len(node.input) if node.op_type == "Concat" else 1
        if set(node.input[:data]) <= set(moved) and all(
            name in editable.constants for name in node.input[data:] if name
        ):
            nodes.append(node)
            moved += node.output
    return nodes, moved


def _on_labels(
    editable: EditableGraph, nodes: Sequence[NodeProto], inputs: Sequence[Input], outputs: Sequence[str]
) -> LoadedGraph:
    ports = [_port(spec, TensorProto.INT32) for spec in inputs]
    return editable.subgraph(nodes, ports, list(map(helper.make_empty_tensor_value_info, dict.fromkeys(outputs))))


def _steady_labels(session: Any, image: Input, queues: Sequence[Input]) -> Labels:
    """The session's outputs once the queues are full. Empty if the queues then still change."""
    newest = np.arange(math.prod(image.shape), dtype=np.int32).reshape(image.shape)
    depth, names = max(queue.depth for queue in queues), [output.name for output in session.get_outputs()]
    states = {queue.name: np.full(queue.shape, np.iinfo(np.int32).min, np.int32) for queue in queues}
    for _ in range(depth + 1):
        labels = dict(zip(names, session.run(names, {image.name: newest} | states), strict=True))
        before, states = states, {name: labels[STATE_PREFIX + name] + newest.size for name in states}
    return labels if all(np.array_equal(before[name], states[name]) for name in states) else {}


def _whole_frames(labels: NDArray[np.int32], size: int) -> list[int]:
    """`2 * age + camera` of each frame in turn. Empty if the labels are anything but whole frames."""
    if labels.size % size:
        return []
    rows = labels.reshape(-1, size)
    frames = rows[:, :1] // size
    return frames.ravel().tolist() if np.array_equal(rows, frames * size + np.arange(size, dtype=np.int32)) else []
