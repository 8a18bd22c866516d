"""ONNX's operators, as far as driving models use them, in the forms that torch.compile does best with."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Ints = Sequence[int]

STATIC_ARGUMENTS = ("Clip", "Expand", "ReduceL2", "ReduceMax", "ReduceMean", "Reshape", "Slice", "Squeeze", "Unsqueeze")
"""These take all inputs but the first as Python numbers."""


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Of one row it is a reduction, which becomes one kernel with its bias, residual and activation."""
    if x.numel() > x.shape[-1]:
        return F.linear(x, weight, bias)
    y = (x[..., None, :].float() * weight.float()).sum(-1)
    return (y if bias is None else y + bias).to(x.dtype)


def attention(q: Tensor, k_transposed: Tensor, v: Tensor, bias: Tensor | None = None, *, scale: float) -> Tensor:
    """It is causal unless a bias is given."""
    return F.scaled_dot_product_attention(q, k_transposed.mT, v, bias, is_causal=bias is None, scale=scale)


def conv(x: Tensor, weight: Tensor, bias: Tensor | None, *, stride: int, pad: int, groups: int, cudnn: bool) -> Tensor:
    if weight.shape[2:] == (1, 1) and (stride, pad, groups) == (1, 0, 1):
        return linear(x.permute(0, 2, 3, 1), weight.flatten(1), bias).permute(0, 3, 1, 2)
    if groups == x.shape[1] and bias is not None and not cudnn:
        return _depthwise(x.permute(0, 2, 3, 1).contiguous(), weight, bias, stride, pad).permute(0, 3, 1, 2)
    return F.conv2d(x.contiguous(memory_format=torch.channels_last), weight, bias, stride, pad, 1, groups)


def _depthwise(x: Tensor, weight: Tensor, bias: Tensor, stride: int, pad: int) -> Tensor:
    """As a reduction it is one kernel with its bias. cuDNN needs a second one for that."""
    channels, (rows, columns) = x.shape[-1], weight.shape[2:]
    if rows > 3:
        x = x.as_strided(x.shape, x.stride())  # Inductor then stores it, and does not compute it for each tap
    patches = F.pad(x, (0, 0, pad, pad, pad, pad)).unfold(1, rows, stride).unfold(2, columns, stride)
    y = (patches[..., None, :, :].float() * weight.reshape(channels, -1, rows, columns).float()).sum((-2, -1))
    return (y + bias.view(channels, -1)).to(x.dtype).flatten(3)


def _gemm(x: Tensor, weight: Tensor, bias: Tensor | None = None, transB: int = 0, **others: float) -> Tensor:
    if others.get("transA") or (others.get("alpha", 1), others.get("beta", 1)) != (1, 1):
        raise ValueError(f"it has {others}")
    return linear(x, weight if transB else weight.T, bias)


def _slice(x: Tensor, starts: Ints, stops: Ints, axes: Ints | None = None, steps: Ints | None = None) -> Tensor:
    cuts = [slice(None)] * x.ndim
    for i, axis in enumerate(axes or range(len(starts))):
        cuts[axis] = slice(starts[i], min(stops[i], x.shape[axis]), steps[i] if steps else 1)
    return x[tuple(cuts)]


def _gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    return x[(slice(None),) * (axis % x.ndim) + (indices,)]


def _unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


def _reshape(x: Tensor, shape: Ints, allowzero: int = 0) -> Tensor:
    return x.reshape([size or x.shape[axis] for axis, size in enumerate(shape)])


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None = None, epsilon: float = 1e-5, **_: int) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias, epsilon)


def _divide(x: Tensor, y: Tensor) -> Tensor:
    return x / y if x.is_floating_point() else x.div(y, rounding_mode="trunc")


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduce(x: Tensor, axes: Ints, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        return function(x, dim=axes, keepdim=bool(keepdims))

    return reduce


OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Cast": lambda x, to, **_: x.to(to),
    "Clip": lambda x, low=None, high=None: x.clamp(low, high),
    "Concat": lambda *xs, axis: torch.cat(xs, axis),
    "Div": _divide,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape)),
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Gather": _gather,
    "GatherND": lambda x, indices, batch_dims=0: x[indices.unbind(-1)],
    "Gelu": lambda x, approximate="none": F.gelu(x, approximate=approximate),
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: x.mean((2, 3), keepdim=True),
    "Identity": lambda x: x,
    "LayerNormalization": _layer_norm,
    "MatMul": operator.matmul,
    "Mod": lambda x, y, fmod=0: x.fmod(y) if fmod else x % y,
    "Mul": operator.mul,
    "Not": torch.logical_not,
    "ReduceL2": _reduction(torch.linalg.vector_norm),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMean": _reduction(torch.mean),
    "Relu": torch.relu,
    "Reshape": _reshape,
    "Sigmoid": torch.sigmoid,
    "Slice": _slice,
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Squeeze": lambda x, axes: x.squeeze(axes),
    "Sub": operator.sub,
    "Tanh": torch.tanh,
    "Transpose": lambda x, perm: x.permute(perm),
    "Unsqueeze": _unsqueeze,
    "Where": torch.where,
}
