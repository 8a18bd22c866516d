"""Writes ONNX graphs with seeded random weights, and puts a layout's inputs, states and metadata around a body."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray
from onnx import helper, numpy_helper

from modeld.devtools.standin.layouts import LAYOUTS, Graph
from modeld.models.contract import PREDICTIONS, TOY_KEY
from modeld.models.declaration import encode_slices
from modeld.models.families import STATE_PREFIX, TensorSpec, TensorSpecs

LATEST_OPSET = 20
_TINYGRAD_DOMAIN = "org.tinygrad"
_IR_VERSION = 10
RECTIFIED_GAIN = math.sqrt(2)
"""Makes up for the half of the signal that a ReLU or GELU removes."""

(_STANDARD,) = LAYOUTS["stateful"].graphs
OUTPUT_SIZE, SLICES = _STANDARD.outputs.size, dict(_STANDARD.outputs.slices)
"""Of the standard stateful network."""

_SKIP = 4
_CAMERAS = (("img", "big_img"), ("input_imgs", "big_input_imgs"))
_CAMERA_SHAPE, _DRIVER_SHAPE = (1, 24, 128, 256), (1, 1, 960, 1440)


Gain = float | NDArray[np.float32]
"""One for all of a layer's inputs, or one for each."""


class Builder:
    """Each method adds nodes and returns the name of their result. Weights are float16."""

    def __init__(self, seed: int, opset: int = LATEST_OPSET) -> None:
        self.opset = opset
        self._random = np.random.default_rng(seed)
        # Filled in place, because onnx's helpers copy every weight twice.
        self._model = onnx.ModelProto(ir_version=_IR_VERSION, producer_name="modeld")
        self._graph = self._model.graph

    def op(self, op_type: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        name = f"{op_type.lower()}_{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(op_type, inputs, [output or name], name, **attributes))
        return output or name

    def constant(self, value: ArrayLike, dtype: str = "float16") -> str:
        if self.opset < LATEST_OPSET:  # as the exporters of the time wrote it
            return self.op("Constant", value=numpy_helper.from_array(np.asarray(value, dtype)))
        return self._initializer(np.asarray(value, dtype))

    def ints(self, *values: int) -> str:
        return self.constant(values, "int64")

    def random(self, shape: Sequence[int], std: Gain, mean: float = 0.0) -> str:
        return self._initializer((mean + std * self._random.standard_normal(shape, np.float32)).astype(np.float16))

    def cast(self, x: str, dtype: str, output: str | None = None) -> str:
        return self.op("Cast", x, output=output, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, x: str, *shape: int) -> str:
        return self.op("Reshape", x, self.ints(*shape))

    def slice(self, x: str, axis: int, start: int, stop: int = 2**63 - 1, step: int = 1) -> str:
        return self.op("Slice", x, self.ints(start), self.ints(stop), self.ints(axis), self.ints(step))

    def select(self, x: str, axis: int, index: int) -> str:
        return self.op("Gather", x, self.constant(index, "int64"), axis=axis)

    def split(self, x: str, axis: int, count: int) -> list[str]:
        first = (
            self.op("Split", x, axis=axis, num_outputs=count) if self.opset >= 18 else self.op("Split", x, axis=axis)
        )
        outputs = self._graph.node[-1].output
        outputs.extend(f"{first}_{part}" for part in range(1, count))
        return list(outputs)

    def contiguous(self, x: str) -> str:
        """Equal to Identity. Only the big networks have it."""
        return self.op("Contiguous", x, domain=_TINYGRAD_DOMAIN)

    def silu(self, x: str) -> str:
        return self.op("Mul", x, self.op("Sigmoid", x))

    def gelu(self, x: str) -> str:
        return self.op("Gelu", x, approximate="tanh")

    def conv(
        self, x: str, channels: int, out: int, size: int = 1, *, stride: int = 1, groups: int = 1, gain: float = 1.0
    ) -> str:
        shape = (out, channels // groups, size, size)
        weight, bias = self.random(shape, gain / math.sqrt(math.prod(shape[1:]))), self._bias(out)
        pad = size // 2 if size % 2 else 0  # an even kernel cuts the image into patches
        return self.op("Conv", x, weight, bias, group=groups, strides=[stride] * 2, pads=[pad] * 4)

    def linear(self, x: str, width: int, out: int, gain: Gain = 1.0) -> str:
        """Of each row of a matrix."""
        return self.op("Gemm", x, self.random((out, width), gain / math.sqrt(width)), self._bias(out), transB=1)

    def token_linear(self, x: str, width: int, out: int, gain: float = 1.0) -> str:
        """Of each token, in the form that PyTorch exports."""
        return self.op("Add", self.op("MatMul", x, self.random((width, out), gain / math.sqrt(width))), self._bias(out))

    def layer_norm(self, x: str, width: int) -> str:
        return self.op("LayerNormalization", x, self.random([width], 0.05, 1.0), self._bias(width), axis=-1)

    def model(self, inputs: TensorSpecs, outputs: TensorSpecs, metadata: dict[str, str]) -> onnx.ModelProto:
        def declare(specs: TensorSpecs) -> list[onnx.ValueInfoProto]:
            return [
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
                for name, (shape, dtype) in specs.items()
            ]

        self._graph.name = "driving"
        self._graph.input.extend(declare(inputs))
        self._graph.output.extend(declare(outputs))
        self._model.opset_import.append(helper.make_opsetid("", self.opset))
        if any(node.domain for node in self._graph.node):
            self._model.opset_import.append(helper.make_opsetid(_TINYGRAD_DOMAIN, 1))
        helper.set_model_props(self._model, metadata)
        return self._model

    def _initializer(self, value: NDArray[Any]) -> str:
        name = f"weight_{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(value, name))
        return name

    def _bias(self, width: int) -> str:
        return self.random([width], 0.02)


class Value(NamedTuple):
    name: str
    shape: tuple[int, ...]


class BodyInputs(NamedTuple):
    """Float16 values, the same for a stateful graph as for its merged twin."""

    images: str
    """Normalised; narrow then wide, each older then newer. Empty in a policy, as ONNX writes an absent value."""
    image_shape: tuple[int, ...]
    others: Mapping[str, Value]
    """By the name of the input in a graph without state."""
    graph: Graph


Body = Callable[[Builder, BodyInputs], str]
"""Adds a network to the builder, and returns its flat float16 output."""


def graph_model(graph: Graph, body: Body, seed: int, description: str) -> onnx.ModelProto:
    b = Builder(seed, graph.opset)
    states = {STATE_PREFIX + name: spec for name, spec in graph.inputs.items() if name.startswith("state_")}
    if states:
        _stateful(b, graph, body)
    elif graph.output_dtype == "float16":
        b.op("Identity", body(b, _body_inputs(b, graph)), output=PREDICTIONS)
    else:
        b.cast(body(b, _body_inputs(b, graph)), graph.output_dtype, output=PREDICTIONS)

    metadata = {}
    if graph.outputs.slices:
        metadata["output_slices"] = encode_slices(graph.outputs.slices)
        if graph.file != "supercombo.onnx":  # which is older than this key
            metadata["model_checkpoint"] = f"modeld/seed-{seed}"
    outputs = {PREDICTIONS: TensorSpec((1, graph.outputs.size), graph.output_dtype)} | states
    return b.model(graph.inputs, outputs, metadata | {TOY_KEY: description})


def stateful_model(body: Body, seed: int, description: str) -> onnx.ModelProto:
    return graph_model(_STANDARD, body, seed, description)


def _body_inputs(b: Builder, graph: Graph) -> BodyInputs:
    rest = dict(graph.inputs)

    def half(name: str) -> str:
        return name if rest.pop(name).dtype == "float16" else b.cast(name, "float16")

    images, shape = "", _CAMERA_SHAPE
    for narrow, wide in _CAMERAS:
        if narrow in rest:
            images = _normalised(b, b.op("Concat", half(narrow), half(wide), axis=1), 24)
    if "input_img" in rest:
        white, shape = 255 if rest["input_img"].dtype == "uint8" else 1, _DRIVER_SHAPE
        images = _normalised(b, b.reshape(half("input_img"), *shape), 1, white)
    others = {name: Value(half(name), spec.shape) for name, spec in list(rest.items())}
    return BodyInputs(images, shape, others, graph)


def _stateful(b: Builder, graph: Graph, body: Body) -> None:
    def push(state: str, axis: int, newest: str) -> str:
        return b.op("Concat", b.slice(state, axis, 1), newest, axis=axis, output=STATE_PREFIX + state)

    def pair(frames: str) -> str:
        return b.reshape(b.slice(frames, 0, 0, step=_SKIP), 1, 12, 128, 256)

    image, interim = "warped" if "warped" in graph.inputs else "new_img", "state_prev_feat" in graph.inputs
    if interim:
        queues = enumerate(("state_img_q", "state_big_img_q"))
        cameras = [pair(push(state, 0, b.slice(image, 0, camera, camera + 1))) for camera, state in queues]
    else:
        frames = push("state_img_q", 1, b.op("Unsqueeze", image, b.ints(1)))
        cameras = [pair(b.select(frames, 0, camera)) for camera in (0, 1)]
    rows, hidden = graph.inputs["state_desire_q"].shape[0] // _SKIP, graph.outputs.head("hidden_state")
    pulses = b.reshape(push("state_desire_q", 0, b.reshape("desire", 1, 1, 8)), rows, _SKIP, 1, 8)
    desire = b.op("Transpose", b.op("ReduceMax", pulses, b.ints(1), keepdims=0), perm=[1, 0, 2])
    # The interim exports queue a step's features at the start of the next step.
    past = push("state_feat_q", 0, b.op("Unsqueeze", "state_prev_feat", b.ints(0))) if interim else "state_feat_q"
    features = b.op("Transpose", b.slice(past, 0, 0, step=_SKIP), perm=[1, 0, 2])

    others = {"action_t": Value(b.cast("action_t", "float16"), (1, 2))}
    images = _normalised(b, b.op("Concat", *(b.cast(camera, "float16") for camera in cameras), axis=1), 24)
    others["desire_pulse"] = Value(b.cast(desire, "float16"), (1, rows, 8))
    others["features_buffer"] = Value(b.cast(features, "float16"), (1, rows - 1, len(hidden)))
    others["traffic_convention"] = Value(b.cast("traffic_convention", "float16"), (1, 2))
    b.cast(body(b, BodyInputs(images, _CAMERA_SHAPE, others, graph)), "float32", output=PREDICTIONS)

    newest = b.slice(PREDICTIONS, 1, hidden.start, hidden.stop)
    if interim:
        b.op("Identity", newest, output=STATE_PREFIX + "state_prev_feat")
    else:
        push("state_feat_q", 0, b.op("Unsqueeze", newest, b.ints(0)))


def _normalised(b: Builder, pixels: str, channels: int, white: int = 255) -> str:
    mean, std = (b.constant([[[[value]]] * channels]) for value in (white / 2, white / 4))
    return b.op("Div", b.op("Sub", pixels, mean), std)
