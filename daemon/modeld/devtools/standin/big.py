"""openpilot's big network of late 2026, layer for layer: a ConvNeXt-XLarge trunk and two four-layer transformers."""

import math

import numpy as np

from modeld.devtools.standin.builder import RECTIFIED_GAIN, Builder
from modeld.devtools.standin.interface import BodyInputs

_STAGES = ((256, 3), (512, 3), (1024, 27), (2048, 3))  # width, depth
_WIDTH, _ATTENTION_HEADS, _LAYERS = 512, 8, 4
_STEPS, _FRAME_TOKENS = 9, 32
_TOKENS = _STEPS * _FRAME_TOKENS
_HEAD_WIDTH = 704  # not published; this one gives the real file's size
_BRANCH_GAIN = 0.3  # keeps a chain of 27 residual blocks from growing
_BRANCHES = (("plan", "lead", "lead_prob", "desire_state"), ("action",))  # the other heads see only this frame


def big_body(b: Builder, inputs: BodyInputs) -> str:
    frame, outputs = b.contiguous(_trunk(b, inputs.images)), inputs.graph.outputs
    tokens = _newest_tokens(b, frame, inputs)
    sources = dict.fromkeys(outputs.slices, b.op("ReduceMean", frame, b.ints(1), keepdims=0))
    for names in _BRANCHES:
        sources |= dict.fromkeys(names, _policy(b, tokens, inputs))

    def head(name: str) -> str:
        size, x = len(outputs.head(name)), sources[name]
        if name == "hidden_state":
            return b.reshape(frame, 1, size)
        if name == "pad":
            return b.constant([[0] * size])
        y = b.gelu(b.linear(b.layer_norm(x, _WIDTH), _WIDTH, _HEAD_WIDTH, RECTIFIED_GAIN))
        return b.linear(b.op("Add", x, b.linear(y, _HEAD_WIDTH, _WIDTH)), _WIDTH, size, 0.7)

    return b.op("Concat", *map(head, outputs.slices), axis=1)


def _trunk(b: Builder, x: str) -> str:
    """The (1, 32, 512) tokens of this frame."""

    def channels_last(x: str) -> str:
        return b.op("Transpose", x, perm=[0, 2, 3, 1])

    def channels_first(x: str) -> str:
        return b.op("Transpose", x, perm=[0, 3, 1, 2])

    def norm(x: str, width: int) -> str:
        return channels_first(b.layer_norm(channels_last(x), width))

    x = norm(b.conv(x, 24, 256, 4, stride=4), 256)
    for stage, (width, depth) in enumerate(_STAGES):
        if stage:
            x = b.conv(norm(x, width // 2), width // 2, width, 2, stride=2)
        for _ in range(depth):
            y = b.layer_norm(channels_last(b.conv(x, width, width, 7, groups=width)), width)
            y = b.token_linear(b.op("Gelu", b.token_linear(y, width, 4 * width, RECTIFIED_GAIN)), 4 * width, width)
            x = b.op("Add", channels_first(b.op("Mul", y, b.random([width], 0.05, _BRANCH_GAIN))), x)
    x = b.reshape(b.conv(norm(x, 2048), 2048, _WIDTH), 1, _WIDTH, _FRAME_TOKENS)
    return b.op("Transpose", x, perm=[0, 2, 1])


def _newest_tokens(b: Builder, frame: str, inputs: BodyInputs) -> str:
    features, (_, rows, *_) = inputs.others["features_buffer"]
    steps = b.op("Concat", b.reshape(features, rows, _FRAME_TOKENS, _WIDTH), frame, axis=0)
    newest = b.constant([[step] for step in range(rows + 1 - _STEPS, rows + 1)], "int64")
    return b.reshape(b.op("GatherND", steps, newest), 1, _TOKENS, _WIDTH)


def _policy(b: Builder, x: str, inputs: BodyInputs) -> str:
    def mlp(x: str) -> str:
        y = b.gelu(b.token_linear(b.layer_norm(x, _WIDTH), _WIDTH, 2 * _WIDTH, RECTIFIED_GAIN))
        return b.op("Add", x, b.token_linear(y, 2 * _WIDTH, _WIDTH, _BRANCH_GAIN))

    x = b.op("Add", mlp(mlp(x)), b.random((1, _TOKENS, _WIDTH), 0.2))
    for name, gain in (("desire_pulse", 7), ("traffic_convention", 0.7), ("action_t", 1)):
        value, shape = inputs.others[name]
        size = math.prod(shape)
        y = b.linear(b.silu(b.linear(b.reshape(value, 1, size), size, _WIDTH, gain)), _WIDTH, _WIDTH)
        x = b.op("Add", x, b.op("Unsqueeze", y, b.ints(1)))
    step = np.arange(_TOKENS) // _FRAME_TOKENS
    visible = b.constant(step[:, None] >= step, "bool")
    for _ in range(_LAYERS):
        x = mlp(b.op("Add", x, _attention(b, b.layer_norm(x, _WIDTH), visible)))
    return b.select(x, 1, -1)


def _attention(b: Builder, x: str, visible: str) -> str:
    depth = _WIDTH // _ATTENTION_HEADS
    packed = b.reshape(b.token_linear(x, _WIDTH, 3 * _WIDTH), 1, _TOKENS, 3, _ATTENTION_HEADS, depth)
    parts = b.split(b.op("Transpose", packed, perm=[2, 0, 3, 1, 4]), 0, 3)
    query, key, value = (b.op("Squeeze", part, b.ints(0)) for part in parts)
    key = b.op("Transpose", b.layer_norm(key, depth), perm=[0, 1, 3, 2])
    scores = b.op("Mul", b.op("MatMul", b.layer_norm(query, depth), key), b.constant(depth**-0.5))
    weights = b.op("Softmax", b.op("Where", b.op("Not", visible), b.constant(-np.inf), scores), axis=-1)
    mixed = b.op("Transpose", b.op("MatMul", weights, value), perm=[0, 2, 1, 3])
    return b.token_linear(b.reshape(mixed, 1, _TOKENS, _WIDTH), _WIDTH, _WIDTH, 0.7)
