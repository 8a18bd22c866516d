import json
import math
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest

from modeld.engines.ort import OrtEngine
from modeld.models.graph import load_graph
from modeld.models.reader import read_contract
from modeld.models.standin import build_standin
from tests.support.data import reference
from tests.support.frames import steps

# The real stateful graph also has three Identity nodes.
REAL_NODES = {
    "Gemm": 82,
    "Relu": 64,
    "Conv": 60,
    "Add": 47,
    "Gelu": 20,
    "Mul": 19,
    "Slice": 11,
    "Reshape": 9,
    "MatMul": 8,
    "Concat": 8,
    "Cast": 7,
    "Transpose": 7,
    "Sigmoid": 4,
    "Unsqueeze": 4,
    "Div": 3,
    "Gather": 3,
    "Squeeze": 3,
    **dict.fromkeys(("LayerNormalization", "ReduceMean", "ReduceL2", "Clip", "Expand"), 2),
    **dict.fromkeys(("Sub", "Where", "Softmax", "ReduceMax", "GatherND"), 1),
}


def test_small_is_the_real_architecture(standin):
    model = onnx.load(standin("small"))
    onnx.checker.check_model(model, full_check=True)
    weights = sum(math.prod(x.dims) for x in model.graph.initializer if x.data_type == onnx.TensorProto.FLOAT16)
    assert weights == pytest.approx(30_003_201, rel=2e-4)
    assert Counter(node.op_type for node in model.graph.node) == REAL_NODES
    assert model.opset_import[0].version == 20


@pytest.mark.parametrize("kind", ["small", "tiny"])
@pytest.mark.parametrize("stateful", [True, False])
def test_the_interface_is_the_real_one(standin, kind, stateful):
    layouts = json.loads(reference("data/model-metadata.json").read_text())
    real = layouts["stateful"][0] if stateful else layouts["upstream"][-1]["networks"][0]
    (network,) = read_contract(standin(kind, stateful=stateful)).networks
    assert {spec.name: list(spec.shape) for spec in network.inputs} == real["input_shapes"]
    assert {spec.name: spec.dtype for spec in network.inputs} == real["input_dtypes"]
    assert network.heads == {
        name: range(2576)[slice(*at)] for name, at in real["output_slices"].items() if name != "pad"
    }


def test_every_activation_of_small_stays_alive_and_within_float16(standin):
    (network,) = read_contract(standin("small", stateful=False)).networks
    model, random = load_graph(network, float32=True), np.random.default_rng(0)
    names = [node.output[0] for node in model.graph.node if node.op_type in ("Relu", "Gelu")]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    feed = {
        spec.name: random.integers(0, 256, spec.shape, np.uint8)
        if spec.dtype == "uint8"
        else np.zeros(spec.shape, np.float32)
        for spec in network.inputs
    }
    for name, values in zip(
        names, onnxruntime.InferenceSession(model.SerializeToString()).run(names, feed), strict=True
    ):
        assert 0.05 < values.std() < 20, name
        assert (values > 0).mean() > 0.15, name


@pytest.mark.parametrize("kind", ["small", "tiny"])
def test_outputs_depend_on_image_history_and_desire(standin, kind):
    contract = read_contract(standin(kind))
    engine, given = OrtEngine(contract), list(steps(14))

    def last(sequence):
        engine.reset()
        return [engine.step(*step) for step in sequence][-1]

    def change(other, head):
        return np.linalg.norm((other - usual)[contract.heads[head]]) / np.linalg.norm(usual[contract.heads[head]])

    usual = last(given)
    other_image = last([*given[:-1], (*given[0][:2], given[-1][2])])
    assert min(change(other_image, head) for head in contract.heads) > 0.01
    assert change(last([given[0], (*given[2][:2], given[1][2]), *given[2:]]), "plan") > 0.001  # 12 steps ago
    given[3][2].desire[:] = 0
    assert change(last(given), "plan") > 0.01


def test_stateful_and_merged_are_the_same_network(standin):
    stateful, merged = (OrtEngine(read_contract(standin(stateful=choice))) for choice in (True, False))
    for step in steps(110):
        np.testing.assert_allclose(stateful.step(*step), merged.step(*step), atol=1e-5)


def test_the_seed_decides_the_weights():
    first, again, other = (build_standin("tiny", seed=seed).graph.SerializeToString() for seed in (1, 1, 2))
    assert first == again != other
