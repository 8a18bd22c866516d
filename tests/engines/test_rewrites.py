"""Each rewrite for onnxruntime fires on its pattern and on no near miss, and leaves the outputs as they were."""

import numpy as np
import onnx
import pytest

from modeld.core.synthetic import head_errors, synthetic_steps
from modeld.core.warp import Warp
from modeld.devtools.standin.builder import Builder
from modeld.engines.ort import engine as ort
from modeld.engines.ort.engine import OrtEngine, open_session
from modeld.engines.ort.rewrites import EditableGraph, apply_patterns, unqueue_images
from modeld.models.families import TensorSpec
from modeld.models.graph import LoadedGraph, load_graph
from modeld.models.reader import read_contract
from tests.engines.test_families import ONE_OF_EACH
from tests.engines.test_operators import OPSETS, SHAPE, medley
from tests.support.echo import echo_model
from tests.support.frames import steps

PICTURE, ROW, TOKENS = (
    TensorSpec((1, 4, 6, 6), "float16"),
    TensorSpec((1, 8), "float16"),
    TensorSpec((1, 5, 8), "float16"),
)
BYTES = TensorSpec((1, 2, 3), "uint8")


def fired_on(make, x):
    """The patterns that fire, once the outputs have proved to be the same."""
    fired = apply_patterns(editable := EditableGraph(LoadedGraph(make(), {})))
    (ours,), (plain,) = (
        open_session(form).run(None, {"x": x}) for form in (editable.finished(), LoadedGraph(make(), {}))
    )
    assert (ours.shape, plain.std() > 0) == (plain.shape, True)
    np.testing.assert_allclose(ours, plain, rtol=1e-5, atol=1e-5)
    return fired


def scaled(op, shape, *, first=False, groups=1):
    def body(b):
        operands = "x", b.random(shape, 0.1, 2)
        return b.conv(b.op(op, *operands[:: -1 if first else 1]), 4, 4, 3, groups=groups)

    return body


def scaled_and_shared(b):
    return b.op("Add", y := b.op("Mul", "x", b.constant(3)), b.conv(y, 4, 4))


def fork(b, inner, *outers):
    y = b.linear("x", 8, inner)
    return y, [b.linear(y, inner, outer) for outer in outers]


def shared_fork(b):
    y, (z,) = fork(b, 32, 4)
    return b.op("Concat", y, z, axis=1)


def feed_forward(b, x):
    y = b.gelu(b.token_linear(b.layer_norm(x, 8), 8, 16))
    return b.op("Add", b.op("Add", x, b.random((5, 8), 1)), b.token_linear(y, 16, 8))


def last_and_mean(b):
    y = feed_forward(b, "x")
    return b.op("Add", b.select(y, 1, -1), b.op("ReduceMean", y, b.ints(1), keepdims=0))


def across_tokens(b):
    scale = b.random((5, 8), 0.1, 1)
    return b.select(b.op("LayerNormalization", b.token_linear("x", 8, 8), scale, axis=1), 1, 2)


def joined(b, other):
    return b.op("Concat", b.cast("x", "float16"), b.cast(other, "float16"), axis=1)


CASES = {
    "two of each channel": (PICTURE, lambda b: b.conv("x", 4, 8, 3, stride=2, groups=4), "repeat_channels"),
    "three of each channel": (PICTURE, lambda b: b.conv("x", 4, 12, 7, groups=4), "repeat_channels"),
    "already depthwise": (PICTURE, lambda b: b.conv("x", 4, 4, 3, groups=4), None),
    "groups of two": (PICTURE, lambda b: b.conv("x", 4, 8, 3, groups=2), None),
    "divided by channel": (PICTURE, scaled("Div", (1, 4, 1, 1)), "fold_input_scale"),
    "multiplied by channel": (PICTURE, scaled("Mul", (4, 1, 1), first=True), "fold_input_scale"),
    "multiplied by one number": (PICTURE, scaled("Mul", (1,)), "fold_input_scale"),
    "multiplied by column": (PICTURE, scaled("Mul", (6,)), None),
    "the divisor": (PICTURE, scaled("Div", (4, 1, 1), first=True), None),
    "shifted": (PICTURE, scaled("Sub", (4, 1, 1)), None),
    "scaled before groups": (PICTURE, scaled("Mul", (4, 1, 1), groups=2), None),
    "scaled for another too": (PICTURE, scaled_and_shared, None),
    "bytes": (BYTES, lambda b: joined(b, b.slice("x", 1, 1)), "join_before_casting"),
    "bytes and floats": (BYTES, lambda b: joined(b, b.op("Neg", b.cast("x", "float32"))), None),
    "a wide layer": (ROW, lambda b: b.op("Concat", *fork(b, 32, 4, 6)[1], axis=1), "merge_linear_layers"),
    "a bottleneck": (ROW, lambda b: fork(b, 2, 8)[1][0], None),
    "a layer that is also read": (ROW, shared_fork, None),
    "the last token": (TOKENS, lambda b: b.select(feed_forward(b, "x"), 1, -1), "select_early"),
    "a middle token": (
        TOKENS,
        lambda b: b.select(feed_forward(b, b.op("Softmax", "x", axis=1)), -2, 2),
        "select_early",
    ),
    "one feature": (TOKENS, lambda b: b.select(feed_forward(b, "x"), 2, 0), None),
    "all tokens too": (TOKENS, last_and_mean, None),
    "normalised across tokens": (TOKENS, across_tokens, None),
}


@pytest.mark.parametrize("case", CASES)
def test_a_pattern(case):
    port, body, expected = CASES[case]

    def make():
        b = Builder(0)
        b.op("Identity", body(b), output="y")
        model = b.model({"x": port}, {}, {})
        model.graph.output.append(onnx.helper.make_empty_tensor_value_info("y"))
        return model

    x = np.random.default_rng(0).uniform(1, 5, port.shape).astype(port.dtype.replace("16", "32"))
    assert fired_on(make, x) == ([expected] if expected else [])


@pytest.mark.parametrize("opset", OPSETS)
def test_every_operator_of_real_files_comes_through(opset):
    assert fired_on(lambda: medley(opset), np.random.default_rng(0).standard_normal(SHAPE, np.float32)) == []


def queued(path, pick, size):
    inputs = {"new_img": TensorSpec((2, 6, 4, 8), "uint8"), "state_q": TensorSpec((3, 2, 6, 4, 8), "uint8")}

    def heads(b):
        newest = b.op("Unsqueeze", "new_img", b.ints(0))
        frames = b.op("Concat", b.slice("state_q", 0, 1), newest, axis=0, output="next_state_q")
        return {"seen": (b.cast(pick(b, frames), "float32"), size)}

    return read_contract(echo_model(path, inputs, heads, extra_outputs={"next_state_q": inputs["state_q"]}))


@pytest.mark.parametrize(
    ("pick", "size", "ages"),
    [
        (lambda b, frames: b.slice(frames, 0, 0, step=2), 768, [0, 0, 2, 2]),
        (lambda b, frames: b.op("Transpose", frames, perm=[1, 0, 2, 3, 4]), 1152, [0, 0, 1, 1, 2, 2]),
        (lambda b, _: b.select(b.select("state_q", 0, 0), 0, 1), 192, [3]),
        (lambda b, frames: b.slice(frames, 3, 2), 576, None),
        (lambda b, frames: b.op("Transpose", frames, perm=[0, 1, 2, 4, 3]), 1152, None),
        (lambda b, _: "state_q", 1152, None),
    ],
    ids=["every other", "by camera", "the oldest wide one", "cropped", "turned", "read whole"],
)
def test_an_image_queue(tmp_path, caplog, pick, size, ages):
    (network,) = (contract := queued(tmp_path / "queued.onnx", pick, size)).networks
    fed = unqueue_images(EditableGraph(load_graph(network)), network, open_session)
    assert [spec.depth for spec in fed.inputs] == ages if ages else fed is network
    ours, plain = OrtEngine(contract, rewritten=True), OrtEngine(contract)
    for number, step in enumerate(steps(9)):
        for engine in (ours, plain):
            if number == 5:
                engine.reset()
            engine.skip(*step)
        np.testing.assert_array_equal(ours.step(*step), plain.step(*step))
    assert not caplog.text


def worst_error(contract, count):
    ours, plain = OrtEngine(contract, rewritten=True), OrtEngine(contract)
    outputs = [(ours.step(*step), plain.step(*step)) for step in synthetic_steps(contract.view, [(482, 302)], count)]
    return max(head_errors(*np.array(outputs).swapaxes(0, 1), contract.heads).values())


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_each_family_agrees_with_its_plain_graph(layout, name, caplog):
    assert worst_error(read_contract(layout(name)), 7) < 1e-5
    assert not caplog.text


def test_every_rewrite_fires_on_the_real_architecture(standin, long):
    (network,) = (contract := read_contract(standin("small"))).networks
    assert len(set(apply_patterns(editable := EditableGraph(load_graph(network))))) == 5
    assert "state_img_q" not in [spec.name for spec in unqueue_images(editable, network, open_session).inputs]
    assert worst_error(contract, 150 if long else 6) < 1e-5


def test_a_graph_that_cannot_be_rewritten_runs_as_it_is(standin, monkeypatch, caplog):
    monkeypatch.setattr(ort, "apply_patterns", lambda _: {}["surprise"])
    assert worst_error(read_contract(standin()), 2) == 0
    assert "since rewriting it failed: 'surprise'" in caplog.text


def test_a_limbered_step_does_not_wait_for_new_offsets(standin, monkeypatch):
    contract, step = read_contract(standin()), next(steps(1))
    ours, plain = OrtEngine(contract), OrtEngine(contract)
    ours.step(*step), plain.step(*step)
    step[2].warps[:, 0, 2] += 30
    expected = plain.step(*step)
    ours.prepare_launch()
    monkeypatch.delattr(Warp, "_locate")
    np.testing.assert_array_equal(ours.step(*step), expected)
