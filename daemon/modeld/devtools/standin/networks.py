"""The bodies of the three stand-ins: tiny for tests, and small and big with the layers of openpilot's networks."""

import math

import numpy as np

from modeld.devtools.standin.builder import LATEST_OPSET, RECTIFIED_GAIN, SLICES, BodyInputs, Builder, Gain, Value

_TINY_WIDTH = 32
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
    """The smallest network whose outputs depend on all of its inputs, for any layout. It compiles in seconds."""
    terms = [_image_features(b, inputs)] if inputs.images else []
    terms += [_encoded(b, value, _GAINS.get(name, _USUAL_GAIN)) for name, value in sorted(inputs.others.items())]
    x, size = terms[0], inputs.graph.outputs.size
    for term in terms[1:]:
        x = b.op("Add", x, term)
    x = b.contiguous(_squashed(b, x)) if inputs.graph.big else _squashed(b, x)
    if inputs.images and "features_buffer" in inputs.others and inputs.graph.outputs.slices:
        # As in the real networks, features come from the images alone, so that the history has an end.
        hidden = inputs.graph.outputs.head("hidden_state")
        parts = (x, hidden.start), (_squashed(b, terms[0]), len(hidden)), (x, size - hidden.stop)
        y = b.op("Concat", *(b.linear(source, _TINY_WIDTH, length) for source, length in parts if length), axis=1)
    else:
        y = b.linear(x, _TINY_WIDTH, size)
    if "calib" in inputs.others:  # its heads are single values, whose relative error has no bound near zero
        y = b.op("Add", y, b.constant(np.resize([2.5, 2.5, -2.5], size)))
    return y


def _image_features(b: Builder, inputs: BodyInputs) -> str:
    _, channels, rows, columns = inputs.image_shape
    stride = rows // 8
    x = b.conv(inputs.images, channels, 4, 3, stride=stride)
    x = b.gelu(x) if b.opset == LATEST_OPSET else b.op("Elu", x)
    if b.opset == 14:  # when squeeze-and-excite appeared in real files
        x = b.op("Mul", x, b.op("Sigmoid", b.op("GlobalAveragePool", x)))
    return b.linear(b.op("Flatten", x), 4 * 8 * columns // stride, _TINY_WIDTH)


def _encoded(b: Builder, value: Value, gain: Gain) -> str:
    x, size = value.name, math.prod(value.shape)
    if size > _MAX_DENSE_INPUT:  # narrowing each row first keeps the file small
        rows = value.shape[1]
        x, size = b.linear(b.reshape(x, rows, size // rows), size // rows, _ROW_WIDTH), rows * _ROW_WIDTH
    return b.linear(b.reshape(x, 1, size), size, _TINY_WIDTH, gain)


def _squashed(b: Builder, x: str) -> str:
    return b.op("Tanh", x) if b.opset == LATEST_OPSET else _bounded(b, x)


def _bounded(b: Builder, x: str) -> str:
    """Scales `x` down to a root mean square of at most 1, with the operators of files before opset 20."""
    first, second = b.split(x, 1, 2)
    x = b.op("Concat", b.op("Elu", first), second, axis=1)
    squares = b.op("Pow", b.op("Div", x, b.constant(math.sqrt(_TINY_WIDTH))), b.constant(2))
    total = b.op("ReduceSum", squares, axes=[1]) if b.opset < 13 else b.op("ReduceSum", squares, b.ints(1))
    norm = b.op("Sqrt", total)
    return b.op("Div", x, b.op("Clip", norm, min=1.0) if b.opset < 11 else b.op("Clip", norm, b.constant(1)))


_SMALL_STAGES = ((64, 2), (128, 2), (256, 6), (512, 2))  # width, depth
_SMALL_WIDTH = _FEATURES = 512
_HEAD_SIZES = {name: at.stop - at.start for name, at in SLICES.items()}
_SMALL_TOKENS, _SMALL_ATTENTION_HEADS = 9, 8
_UNIT_VECTOR_GAIN = math.sqrt(_SMALL_WIDTH)  # lifts an L2-normalised vector back to elements of about 1
_SMALL_BRANCH_GAIN = 0.5  # keeps a chain of residual blocks from growing


def small_body(b: Builder, inputs: BodyInputs) -> str:
    """openpilot's standard network of 2026: a FastViT trunk, three branches and a one-layer transformer."""
    trunk = _small_trunk(b, inputs.images)

    def branch(blocks: int) -> str:
        return _residuals(b, b.op("Relu", b.linear(trunk, 2048, _SMALL_WIDTH, RECTIFIED_GAIN)), blocks)

    def bottleneck() -> str:
        x = b.linear(branch(2), _SMALL_WIDTH, _FEATURES)
        norm = b.op("Clip", b.op("ReduceL2", x, b.ints(1)), b.constant(1e-4))
        return b.op("Div", x, b.op("Expand", norm, b.ints(1, _FEATURES)))

    scene = _residuals(b, bottleneck(), 2, _UNIT_VECTOR_GAIN)
    heads = _heads(b, scene, lead=64, lead_prob=16, lane_lines_prob=16, road_edges=32, lane_lines=64)
    heads |= _heads(b, branch(4), meta=64, desire_pred=32, pose=32, road_transform=32, wide_from_device_euler=32)
    heads["hidden_state"] = bottleneck()
    vision = b.op("Concat", *(heads[name] for name in _HEAD_SIZES if name in heads), axis=1)

    hidden = b.slice(vision, 1, SLICES["hidden_state"].start, SLICES["hidden_state"].stop)
    features = b.op("Concat", inputs.others["features_buffer"].name, b.reshape(hidden, 1, 1, _FEATURES), axis=1)
    policy = _heads(b, _residuals(b, _small_policy(b, features, inputs), 2), plan=256, desire_state=32)
    return b.op("Concat", vision, b.op("Concat", *policy.values(), b.constant([[0, 0]]), axis=1), axis=1)


def _small_trunk(b: Builder, x: str) -> str:
    x = b.gelu(b.conv(x, 24, 64, 3, stride=2, gain=RECTIFIED_GAIN))
    x = b.gelu(b.conv(x, 64, 64, 3, stride=2, groups=64, gain=RECTIFIED_GAIN))
    x = b.gelu(b.conv(x, 64, 64, gain=RECTIFIED_GAIN))
    for stage, (width, depth) in enumerate(_SMALL_STAGES):
        if stage:
            x = b.conv(x, width // 2, width, 7, stride=2, groups=width // 2)
            x = b.gelu(b.conv(x, width, width, gain=RECTIFIED_GAIN))
        for _ in range(depth):
            x = b.conv(x, width, width, 3, groups=width)
            y = b.gelu(b.conv(b.conv(x, width, width, 7, groups=width), width, 3 * width, gain=RECTIFIED_GAIN))
            x = b.op(
                "Add", x, b.op("Mul", b.conv(y, 3 * width, width), b.random((width, 1, 1), 0.1, _SMALL_BRANCH_GAIN))
            )

    x = b.conv(x, 512, 1024, 3, groups=512, gain=2)
    squeezed = b.op("Relu", b.conv(b.op("ReduceMean", x, b.ints(2, 3)), 1024, 64))
    x = b.gelu(b.op("Mul", x, b.op("Sigmoid", b.conv(squeezed, 64, 1024))))
    return b.linear(b.reshape(b.op("ReduceMean", x, b.ints(2, 3)), 1, 1024), 1024, 2048, RECTIFIED_GAIN)


def _residual(b: Builder, x: str, width: int, inner: int, gain: float = 1.0) -> str:
    y = b.op("Relu", b.linear(x, width, inner, RECTIFIED_GAIN * gain))
    return b.op("Relu", b.op("Add", x, b.linear(y, inner, width, _SMALL_BRANCH_GAIN)))


def _residuals(b: Builder, x: str, blocks: int, first_gain: float = 1.0) -> str:
    for block in range(blocks):
        x = _residual(b, x, _SMALL_WIDTH, 2 * _SMALL_WIDTH, 1.0 if block else first_gain)
    return x


def _heads(b: Builder, x: str, **widths: int) -> dict[str, str]:
    def head(name: str, width: int) -> str:
        y = _residual(b, b.op("Relu", b.linear(x, _SMALL_WIDTH, width, RECTIFIED_GAIN)), width, width)
        y = b.linear(y, width, _HEAD_SIZES[name])
        return b.op("Mul", y, b.random([_HEAD_SIZES[name]], 0.1, 1.0)) if name in ("lead", "plan") else y

    return {name: head(name, width) for name, width in widths.items()}


def _small_policy(b: Builder, features: str, inputs: BodyInputs) -> str:
    desire, traffic_convention = (inputs.others[name].name for name in ("desire_pulse", "traffic_convention"))

    def encoded(x: str, size: int, gain: float) -> str:
        return b.op(
            "Unsqueeze", b.linear(b.silu(b.linear(x, size, _SMALL_WIDTH, gain)), _SMALL_WIDTH, _SMALL_WIDTH), b.ints(1)
        )

    newest = b.constant([[slot] for slot in range(25 - _SMALL_TOKENS, 25)], "int64")
    x = b.op("Transpose", b.op("GatherND", b.op("Transpose", features, perm=[1, 0, 2]), newest), perm=[1, 0, 2])
    x = b.token_linear(
        b.silu(b.token_linear(x, _FEATURES, _SMALL_WIDTH, _UNIT_VECTOR_GAIN)),
        _SMALL_WIDTH,
        _SMALL_WIDTH,
        RECTIFIED_GAIN,
    )
    x = b.op("Add", x, b.random((1, _SMALL_TOKENS, _SMALL_WIDTH), 0.2))
    x = b.op("Add", x, encoded(b.reshape(desire, 1, 200), 200, 7))  # one element of 200 is set, at most a few
    x = b.op("Add", x, encoded(traffic_convention, 2, 0.7))

    x = b.op("Add", x, _small_attention(b, b.layer_norm(x, _SMALL_WIDTH)))
    y = b.gelu(b.token_linear(b.layer_norm(x, _SMALL_WIDTH), _SMALL_WIDTH, 4 * _SMALL_WIDTH))
    return b.select(b.op("Add", x, b.token_linear(y, 4 * _SMALL_WIDTH, _SMALL_WIDTH)), 1, -1)


def _small_attention(b: Builder, x: str) -> str:
    depth = _SMALL_WIDTH // _SMALL_ATTENTION_HEADS
    packed = b.reshape(
        b.token_linear(x, _SMALL_WIDTH, 3 * _SMALL_WIDTH), 1, _SMALL_TOKENS, 3, _SMALL_ATTENTION_HEADS, depth
    )
    packed = b.op("Transpose", packed, perm=[2, 0, 3, 1, 4])
    query, key, value = (b.op("Squeeze", b.slice(packed, 0, part, part + 1), b.ints(0)) for part in range(3))
    scores = b.op("Mul", b.op("MatMul", query, b.op("Transpose", key, perm=[0, 1, 3, 2])), b.constant(depth**-0.5))
    future = b.constant(np.triu(np.ones((1, 1, _SMALL_TOKENS, _SMALL_TOKENS)), 1), "bool")
    weights = b.op("Softmax", b.op("Where", future, b.constant(-np.inf), scores), axis=-1)
    mixed = b.op("Transpose", b.op("MatMul", weights, value), perm=[0, 2, 1, 3])
    return b.token_linear(b.reshape(mixed, 1, _SMALL_TOKENS, _SMALL_WIDTH), _SMALL_WIDTH, _SMALL_WIDTH)


_BIG_STAGES = ((256, 3), (512, 3), (1024, 27), (2048, 3))  # width, depth
_BIG_WIDTH, _BIG_ATTENTION_HEADS, _LAYERS = 512, 8, 4
_STEPS, _FRAME_TOKENS = 9, 32
_BIG_TOKENS = _STEPS * _FRAME_TOKENS
_HEAD_WIDTH = 704  # not published; this one gives the real file's size
_BIG_BRANCH_GAIN = 0.3  # keeps a chain of 27 residual blocks from growing
_BRANCHES = (("plan", "lead", "lead_prob", "desire_state"), ("action",))  # the other heads see only this frame


def big_body(b: Builder, inputs: BodyInputs) -> str:
    """openpilot's big network of late 2026: a ConvNeXt-XLarge trunk and two four-layer transformers."""
    frame, outputs = b.contiguous(_big_trunk(b, inputs.images)), inputs.graph.outputs
    tokens = _newest_tokens(b, frame, inputs)
    sources = dict.fromkeys(outputs.slices, b.op("ReduceMean", frame, b.ints(1), keepdims=0))
    for names in _BRANCHES:
        sources |= dict.fromkeys(names, _big_policy(b, tokens, inputs))

    def head(name: str) -> str:
        size, x = len(outputs.head(name)), sources[name]
        if name == "hidden_state":
            return b.reshape(frame, 1, size)
        if name == "pad":
            return b.constant([[0] * size])
        y = b.gelu(b.linear(b.layer_norm(x, _BIG_WIDTH), _BIG_WIDTH, _HEAD_WIDTH, RECTIFIED_GAIN))
        return b.linear(b.op("Add", x, b.linear(y, _HEAD_WIDTH, _BIG_WIDTH)), _BIG_WIDTH, size, 0.7)

    return b.op("Concat", *map(head, outputs.slices), axis=1)


def _big_trunk(b: Builder, x: str) -> str:
    """The (1, 32, 512) tokens of this frame."""

    def channels_last(x: str) -> str:
        return b.op("Transpose", x, perm=[0, 2, 3, 1])

    def channels_first(x: str) -> str:
        return b.op("Transpose", x, perm=[0, 3, 1, 2])

    def norm(x: str, width: int) -> str:
        return channels_first(b.layer_norm(channels_last(x), width))

    x = norm(b.conv(x, 24, 256, 4, stride=4), 256)
    for stage, (width, depth) in enumerate(_BIG_STAGES):
        if stage:
            x = b.conv(norm(x, width // 2), width // 2, width, 2, stride=2)
        for _ in range(depth):
            y = b.layer_norm(channels_last(b.conv(x, width, width, 7, groups=width)), width)
            y = b.token_linear(b.op("Gelu", b.token_linear(y, width, 4 * width, RECTIFIED_GAIN)), 4 * width, width)
            x = b.op("Add", channels_first(b.op("Mul", y, b.random([width], 0.05, _BIG_BRANCH_GAIN))), x)
    x = b.reshape(b.conv(norm(x, 2048), 2048, _BIG_WIDTH), 1, _BIG_WIDTH, _FRAME_TOKENS)
    return b.op("Transpose", x, perm=[0, 2, 1])


def _newest_tokens(b: Builder, frame: str, inputs: BodyInputs) -> str:
    features, (_, rows, *_) = inputs.others["features_buffer"]
    steps = b.op("Concat", b.reshape(features, rows, _FRAME_TOKENS, _BIG_WIDTH), frame, axis=0)
    newest = b.constant([[step] for step in range(rows + 1 - _STEPS, rows + 1)], "int64")
    return b.reshape(b.op("GatherND", steps, newest), 1, _BIG_TOKENS, _BIG_WIDTH)


def _big_policy(b: Builder, x: str, inputs: BodyInputs) -> str:
    def mlp(x: str) -> str:
        y = b.gelu(b.token_linear(b.layer_norm(x, _BIG_WIDTH), _BIG_WIDTH, 2 * _BIG_WIDTH, RECTIFIED_GAIN))
        return b.op("Add", x, b.token_linear(y, 2 * _BIG_WIDTH, _BIG_WIDTH, _BIG_BRANCH_GAIN))

    x = b.op("Add", mlp(mlp(x)), b.random((1, _BIG_TOKENS, _BIG_WIDTH), 0.2))
    for name, gain in (("desire_pulse", 7), ("traffic_convention", 0.7), ("action_t", 1)):
        value, shape = inputs.others[name]
        size = math.prod(shape)
        y = b.linear(b.silu(b.linear(b.reshape(value, 1, size), size, _BIG_WIDTH, gain)), _BIG_WIDTH, _BIG_WIDTH)
        x = b.op("Add", x, b.op("Unsqueeze", y, b.ints(1)))
    step = np.arange(_BIG_TOKENS) // _FRAME_TOKENS
    visible = b.constant(step[:, None] >= step, "bool")
    for _ in range(_LAYERS):
        x = mlp(b.op("Add", x, _big_attention(b, b.layer_norm(x, _BIG_WIDTH), visible)))
    return b.select(x, 1, -1)


def _big_attention(b: Builder, x: str, visible: str) -> str:
    depth = _BIG_WIDTH // _BIG_ATTENTION_HEADS
    packed = b.reshape(b.token_linear(x, _BIG_WIDTH, 3 * _BIG_WIDTH), 1, _BIG_TOKENS, 3, _BIG_ATTENTION_HEADS, depth)
    parts = b.split(b.op("Transpose", packed, perm=[2, 0, 3, 1, 4]), 0, 3)
    query, key, value = (b.op("Squeeze", part, b.ints(0)) for part in parts)
    key = b.op("Transpose", b.layer_norm(key, depth), perm=[0, 1, 3, 2])
    scores = b.op("Mul", b.op("MatMul", b.layer_norm(query, depth), key), b.constant(depth**-0.5))
    weights = b.op("Softmax", b.op("Where", b.op("Not", visible), b.constant(-np.inf), scores), axis=-1)
    mixed = b.op("Transpose", b.op("MatMul", weights, value), perm=[0, 2, 1, 3])
    return b.token_linear(b.reshape(mixed, 1, _BIG_TOKENS, _BIG_WIDTH), _BIG_WIDTH, _BIG_WIDTH, 0.7)
