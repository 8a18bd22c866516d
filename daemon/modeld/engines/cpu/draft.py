"""A graph while it is being rewritten."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

from modeld.models.graph import INLINE_BYTES, Loaded, constants_of, widen, widened

Ports = Sequence[onnx.ValueInfoProto]


def is_op(node: NodeProto | None, *op_types: str) -> bool:
    return node is not None and node.op_type in op_types and node.domain in ("", "ai.onnx")


def has_subgraphs(graph: onnx.GraphProto) -> bool:
    """They read values without naming them as inputs, which a draft would not see."""
    return any(attribute.HasField("g") or attribute.graphs for node in graph.node for attribute in node.attribute)


class Draft:
    """In float32. `nodes` stay in the order that they run, and may be edited in place; call `tidy` after."""

    def __init__(self, loaded: Loaded) -> None:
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
        self.tidy()

    def tidy(self) -> None:
        """Drops the nodes that no output needs, and notes anew who makes and who reads each value."""
        self.makers: dict[str, NodeProto] = {}
        self.readers: dict[str, list[NodeProto]] = defaultdict(list)
        kept = []
        for node in reversed(self.nodes):
            if any(name in self.outputs or name in self.readers for name in node.output if name not in self.constants):
                kept.append(node)
                self.makers |= dict.fromkeys(node.output, node)
                for name in filter(None, node.input):
                    self.readers[name].append(node)
        self.nodes = kept[::-1]

    def private_maker(self, name: str, *op_types: str) -> NodeProto | None:
        """The node that makes a value, if it is of such a type and the value has only one use."""
        node = self.makers.get(name)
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

    def finished(self) -> Loaded:
        return self.excerpt(self.nodes, [*self.inputs.values()], [*self.outputs.values()])

    def excerpt(self, nodes: Sequence[NodeProto], inputs: Ports, outputs: Ports) -> Loaded:
        """A model of these nodes, with the constants that they need."""
        names = {name for node in nodes for name in node.input} | {value.name for value in outputs}
        used = {name: array for name, array in self.constants.items() if name in names}
        weights = {name: array for name, array in used.items() if array.nbytes > INLINE_BYTES}
        tensors = [_tensor(name, array) for name, array in used.items()]
        graph = helper.make_graph(nodes, "rewritten", inputs, outputs, tensors)
        # Before version 4, every initializer had to be an input too.
        version = max(self.model.ir_version, 4)
        return Loaded(helper.make_model(graph, opset_imports=self.model.opset_import, ir_version=version), weights)


def become(node: NodeProto, op_type: str, inputs: Sequence[str], **attributes: Any) -> None:
    """The node computes the same results in another way."""
    node.CopyFrom(helper.make_node(op_type, list(inputs), list(node.output), node.name, **attributes))


def _tensor(name: str, array: NDArray[Any]) -> TensorProto:
    if array.nbytes <= INLINE_BYTES:
        return numpy_helper.from_array(array, name)
    kind = helper.np_dtype_to_tensor_dtype(array.dtype)
    tensor = TensorProto(name=name, dims=array.shape, data_type=kind, data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value=name)
    return tensor
