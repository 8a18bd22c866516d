"""The rules for convolutions, matrix products and norms."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from modeld.engines.fused.elementwise import applied
from modeld.engines.fused.formula import OWN
from modeld.engines.fused.kernels import MAX_NORM_COLUMNS, VECTOR, Depthwise, Norm, Product, Window
from modeld.engines.fused.values import Held, Length, Node, Result, Tools, Work, is_half, rows_of
from modeld.engines.jit.network import CHANNELS_LAST
from modeld.engines.jit.sliceable import Sliceable

_MAX_TAPS, _MAX_FIRST_SIZE, _MAX_MULTIPLIER = 49, 5, 8  # of a depthwise convolution, whose threads hold every tap
_PLAIN_GEMM = {"alpha": 1, "beta": 1, "transA": 0}


def convolution(node: Node, tools: Tools) -> Held | None:
    match node.op, node.inputs:
        case "Conv", [Sliceable(shape=(1, _, _, _)) as x, np.ndarray() as weights]:
            bias = np.zeros(len(weights), np.float16)
        case "Conv", [Sliceable(shape=(1, _, _, _)) as x, np.ndarray() as weights, np.ndarray() as bias]:
            pass
        case _:
            return None
    if x.shape[1] % VECTOR or not is_half(x) or not (placed := _window(x.shape, weights.shape, node.attributes)):
        return None
    (window, shape), groups = placed, node.attributes.get("group", 1)
    rows, columns = shape[2] * shape[3], shape[1]
    if groups == 1:
        (buffer, matrix), tiled = (
            rows_of(x, CHANNELS_LAST),
            _tiled(weights.transpose(CHANNELS_LAST).reshape(columns, -1)),
        )
        result = Result(Work(Product(rows, columns, window, matrix), [buffer], tiled, tools))
        return applied("{} + {}", [Held.stored_as(result, shape, CHANNELS_LAST), bias.reshape(-1, 1, 1)], tools)
    if groups != window.channels or columns // groups not in (1, *range(2, _MAX_MULTIPLIER + 1, 2)):
        return None
    if math.prod(weights.shape[2:]) > _MAX_TAPS:
        return None
    taps = np.vstack([weights.reshape(columns, -1).T, bias])
    if shape != x.shape or not (work := _following_another(x, window, taps)):
        buffer, matrix = rows_of(x, CHANNELS_LAST)
        work = Work(Depthwise(rows, columns, window, matrix), [buffer], taps, tools)
    return Held.stored_as(Result(work), shape, CHANNELS_LAST)


def product(node: Node, tools: Tools) -> Held | None:
    match node.op, node.inputs:
        case "Gemm" | "MatMul", [Sliceable() as x, np.ndarray(ndim=2) as weights, *bias] if is_half(x):
            weights = weights if node.attributes.get("transB") else weights.T
        case _:
            return None
    rows, (columns, terms) = math.prod(x.shape[:-1]), weights.shape
    plain = all(node.attributes.get(key, usual) == usual for key, usual in _PLAIN_GEMM.items())
    if not plain or terms % VECTOR or terms != x.shape[-1]:
        return None
    buffer, matrix = rows_of(x)
    work = Work(Product(rows, columns, Window(1, rows, terms, rows), matrix), [buffer], _tiled(weights), tools)
    result = Held.stored_as(Result(work), (*x.shape[:-1], columns))
    return applied("{} + {}", [result, *bias], tools) if bias else result


def layer_norm(node: Node, tools: Tools) -> Held | None:
    match node.op, node.inputs:
        case "LayerNormalization", [Sliceable() as x, scale, *bias] if _is_last(node.attributes.get("axis", -1), x):
            normal = _normalised(x, node.attributes.get("epsilon", 1e-5), tools, centred=True)
            template = "{} * {} + {}" if bias else "{} * {}"
            return applied(template, [normal, scale, *bias], tools) if normal else None
    return None


def unit_length(node: Node, tools: Tools) -> Sliceable | None:
    """x / max(|x|, floor), one node at a time."""
    match node.op, node.inputs:
        case "ReduceL2", [Sliceable() as x, *given] if node.attributes.get("keepdims", 1):
            axes = np.ravel(node.attributes.get("axes", given))
            return Length((*x.shape[:-1], 1), node.generally, x) if len(axes) == 1 and _is_last(axes[0], x) else None
        case "Clip" | "Max", [Length() as length, np.ndarray(ndim=0) as floor]:
            return replace(length, read=node.generally, floor=max(length.floor, float(floor)))
        case "Expand", [Length() as length, np.ndarray() as shape] if tuple(shape) == length.vectors.shape:
            return replace(length, read=node.generally, shape=length.vectors.shape)
        case "Div", [Sliceable() as x, Length() as length] if x is length.vectors:
            return _normalised(x, length.floor**2, tools, centred=False)
    return None


def _is_last(axis: int, x: Sliceable) -> bool:
    return axis in (-1, len(x.shape) - 1)


def _normalised(x: Sliceable, epsilon: float, tools: Tools, *, centred: bool) -> Held | None:
    if x.shape[-1] % VECTOR or x.shape[-1] > MAX_NORM_COLUMNS or not is_half(x):
        return None
    buffer, matrix = rows_of(x)
    kernel = Norm(math.prod(x.shape[:-1]), x.shape[-1], centred, matrix)
    return Held.stored_as(Result(Work(kernel, [buffer], np.array([epsilon], np.float32), tools)), x.shape)


def _following_another(x: Sliceable, window: Window, taps: NDArray[Any]) -> Work | None:
    """One kernel for this depthwise convolution and for the one that makes its input, if both keep their size."""
    if not isinstance(x, Held) or not (first := x.open_result) or first.formula is not OWN:
        return None
    if not isinstance(kernel := first.work.kernel, Depthwise) or kernel.first_size:
        return None

    def centred(size: int) -> Window:
        return Window._make((*x.shape[2:], x.shape[1], x.shape[3], size, size, 1, 1, size // 2, size // 2, True))

    size, in_place = kernel.window.kernel_width, Held.stored_as(first, x.shape, CHANNELS_LAST)
    if (kernel.window, window) != (centred(size), centred(window.kernel_width)) or size > _MAX_FIRST_SIZE:
        return None
    if size % 2 == 0 or not np.array_equal(x.positions, in_place.positions):
        return None
    both = replace(kernel, window=window, first_size=size)
    return Work(both, first.work.inputs, np.vstack([taps, first.work.weights]), first.work.tools, first)


def _window(
    image: Sequence[int], weights: Sequence[int], attributes: Mapping[str, Any]
) -> tuple[Window, tuple[int, ...]] | None:
    """And the output's shape."""
    if attributes.get("auto_pad", "NOTSET") != "NOTSET" or set(attributes.get("dilations", [1])) != {1}:
        return None
    strides, pads, groups = (
        attributes.get("strides", (1, 1)),
        attributes.get("pads", (0,) * 4),
        attributes.get("group", 1),
    )
    height, width = ((image[2 + i] + pads[i] + pads[2 + i] - weights[2 + i]) // strides[i] + 1 for i in (0, 1))
    if weights[1] * groups != image[1] or weights[0] % groups or min(height, width) < 1:
        return None
    if (*weights[2:], *strides, *pads, groups) == (1, 1, 1, 1, 0, 0, 0, 0, 1):  # the same kernel as a matrix product's
        window = Window(1, height * width, image[1], height * width)
    else:
        window = Window._make((*image[2:], image[1], width, *weights[2:], *strides, *pads[:2], any(pads)))
    return window, (1, weights[0], height, width)


def _tiled(weights: NDArray[Any]) -> NDArray[Any]:
    """From a row for each output to the order in which product.cu reads them."""
    padded = np.pad(weights, ((0, -weights.shape[0] % 8), (0, -weights.shape[1] % 32)))
    return padded.reshape(len(padded) // 8, 8, -1, 32).swapaxes(1, 2)
