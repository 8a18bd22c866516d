"""The least network whose outputs depend on all of its inputs, for any layout. It compiles in seconds."""

import math

import numpy as np

from modeld.devtools.standin.builder import LATEST_OPSET, Builder, Gain
from modeld.devtools.standin.interface import BodyInputs, Value

_WIDTH = 32
_MAX_DENSE_INPUT, _ROW_WIDTH = 16384, 8
_USUAL_GAIN = 0.5  # below 1, so that whatever is fed back dies away
_GAINS: dict[str, Gain] = {
    "desire": 7,  # a few of its hundreds of elements are set
    "desire_pulse": 7,
    "lateral_control_params": np.array([0.03, 1], np.float32),  # tens of m/s, tenths of a second
    # A loop through few values has a peak gain of several times its mean.
    "prev_desired_curv": 0.15,
    "prev_desired_curvs": 0.15,
    "lat_planner_state": 0.15,
    "radar_tracks": 0.02,  # metres
    "calib": 5,  # radians
}


def tiny_body(b: Builder, inputs: BodyInputs) -> str:
    terms = [_seen(b, inputs)] if inputs.images else []
    terms += [_encoded(b, value, _GAINS.get(name, _USUAL_GAIN)) for name, value in sorted(inputs.others.items())]
    x, size = terms[0], inputs.graph.outputs.size
    for term in terms[1:]:
        x = b.op("Add", x, term)
    x = b.contiguous(_squashed(b, x)) if inputs.graph.big else _squashed(b, x)
    if inputs.images and "features_buffer" in inputs.others and inputs.graph.outputs.slices:
        # As in the real networks, features come from the images alone, so that the history has an end.
        hidden = inputs.graph.outputs.head("hidden_state")
        parts = (x, hidden.start), (_squashed(b, terms[0]), len(hidden)), (x, size - hidden.stop)
        y = b.op("Concat", *(b.linear(source, _WIDTH, length) for source, length in parts if length), axis=1)
    else:
        y = b.linear(x, _WIDTH, size)
    if "calib" in inputs.others:  # its heads are single values, whose relative error has no bound near zero
        y = b.op("Add", y, b.constant(np.resize([2.5, 2.5, -2.5], size)))
    return y


def _seen(b: Builder, inputs: BodyInputs) -> str:
    _, channels, rows, columns = inputs.image_shape
    stride = rows // 8
    x = b.conv(inputs.images, channels, 4, 3, stride=stride)
    x = b.gelu(x) if b.opset == LATEST_OPSET else b.op("Elu", x)
    if b.opset == 14:  # when squeeze-and-excite appeared in real files
        x = b.op("Mul", x, b.op("Sigmoid", b.op("GlobalAveragePool", x)))
    return b.linear(b.op("Flatten", x), 4 * 8 * columns // stride, _WIDTH)


def _encoded(b: Builder, value: Value, gain: Gain) -> str:
    x, size = value.name, math.prod(value.shape)
    if size > _MAX_DENSE_INPUT:  # narrowing each row first keeps the file small
        rows = value.shape[1]
        x, size = b.linear(b.reshape(x, rows, size // rows), size // rows, _ROW_WIDTH), rows * _ROW_WIDTH
    return b.linear(b.reshape(x, 1, size), size, _WIDTH, gain)


def _squashed(b: Builder, x: str) -> str:
    return b.op("Tanh", x) if b.opset == LATEST_OPSET else _bounded(b, x)


def _bounded(b: Builder, x: str) -> str:
    """Scales `x` down to a root mean square of at most 1, with the operators of files before opset 20."""
    first, second = b.split(x, 1, 2)
    x = b.op("Concat", b.op("Elu", first), second, axis=1)
    squares = b.op("Pow", b.op("Div", x, b.constant(math.sqrt(_WIDTH))), b.constant(2))
    total = b.op("ReduceSum", squares, axes=[1]) if b.opset < 13 else b.op("ReduceSum", squares, b.ints(1))
    norm = b.op("Sqrt", total)
    return b.op("Div", x, b.op("Clip", norm, min=1.0) if b.opset < 11 else b.op("Clip", norm, b.constant(1)))
