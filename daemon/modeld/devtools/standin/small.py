"""openpilot's standard network of 2026, layer for layer: a FastViT trunk, three branches, a one-layer transformer."""

import math

import numpy as np

from modeld.devtools.standin.builder import RECTIFIED_GAIN, Builder
from modeld.devtools.standin.interface import SLICES, BodyInputs

_STAGES = ((64, 2), (128, 2), (256, 6), (512, 2))  # width, depth
_WIDTH = _FEATURES = 512
_HEAD_SIZES = {name: at.stop - at.start for name, at in SLICES.items()}
_TOKENS, _ATTENTION_HEADS = 9, 8
_UNIT_VECTOR_GAIN = math.sqrt(_WIDTH)  # lifts an L2-normalised vector back to elements of about 1
_BRANCH_GAIN = 0.5  # keeps a chain of residual blocks from growing


def small_body(b: Builder, inputs: BodyInputs) -> str:
    trunk = _trunk(b, inputs.images)

    def branch(blocks: int) -> str:
        return _residuals(b, b.op("Relu", b.linear(trunk, 2048, _WIDTH, RECTIFIED_GAIN)), blocks)

    def bottleneck() -> str:
        x = b.linear(branch(2), _WIDTH, _FEATURES)
        norm = b.op("Clip", b.op("ReduceL2", x, b.ints(1)), b.constant(1e-4))
        return b.op("Div", x, b.op("Expand", norm, b.ints(1, _FEATURES)))

    scene = _residuals(b, bottleneck(), 2, _UNIT_VECTOR_GAIN)
    heads = _heads(b, scene, lead=64, lead_prob=16, lane_lines_prob=16, road_edges=32, lane_lines=64)
    heads |= _heads(b, branch(4), meta=64, desire_pred=32, pose=32, road_transform=32, wide_from_device_euler=32)
    heads["hidden_state"] = bottleneck()
    vision = b.op("Concat", *(heads[name] for name in _HEAD_SIZES if name in heads), axis=1)

    hidden = b.slice(vision, 1, SLICES["hidden_state"].start, SLICES["hidden_state"].stop)
    features = b.op("Concat", inputs.others["features_buffer"].name, b.reshape(hidden, 1, 1, _FEATURES), axis=1)
    policy = _heads(b, _residuals(b, _policy(b, features, inputs), 2), plan=256, desire_state=32)
    return b.op("Concat", vision, b.op("Concat", *policy.values(), b.constant([[0, 0]]), axis=1), axis=1)


def _trunk(b: Builder, x: str) -> str:
    x = b.gelu(b.conv(x, 24, 64, 3, stride=2, gain=RECTIFIED_GAIN))
    x = b.gelu(b.conv(x, 64, 64, 3, stride=2, groups=64, gain=RECTIFIED_GAIN))
    x = b.gelu(b.conv(x, 64, 64, gain=RECTIFIED_GAIN))
    for stage, (width, depth) in enumerate(_STAGES):
        if stage:
            x = b.conv(x, width // 2, width, 7, stride=2, groups=width // 2)
            x = b.gelu(b.conv(x, width, width, gain=RECTIFIED_GAIN))
        for _ in range(depth):
            x = b.conv(x, width, width, 3, groups=width)
            y = b.gelu(b.conv(b.conv(x, width, width, 7, groups=width), width, 3 * width, gain=RECTIFIED_GAIN))
            x = b.op("Add", x, b.op("Mul", b.conv(y, 3 * width, width), b.random((width, 1, 1), 0.1, _BRANCH_GAIN)))

    x = b.conv(x, 512, 1024, 3, groups=512, gain=2)
    squeezed = b.op("Relu", b.conv(b.op("ReduceMean", x, b.ints(2, 3)), 1024, 64))
    x = b.gelu(b.op("Mul", x, b.op("Sigmoid", b.conv(squeezed, 64, 1024))))
    return b.linear(b.reshape(b.op("ReduceMean", x, b.ints(2, 3)), 1, 1024), 1024, 2048, RECTIFIED_GAIN)


def _residual(b: Builder, x: str, width: int, inner: int, gain: float = 1.0) -> str:
    y = b.op("Relu", b.linear(x, width, inner, RECTIFIED_GAIN * gain))
    return b.op("Relu", b.op("Add", x, b.linear(y, inner, width, _BRANCH_GAIN)))


def _residuals(b: Builder, x: str, blocks: int, first_gain: float = 1.0) -> str:
    for block in range(blocks):
        x = _residual(b, x, _WIDTH, 2 * _WIDTH, 1.0 if block else first_gain)
    return x


def _heads(b: Builder, x: str, **widths: int) -> dict[str, str]:
    def head(name: str, width: int) -> str:
        y = _residual(b, b.op("Relu", b.linear(x, _WIDTH, width, RECTIFIED_GAIN)), width, width)
        y = b.linear(y, width, _HEAD_SIZES[name])
        return b.op("Mul", y, b.random([_HEAD_SIZES[name]], 0.1, 1.0)) if name in ("lead", "plan") else y

    return {name: head(name, width) for name, width in widths.items()}


def _policy(b: Builder, features: str, inputs: BodyInputs) -> str:
    desire, traffic_convention = (inputs.others[name].name for name in ("desire_pulse", "traffic_convention"))

    def encoded(x: str, size: int, gain: float) -> str:
        return b.op("Unsqueeze", b.linear(b.silu(b.linear(x, size, _WIDTH, gain)), _WIDTH, _WIDTH), b.ints(1))

    newest = b.constant([[slot] for slot in range(25 - _TOKENS, 25)], "int64")
    x = b.op("Transpose", b.op("GatherND", b.op("Transpose", features, perm=[1, 0, 2]), newest), perm=[1, 0, 2])
    x = b.token_linear(b.silu(b.token_linear(x, _FEATURES, _WIDTH, _UNIT_VECTOR_GAIN)), _WIDTH, _WIDTH, RECTIFIED_GAIN)
    x = b.op("Add", x, b.random((1, _TOKENS, _WIDTH), 0.2))
    x = b.op("Add", x, encoded(b.reshape(desire, 1, 200), 200, 7))  # one element of 200 is set, at most a few
    x = b.op("Add", x, encoded(traffic_convention, 2, 0.7))

    x = b.op("Add", x, _attention(b, b.layer_norm(x, _WIDTH)))
    y = b.gelu(b.token_linear(b.layer_norm(x, _WIDTH), _WIDTH, 4 * _WIDTH))
    return b.select(b.op("Add", x, b.token_linear(y, 4 * _WIDTH, _WIDTH)), 1, -1)


def _attention(b: Builder, x: str) -> str:
    depth = _WIDTH // _ATTENTION_HEADS
    packed = b.reshape(b.token_linear(x, _WIDTH, 3 * _WIDTH), 1, _TOKENS, 3, _ATTENTION_HEADS, depth)
    packed = b.op("Transpose", packed, perm=[2, 0, 3, 1, 4])
    query, key, value = (b.op("Squeeze", b.slice(packed, 0, part, part + 1), b.ints(0)) for part in range(3))
    scores = b.op("Mul", b.op("MatMul", query, b.op("Transpose", key, perm=[0, 1, 3, 2])), b.constant(depth**-0.5))
    future = b.constant(np.triu(np.ones((1, 1, _TOKENS, _TOKENS)), 1), "bool")
    weights = b.op("Softmax", b.op("Where", future, b.constant(-np.inf), scores), axis=-1)
    mixed = b.op("Transpose", b.op("MatMul", weights, value), perm=[0, 2, 1, 3])
    return b.token_linear(b.reshape(mixed, 1, _TOKENS, _WIDTH), _WIDTH, _WIDTH)
