"""Puts a layout's inputs, queues, outputs and metadata around any body."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import onnx

from modeld.devtools.standin.builder import Builder
from modeld.devtools.standin.layouts import LAYOUTS, Graph
from modeld.models.contract import PREDICTIONS, TOY_KEY
from modeld.models.families import STATE_PREFIX, Port
from modeld.models.slices import encode_slices

(_STANDARD,) = LAYOUTS["stateful"].graphs
OUTPUT_SIZE, SLICES = _STANDARD.outputs.size, dict(_STANDARD.outputs.slices)
"""Of the standard stateful network."""

_SKIP = 4
_CAMERAS = (("img", "big_img"), ("input_imgs", "big_input_imgs"))
_CAMERA_SHAPE, _DRIVER_SHAPE = (1, 24, 128, 256), (1, 1, 960, 1440)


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
    states = {STATE_PREFIX + name: port for name, port in graph.inputs.items() if name.startswith("state_")}
    if states:
        _stateful(b, graph, body)
    elif graph.output_dtype == "float16":
        b.op("Identity", body(b, _given(b, graph)), output=PREDICTIONS)
    else:
        b.cast(body(b, _given(b, graph)), graph.output_dtype, output=PREDICTIONS)

    metadata = {}
    if graph.outputs.slices:
        metadata["output_slices"] = encode_slices(graph.outputs.slices)
        if graph.file != "supercombo.onnx":  # which is older than this key
            metadata["model_checkpoint"] = f"modeld/seed-{seed}"
    outputs = {PREDICTIONS: Port((1, graph.outputs.size), graph.output_dtype)} | states
    return b.model(graph.inputs, outputs, metadata | {TOY_KEY: description})


def stateful_model(body: Body, seed: int, description: str) -> onnx.ModelProto:
    return graph_model(_STANDARD, body, seed, description)


def _given(b: Builder, graph: Graph) -> BodyInputs:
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
    others = {name: Value(half(name), port.shape) for name, port in list(rest.items())}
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
