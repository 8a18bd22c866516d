"""The operators of real files, in the forms that each of their opsets has. The stand-ins use only some of them."""

import json

import numpy as np
import onnx
import pytest

from modeld.devtools.standin.builder import Builder
from modeld.engines.ort.engine import open_session
from modeld.engines.tinygrad.engine import upload
from modeld.engines.tinygrad.internals import default_device
from modeld.engines.tinygrad.network import OnnxGraph, Sliceable
from modeld.models.families import TensorSpec
from modeld.models.graph import LoadedGraph
from tests.support.data import reference

OPSETS, SHAPE = (10, 14, 17, 20), (1, 2, 3, 4)


def medley(opset):
    b = Builder(0, opset)

    def along(op, x, axis, *, since):
        """Axes were an attribute, and became an input."""
        return b.op(op, x, b.ints(axis)) if opset >= since else b.op(op, x, axes=[axis])

    centred = b.op("Sub", "x", along("ReduceMean", "x", -1, since=18))
    spread = b.op("Sqrt", along("ReduceSum", b.op("Pow", centred, b.constant(2)), -1, since=13))
    if opset >= 11:
        floored = b.op("Clip", spread, b.constant(1.5), "")
        unequal = b.op("Split", "x", b.ints(1, 3), axis=-1)
    else:
        floored = b.op("Clip", spread, min=1.5)
        unequal = b.op("Split", "x", split=[1, 3], axis=-1)
    b._graph.node[-1].output.append("rest")
    ones = b.op("ConstantOfShape", b.ints(1, 2, 1, 1), value=onnx.numpy_helper.from_array(np.float16([1])))
    pooled = b.op("Add", b.op("GlobalAveragePool", b.op("Elu", b.conv("x", 2, 2, 3))), ones)
    parts = [
        b.op("Div", centred, floored),
        b.op("Tile", b.op("Mul", unequal, "rest"), b.ints(1, 1, 2, 1)),
        b.op("Expand", b.op("Sigmoid", pooled), b.ints(1, 2, 3, 1)),
        along("Unsqueeze", b.op("Tanh", along("Squeeze", b.split("x", 1, 2)[1], 1, since=13)), 1, since=13),
        b.op("Softmax", "x", axis=2),  # before opset 13 this spans all later axes too
        b.op("MatMul", "x", b.op("Transpose", b.op("Relu", "x"), perm=[0, 1, 3, 2])),
        b.linear(b.reshape(b.select("x", 1, -1), 1, -1), 12, 5),
        b.cast(b.cast(b.op("Identity", b.slice("x", 3, 1)), "float32"), "float16"),
    ]
    if opset >= 17:
        parts.append(b.layer_norm("x", 4))
    if opset >= 20:
        mask = b.constant([True, False, True, False], "bool")
        picked = b.op("GatherND", "x", b.constant([[[0, 1], [0, 0]]], "int64"))
        parts += [b.gelu("x"), along("ReduceL2", "x", -1, since=18), b.op("Where", mask, picked, b.constant(-3))]
    b.op("Concat", *(b.op("Flatten", part) for part in parts), axis=1, output="y")
    model = b.model({"x": TensorSpec(SHAPE, "float16")}, {}, {})
    model.graph.output.append(onnx.helper.make_empty_tensor_value_info("y"))
    return model


@pytest.mark.parametrize("opset", OPSETS)
def test_the_jits_graph_agrees_with_onnxruntime(opset):
    x = np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    (expected,) = open_session(LoadedGraph(medley(opset), {})).run(None, {"x": x})
    with default_device("CPU"):
        graph = OnnxGraph(LoadedGraph(medley(opset), {}), lambda array: upload(array, "CPU"), float32=True)
        ours = graph({"x": Sliceable.of(upload(x, "CPU"))})("y").whole().numpy()
    np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-5)


def test_those_are_all_that_real_files_use():
    ours = {opset: {node.op_type for node in medley(opset).graph.node} for opset in OPSETS}
    for entry in json.loads(reference("data/model-metadata.json").read_text())["upstream"]:
        for network in entry["networks"]:
            assert set(network["operators"]) <= ours[network["opset"]], entry["name"]
