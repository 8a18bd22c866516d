"""The rewrites that leave a graph's inputs and outputs as they are. Each takes one node, and says whether it fired."""

import numpy as np
from onnx import NodeProto, TensorProto

from modeld.core.arrays import Floats
from modeld.engines.cpu.draft import Draft, become, is_op
from modeld.models.graph import attributes_of

_ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Relu", "Gelu", "Erf", "Sigmoid", "Tanh", "Cast", "Identity")


def repeat_channels(draft: Draft, conv: NodeProto) -> bool:
    """A convolution that makes several channels of each one becomes a depthwise one over repeated channels.

    onnxruntime has a fast kernel only for the second. For the first it runs a small matrix product for each channel.
    """
    if not is_op(conv, "Conv") or not (shape := draft.shapes.get(conv.input[1])):
        return False
    attributes, (channels, each, *_) = attributes_of(conv), shape
    if each != 1 or not 1 < (groups := attributes.get("group", 1)) < channels or channels % groups:
        return False
    sources = draft.constant(np.arange(groups, dtype=np.int64).repeat(channels // groups))
    repeated = draft.insert(conv, "Gather", [conv.input[0], sources], axis=1)
    become(conv, "Conv", [repeated, *conv.input[1:]], **attributes | {"group": channels})
    return True


def fold_input_scale(draft: Draft, conv: NodeProto) -> bool:
    """A scale for each channel goes into the weights of the convolution after it. A shift cannot: padding is zero."""
    if not is_op(conv, "Conv") or not (scaling := draft.private_maker(conv.input[0], "Div", "Mul")):
        return False
    value, factor = sorted(scaling.input, key=draft.constants.__contains__)
    weights, scale, shape = draft.weights(conv.input[1]), draft.weights(factor), draft.shapes.get(value)
    if weights is None or scale is None or not shape or shape != draft.shapes.get(conv.input[0]):
        return False
    scale = scale.reshape((1,) * (len(shape) - scale.ndim) + scale.shape)
    if scale.size != scale.shape[1] or shape[1] != weights.shape[1]:
        return False
    if scaling.op_type == "Div" and (factor != scaling.input[1] or not scale.all()):
        return False
    conv.input[:2] = value, draft.constant(weights / scale if scaling.op_type == "Div" else weights * scale)
    return True


def join_before_casting(draft: Draft, concat: NodeProto) -> bool:
    """Bytes are joined as bytes, which moves a quarter as much."""
    if not is_op(concat, "Concat"):
        return False
    casts = [cast for name in concat.input if (cast := draft.private_maker(name, "Cast"))]
    sources = [cast.input[0] for cast in casts if draft.types.get(cast.input[0]) == TensorProto.UINT8]
    if len(sources) != len(concat.input):
        return False
    become(
        concat, "Cast", [draft.insert(concat, "Concat", sources, **attributes_of(concat))], **attributes_of(casts[0])
    )
    return True


def merge_linear_layers(draft: Draft, first: NodeProto) -> bool:
    """A linear layer that only linear layers read is multiplied into them, if that leaves fewer weights to read."""
    if not _is_linear(draft, first) or (result := first.output[0]) in draft.outputs:
        return False
    seconds = draft.readers[result]
    if not all(_is_linear(draft, second) for second in seconds):
        return False
    width, inner = _linear_shape(draft, first)
    outer = sum(_linear_shape(draft, second)[1] for second in seconds)
    if width * outer >= inner * (width + outer):
        return False
    weights, bias = _linear(draft, first)
    for second in seconds:
        then, then_bias = _linear(draft, second)
        become(
            second, "Gemm", [first.input[0], draft.constant(weights @ then), draft.constant(bias @ then + then_bias)]
        )
    return True


def _is_linear(draft: Draft, node: NodeProto) -> bool:
    if not is_op(node, "Gemm") or not all(name in draft.constants for name in node.input[1:] if name):
        return False
    attributes = attributes_of(node)
    plain = attributes.get("alpha", 1) == attributes.get("beta", 1) == 1 and not attributes.get("transA")
    return plain and all(len(draft.shapes[name]) <= 1 for name in node.input[2:] if name)


def _linear_shape(draft: Draft, gemm: NodeProto) -> tuple[int, ...]:
    return draft.shapes[gemm.input[1]][:: -1 if attributes_of(gemm).get("transB") else 1]


def _linear(draft: Draft, gemm: NodeProto) -> tuple[Floats, Floats]:
    weights, *bias = (array for name in gemm.input[1:] if (array := draft.weights(name)) is not None)
    weights = weights.T if attributes_of(gemm).get("transB") else weights
    return weights, sum(bias, np.zeros(weights.shape[1], weights.dtype))


def select_early(draft: Draft, gather: NodeProto) -> bool:
    """Where one token of many is read, the layers before that treat each token alone compute only that one."""
    if not is_op(gather, "Gather") or not (shape := draft.shapes.get(gather.input[0])):
        return False
    index, axis = draft.constants.get(gather.input[1]), attributes_of(gather).get("axis", 0) % len(shape) - len(shape)
    if index is None or index.ndim or axis == -1 or shape[axis] == 1:
        return False
    region = {id(gather): gather}
    for node in reversed(draft.nodes):
        result = node.output[0]
        unshared = result not in draft.outputs and all(id(reader) in region for reader in draft.readers[result])
        if unshared and _is_tokenwise(draft, node) and _length(draft, result, axis) == shape[axis]:
            region[id(node)] = node
    layers = list(region.values())[:0:-1]
    if not any(is_op(node, "MatMul") for node in layers):
        return False

    position, narrowed = draft.constant(index.reshape(1)), {node.output[0]: node.output[0] for node in layers}
    for node in layers:
        for number, name in enumerate(node.input if is_op(node, *_ELEMENTWISE) else node.input[:1]):
            if name not in narrowed and _length(draft, name, axis) > 1:
                narrowed[name] = draft.insert(node, "Gather", [name, position], axis=len(draft.shapes[name]) + axis)
            node.input[number] = narrowed.get(name, name)
    for node in layers:
        del draft.shapes[node.output[0]]
    gather.input[1] = draft.constant(np.zeros_like(index))
    return True


def _length(draft: Draft, name: str, axis: int) -> int:
    """`axis` counts from the end, as broadcasting does."""
    return shape[axis] if len(shape := draft.shapes[name]) >= -axis else 1


def _is_tokenwise(draft: Draft, node: NodeProto) -> bool:
    """Whether it mixes values along the last axis at most."""
    if len(node.output) != 1 or not all(name in draft.shapes for name in (*node.input, *node.output)):
        return False
    ranks = [len(draft.shapes[name]) for name in node.input]
    if is_op(node, "MatMul"):
        return ranks[1] == 2 and node.input[1] in draft.constants
    if is_op(node, "LayerNormalization"):
        return attributes_of(node).get("axis", -1) in (-1, ranks[0] - 1) and max(ranks[1:]) <= 1
    return is_op(node, *_ELEMENTWISE)


PATTERNS = repeat_channels, fold_input_scale, join_before_casting, merge_linear_layers, select_early


def apply_patterns(draft: Draft) -> list[str]:
    """Returns the name of a pattern for each time that it fired."""
    fired = []
    for pattern in PATTERNS:
        for node in list(draft.nodes):
            if node.output[0] in draft.makers and pattern(draft, node):
                fired.append(pattern.__name__)
                draft.tidy()
    return fired
