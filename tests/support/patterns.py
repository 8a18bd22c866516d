"""Small graphs of each pattern that a hand-written kernel takes, and of near misses that none may take."""

import math
from typing import NamedTuple

import numpy as np

from modeld.models.families import TensorSpec
from tests.support.echo import echo_model

IMAGE, TOKENS = (1, 16, 6, 12), (1, 18, 64)


class Case(NamedTuple):
    make: object
    """From a builder, an image and tokens to a value."""
    size: int
    kernels: str
    """The initials of the hand-written kernels that it becomes, in order."""


def conv(b, x, shape, **attributes):
    return b.op("Conv", x, b.random(shape, math.prod(shape[1:]) ** -0.5), **attributes)


def mixer_block(b, image, _):
    y = b.conv(image, 16, 16, 3, groups=16)
    z = b.conv(b.gelu(b.conv(b.conv(y, 16, 16, 7, groups=16), 16, 48)), 48, 16)
    return b.op("Add", y, b.op("Mul", z, b.random((16, 1, 1), 0.1, 0.5)))


def interrupted_depthwise(b, image, _):
    """An activation, and then a change of order, keep each from joining the one before."""
    x = b.conv(b.gelu(b.conv(image, 16, 16, 3, groups=16)), 16, 16, 3, groups=16)
    return b.conv(b.op("Transpose", b.reshape(x, 1, 16, 12, 6), perm=[0, 1, 3, 2]), 16, 16, 3, groups=16)


def convnext_block(b, image, _):
    y = b.layer_norm(b.op("Transpose", b.conv(image, 16, 16, 7, groups=16), perm=[0, 2, 3, 1]), 16)
    y = b.token_linear(b.op("Gelu", b.token_linear(y, 16, 64)), 64, 16)
    return b.op("Add", b.op("Mul", b.op("Transpose", y, perm=[0, 3, 1, 2]), b.random((16, 1, 1), 0.1, 0.5)), image)


def spelled_out_gelu(b, _, tokens):
    x = b.token_linear(tokens, 64, 8)
    erf = b.op("Erf", b.op("Div", x, b.constant(math.sqrt(2))))
    return b.op("Mul", b.op("Mul", x, b.op("Add", erf, b.constant(1))), b.constant(0.5))


def read_before_and_after_activation(b, _, tokens):
    x = b.token_linear(tokens, 64, 16)
    return b.op("Sub", b.token_linear(b.op("Elu", x), 16, 16), b.op("Tanh", x))


def own_transpose(b, _, tokens):
    x = b.token_linear(tokens, 64, 18)
    return b.op("Sub", x, b.op("Transpose", x, perm=[0, 2, 1]))


def squeeze_excite(b, image, _):
    x = b.conv(image, 16, 32, 3, groups=16)
    gate = b.op("Sigmoid", b.conv(b.op("Relu", b.conv(b.op("GlobalAveragePool", x), 32, 8)), 8, 32))
    return b.op("Mul", x, gate)


def wide_norm(b, _, tokens):
    return b.op("LayerNormalization", b.reshape(tokens, 1, 1152), b.random([1152], 1), epsilon=0.5)


def unit_length(floor):
    def make(b, _, tokens):
        length = b.op("Clip", b.op("ReduceL2", tokens, b.ints(-1)), b.constant(floor))
        return b.op("Div", tokens, b.op("Expand", length, b.ints(*TOKENS)))

    return make


def attention(adjust, *, depth=64, axis=-1, repeats=1):
    def make(b, _, tokens):
        count = 18 * repeats
        packed = b.reshape(b.token_linear(tokens, 64, 6 * depth * repeats), 1, count, 3, 2, depth)
        query, key, value = (b.op("Squeeze", x, b.ints(2)) for x in b.split(packed, 2, 3))
        query, value = (b.op("Transpose", x, perm=[0, 2, 1, 3]) for x in (query, value))
        scores = b.op("MatMul", query, b.op("Transpose", key, perm=[0, 2, 3, 1]))
        weights = b.op("Softmax", adjust(b, scores, np.tril(np.ones((count, count), bool))), axis=axis)
        return b.slice(b.op("MatMul", weights, value), 2, 0, step=repeats)

    return make


def causal(b, scores, seen):
    return b.op("Where", b.constant(~seen, "bool"), b.constant(-np.inf), b.op("Mul", scores, b.constant(0.125)))


def kept_where_seen(b, scores, seen):
    return b.op("Div", b.op("Where", b.constant(seen, "bool"), scores, b.constant(-60000)), b.constant(8))


def biased(heads):
    return lambda b, scores, seen: b.op("Mul", b.constant(0.2), b.op("Add", scores, b.random((heads, *seen.shape), 5)))


def with_empty_rows(b, scores, seen):
    own = np.eye(len(seen), dtype=bool)
    only_own = b.op("Where", b.constant(own, "bool"), scores, b.constant(-60000))
    return b.op("Add", only_own, b.constant(np.where(own, -np.inf, 0)))


def widened_operand(b, _, tokens):
    return b.op("Add", b.token_linear(tokens, 64, 64), b.op("Pow", tokens, b.constant(2, "float32")))


def negative_axes(b, _, tokens):
    x = b.op("Unsqueeze", b.token_linear(tokens, 64, 2), b.ints(-2, -1))
    return b.op("Softmax", b.op("Squeeze", b.op("Softmax", x, axis=2), b.ints(-2, -1)), axis=-2)


CASES = {
    "stem": Case(lambda b, x, _: b.gelu(b.conv(b.conv(x, 16, 24), 24, 20, 3, stride=2)), 360, "PP"),
    "patches": Case(lambda b, x, _: b.op("Elu", b.conv(x, 16, 8, 2, stride=2), alpha=0.5), 144, "P"),
    "lopsided": Case(lambda b, x, _: conv(b, x, (5, 16, 2, 3), pads=[1, 0, 0, 2], strides=[1, 2]), 180, "P"),
    "downsampling": Case(lambda b, x, _: b.op("Relu", b.conv(x, 16, 32, 7, stride=2, groups=16)), 576, "D"),
    "lopsided depthwise": Case(lambda b, x, _: conv(b, x, (16, 1, 2, 3), pads=[0, 2, 0, 0], group=16), 960, "D"),
    "mixer block": Case(mixer_block, 1152, "DPP"),
    "interrupted depthwise": Case(interrupted_depthwise, 1152, "DDD"),
    "convnext block": Case(convnext_block, 1152, "DNPP"),
    "squeeze-excite": Case(squeeze_excite, 2304, "DPP"),
    "head": Case(lambda b, x, _: b.linear(b.silu(b.linear(b.reshape(x, 1, -1), 1152, 200)), 200, 55), 55, "PP"),
    "last token": Case(lambda b, _, x: b.linear(b.select(b.token_linear(x, 64, 32), 1, -1), 32, 3), 3, "PP"),
    "unaligned slice": Case(lambda b, _, x: b.token_linear(b.slice(b.token_linear(x, 64, 19), 2, 3), 16, 4), 72, "PP"),
    "backwards": Case(lambda b, _, x: b.token_linear(b.slice(b.token_linear(x, 64, 8), 1, 17, 0, -2), 8, 4), 36, "PP"),
    "positions": Case(lambda b, _, x: b.op("Add", b.random(TOKENS, 1), b.token_linear(x, 64, 64)), 1152, "P"),
    "spelled-out GELU": Case(spelled_out_gelu, 144, "P"),
    "read twice": Case(read_before_and_after_activation, 288, "PPP"),
    "own transpose": Case(own_transpose, 324, "PP"),
    "widened operand": Case(widened_operand, 1152, "P"),
    "uneven split": Case(lambda b, _, x: b.op("Tanh", b.split(b.token_linear(x, 64, 7), 2, 3)[2]), 18, "P"),
    "negative axes": Case(negative_axes, 36, "P"),
    "wide norm": Case(wide_norm, 1152, "N"),
    "unit length": Case(unit_length(1e-4), 1152, "N"),
    "length under its floor": Case(unit_length(100), 1152, "N"),
    "causal attention": Case(attention(causal), 2304, "PA"),
    "long attention": Case(attention(kept_where_seen, repeats=9), 2304, "PA"),
    "biased attention": Case(attention(biased(1)), 2304, "PA"),
    # Near misses.
    "bias for each head": Case(attention(biased(2)), 2304, "P"),
    "row without keys": Case(attention(with_empty_rows), 2304, "P"),
    "float32 weights": Case(lambda b, _, x: b.op("MatMul", x, b.constant(np.eye(64, 8), "float32")), 144, ""),
    "softmax over queries": Case(attention(causal, axis=2), 2304, "P"),
    "narrow heads": Case(attention(causal, depth=8), 288, "P"),
    "dilated": Case(lambda b, x, _: conv(b, x, (8, 16, 3, 3), dilations=[2, 2]), 128, ""),
    "automatic padding": Case(lambda b, x, _: conv(b, x, (1, 16, 1, 2), auto_pad="SAME_UPPER"), 72, ""),
    "two groups": Case(lambda b, x, _: b.conv(x, 16, 16, 3, groups=2), 1152, ""),
    "scaled Gemm": Case(lambda b, _, x: b.op("Gemm", b.select(x, 0, 0), b.random((64, 8), 0.1), alpha=2.0), 144, ""),
    "two terms": Case(lambda b, _, x: b.token_linear(b.slice(x, 2, 0, 2), 2, 8), 144, ""),
    "norm of two axes": Case(lambda b, _, x: b.op("LayerNormalization", x, b.random((18, 64), 1), axis=1), 1152, ""),
    "length of columns": Case(lambda b, _, x: b.op("Div", x, b.op("ReduceL2", x, b.ints(1))), 1152, ""),
    "float32": Case(
        lambda b, _, x: b.op("MatMul", b.cast(x, "float32"), b.constant(np.eye(64, 8), "float32")), 144, ""
    ),
}


def patterns_model(path, cases):
    """With a head for each case."""
    inputs = {"new_img": TensorSpec((2, 6, 8, 12), "uint8"), "state_count": TensorSpec((1,), "float32")}

    def heads(b):
        b.op("Add", "state_count", b.constant([1], "float32"), output="next_state_count")
        pixels = b.op("Div", b.op("Sub", b.cast("new_img", "float16"), b.constant(128)), b.constant(64))
        image, tokens = b.reshape(pixels, *IMAGE), b.reshape(pixels, *TOKENS)
        return {name: (b.cast(case.make(b, image, tokens), "float32"), case.size) for name, case in cases.items()}

    return echo_model(path, inputs, heads, extra_outputs={"next_state_count": inputs["state_count"]})
