"""The inputs, outputs and metadata of openpilot's standard network of 2026, around any body."""

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import onnx

from modeld.models.contract import PREDICTIONS
from modeld.models.families import STATE_PREFIX, Port
from modeld.models.reader import TOY_KEY
from modeld.models.slices import encode_slices
from modeld.models.standin.builder import Builder

FEATURES = 512
HEAD_SIZES = {
    "meta": 55,
    "desire_pred": 32,
    "pose": 12,
    "wide_from_device_euler": 6,
    "road_transform": 12,
    "lane_lines": 528,
    "lane_lines_prob": 8,
    "road_edges": 264,
    "lead": 144,
    "lead_prob": 3,
    "hidden_state": FEATURES,
    "plan": 990,
    "desire_state": 8,
    "pad": 2,
}
SLICES = {
    name: slice(stop - size, stop)
    for (name, size), stop in zip(HEAD_SIZES.items(), accumulate(HEAD_SIZES.values()), strict=True)
}
OUTPUT_SIZE = sum(HEAD_SIZES.values())


class BodyInputs(NamedTuple):
    """Names of float16 values."""

    images: str
    """(1, 24, 128, 256), normalised: narrow then wide, each four steps ago and now."""
    desire: str
    """(1, 25, 8)."""
    features: str
    """(1, 24, 512)."""
    traffic_convention: str


Body = Callable[[Builder, BodyInputs], str]
"""Adds a network to the builder, and returns its (1, OUTPUT_SIZE) float16 output."""


def merged_model(body: Body, seed: int, description: str) -> onnx.ModelProto:
    b = Builder(seed)
    images = _normalised(b, "img", "big_img")
    b.op(
        "Identity",
        body(b, BodyInputs(images, "desire_pulse", "features_buffer", "traffic_convention")),
        output=PREDICTIONS,
    )
    inputs = {
        "img": Port((1, 12, 128, 256), "uint8"),
        "big_img": Port((1, 12, 128, 256), "uint8"),
        "features_buffer": Port((1, 24, FEATURES), "float16"),
        "desire_pulse": Port((1, 25, 8), "float16"),
        "traffic_convention": Port((1, 2), "float16"),
        "action_t": Port((1, 2), "float16"),
    }
    metadata = _metadata(SLICES | {"pad": slice(-2, None)}, seed, description)
    return b.model(inputs, {PREDICTIONS: Port((1, OUTPUT_SIZE), "float16")}, metadata)


def stateful_model(body: Body, seed: int, description: str) -> onnx.ModelProto:
    b = Builder(seed)

    def push(state: str, axis: int, newest: str) -> str:
        return b.op("Concat", b.slice(state, axis, 1), newest, axis=axis, output=STATE_PREFIX + state)

    frames = push("state_img_q", 1, b.op("Unsqueeze", "new_img", b.ints(1)))
    cameras = [b.reshape(b.slice(b.select(frames, 0, camera), 0, 0, step=4), 1, 12, 128, 256) for camera in (0, 1)]
    pulses = b.reshape(push("state_desire_q", 0, b.reshape("desire", 1, 1, 8)), 25, 4, 1, 8)
    desire = b.op("Transpose", b.op("ReduceMax", pulses, b.ints(1), keepdims=0), perm=[1, 0, 2])
    features = b.op("Transpose", b.slice("state_feat_q", 0, 0, step=4), perm=[1, 0, 2])
    b.cast("action_t", "float16")  # accepted and ignored, as in the real file
    halves = (b.cast(value, "float16") for value in (desire, features, "traffic_convention"))
    b.cast(body(b, BodyInputs(_normalised(b, *cameras), *halves)), "float32", output=PREDICTIONS)
    hidden = SLICES["hidden_state"]
    push("state_feat_q", 0, b.op("Unsqueeze", b.slice(PREDICTIONS, 1, hidden.start, hidden.stop), b.ints(0)))

    states = {
        "state_img_q": Port((2, 5, 6, 128, 256), "uint8"),
        "state_desire_q": Port((100, 1, 8), "float32"),
        "state_feat_q": Port((96, 1, FEATURES), "float32"),
    }
    inputs = {
        "new_img": Port((2, 6, 128, 256), "uint8"),
        "desire": Port((8,), "float32"),
        "traffic_convention": Port((1, 2), "float32"),
        "action_t": Port((1, 2), "float32"),
    }
    outputs = {PREDICTIONS: Port((1, OUTPUT_SIZE), "float32")} | {STATE_PREFIX + k: v for k, v in states.items()}
    return b.model(inputs | states, outputs, _metadata(SLICES, seed, description))


def _normalised(b: Builder, narrow: str, wide: str) -> str:
    pixels = b.op("Concat", b.cast(narrow, "float16"), b.cast(wide, "float16"), axis=1)
    mean, std = (b.constant([[[[value]]] * 24]) for value in (127.5, 63.75))
    return b.op("Div", b.op("Sub", pixels, mean), std)


def _metadata(slices: dict[str, slice], seed: int, description: str) -> dict[str, str]:
    return {"output_slices": encode_slices(slices), "model_checkpoint": f"modeld/seed-{seed}", TOY_KEY: description}
