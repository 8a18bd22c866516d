import base64
import json
import math
import pickle
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from modeld.devtools.standin import LAYOUTS, build_standin, save_standin
from modeld.engines.ort.engine import OrtEngine
from modeld.models.contract import TOY_KEY
from modeld.models.model_files import SAMPLE
from modeld.models.reader import read_contract
from modeld.util.errors import InputError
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


def graphs_of(name):
    return [(graph, build_standin("tiny", layout=name, part=part)) for part, graph in enumerate(LAYOUTS[name].graphs)]


def widened(model, *, rounded=False):
    """Computes in float32. With `rounded`, each result that was float16 is rounded to it, as on a GPU."""
    graph = model.graph
    for node in graph.node:
        if node.domain:
            node.op_type, node.domain = "Identity", ""
    halves = set()
    if rounded:
        values = [*onnx.shape_inference.infer_shapes(model).graph.value_info, *graph.output]
        halves = {value.name for value in values if value.type.tensor_type.elem_type == TensorProto.FLOAT16}
    for tensor in [*graph.initializer, *(node.attribute[0].t for node in graph.node if node.op_type == "Constant")]:
        if tensor.data_type == TensorProto.FLOAT16:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for value in [*graph.input, *graph.output]:
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    nodes = []
    for node in graph.node:
        if node.op_type == "Cast":
            node.attribute[0].i = TensorProto.FLOAT
        nodes.append(node)
        if (name := node.output[0]) in halves:
            node.output[0] = f"{name}/exact"
            nodes.append(helper.make_node("Cast", node.output[:1], [f"{name}/half"], to=TensorProto.FLOAT16))
            nodes.append(helper.make_node("Cast", [f"{name}/half"], [name], to=TensorProto.FLOAT))
    graph.ClearField("node")
    graph.node.extend(nodes)
    return model


def runner(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [value.name for value in model.graph.output]
    return lambda feed: dict(zip(names, session.run(None, feed), strict=True))


def typical_inputs(graph, seed=0):
    """For a widened model."""
    random = np.random.default_rng(seed)

    def value(name, shape, dtype):
        if "img" in name or name == "warped":
            pixels = random.integers(0, 256, shape, np.uint8)
            return pixels if dtype == "uint8" else pixels.astype(np.float32) / (255 if dtype == "float32" else 1)
        values = np.zeros(shape, np.float32)
        if "desire" in name and "curv" not in name:
            values.flat[1 + seed % 7 - 8] = 1
        else:
            scales = {"lateral_control_params": (20, 0.2), "radar_tracks": 30, "calib": 0.05}
            values[:] = random.standard_normal(shape, np.float32) * scales.get(name, 0.7)
        return values

    return {name: value(name, *port) for name, port in graph.inputs.items()}


def rms(values):
    return math.sqrt(np.square(values).mean())


def heads_of(graph):
    return [at for name, at in graph.outputs.slices.items() if name != "pad"] or [slice(None)]


def described(file, model):
    """In the terms of the catalogue of real files."""
    facts = {"file": file, "opset": model.opset_import[0].version}
    for side, values in (("input", model.graph.input), ("output", model.graph.output)):
        types = {value.name: value.type.tensor_type for value in values}
        facts[f"{side}_shapes"] = {name: [dim.dim_value for dim in of.shape.dim] for name, of in types.items()}
        facts[f"{side}_dtypes"] = {k: helper.tensor_dtype_to_np_dtype(of.elem_type).name for k, of in types.items()}
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    slices = pickle.loads(base64.b64decode(metadata["output_slices"])) if "output_slices" in metadata else {}
    return facts | {"output_slices": {name: [at.start, at.stop] for name, at in slices.items()}}


def test_small_is_the_real_architecture(standin):
    model = onnx.load(standin("small"))
    onnx.checker.check_model(model, full_check=True)
    weights = sum(math.prod(x.dims) for x in model.graph.initializer if x.data_type == onnx.TensorProto.FLOAT16)
    assert weights == pytest.approx(30_003_201, rel=2e-4)
    assert Counter(node.op_type for node in model.graph.node) == REAL_NODES
    assert model.opset_import[0].version == 20


@pytest.mark.parametrize("kind", ["small", pytest.param("big", marks=pytest.mark.long)])
def test_every_activation_stays_alive_and_within_float16(kind):
    model = widened(build_standin(kind, stateful=False))
    names = [node.output[0] for node in model.graph.node if node.op_type in ("Relu", "Gelu")]
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    feed = typical_inputs(LAYOUTS["big-merged" if kind == "big" else "merged"].graphs[0])
    outputs = runner(model)(feed | {"features_buffer": 0 * feed["features_buffer"]})
    for name in names:
        assert 0.05 < outputs[name].std() < 20, name
        assert (outputs[name] > 0).mean() > 0.15, name


@pytest.mark.parametrize("kind", [pytest.param("small", marks=pytest.mark.long), "tiny"])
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


def test_every_real_file_has_its_layout():
    real = json.loads(reference("data/model-metadata.json").read_text())
    ours = [[described(graph.file, model) for graph, model in graphs_of(name)] for name in LAYOUTS]

    def has(layout, network):
        return any(all(network.get(key, value) == value for key, value in graph.items()) for graph in layout)

    for entry in real["upstream"]:
        networks = entry["networks"]
        assert any(len(x) == len(networks) and all(has(x, network) for network in networks) for x in ours), entry
    for network in real["stateful"] + real["pickles"]:
        network.pop("file", None)  # the pickle's name, not the model's
        assert any(has(layout, network) for layout in ours), network


def test_driver_has_the_real_slices():
    real = json.loads(reference("golden/driver_monitoring.json").read_text())["output_slices"]
    assert described("", build_standin("tiny", layout="driver"))["output_slices"] == real


@pytest.mark.parametrize("name", ["supercombo-0.9.0", "supercombo-0.9.4", "driver-84", "driver-596", "driver-595"])
def test_files_that_were_read_by_fixed_offsets_have_no_metadata(name):
    assert [entry.key for entry in build_standin("tiny", layout=name).metadata_props] == [TOY_KEY]


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_is_valid_small_and_depends_on_each_input(name):
    for graph, model in graphs_of(name):
        onnx.checker.check_model(model, full_check=True)
        assert model.ByteSize() < 2e6
        custom = [(node.domain, node.op_type) for node in model.graph.node if node.domain]
        assert custom == [("org.tinygrad", "Contiguous")] * name.startswith("big")

        run, usual, other = runner(widened(model)), typical_inputs(graph), typical_inputs(graph, 1)
        before = run(usual)["outputs"]
        assert before.shape == (1, graph.outputs.size)
        for key in usual:
            if key == "state_prev_feat":  # it is read once it is four steps old
                assert (run(usual)["next_state_feat_q"][-1] == usual[key]).all()
            else:
                assert rms(run(usual | {key: other[key]})["outputs"] - before) > 0.01, key


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_head_is_of_order_one_and_accurate_in_float16(name):
    for (graph, model), (_, twin) in zip(graphs_of(name), graphs_of(name), strict=True):
        feeds = [typical_inputs(graph, seed) for seed in range(3)]
        exact, rounded = (
            np.concatenate([run(feed)["outputs"] for feed in feeds])
            for run in (runner(widened(model)), runner(widened(twin, rounded=True)))
        )
        assert (exact != rounded).any()
        for at in heads_of(graph):
            assert 0.1 < rms(exact[:, at]) < 5, at
            assert rms((rounded - exact)[:, at]) < 0.005 * rms(exact[:, at]), at


@pytest.mark.parametrize("name", ["supercombo-2023-06", "supercombo-2024-04", "supercombo-2024-10", "big-merged"])
def test_what_is_fed_back_dies_away(name):
    ((graph, model),) = graphs_of(name)
    run, heads = runner(widened(model)), {"features_buffer": "hidden_state", "prev_desired_curv": "desired_curvature"}
    fed = {key: graph.outputs.slices[head] for key, head in heads.items() if key in graph.inputs}

    def settled(seed):
        feed = typical_inputs(graph) | {key: typical_inputs(graph, seed)[key] for key in fed}
        for _ in range(4 * len(feed["features_buffer"][0])):
            outputs = run(feed)["outputs"][0]
            for key, at in fed.items():
                feed[key] = np.roll(feed[key], -1, axis=1)
                feed[key][0, -1].flat = outputs[at]
        return outputs

    assert rms(settled(1) - settled(2)) < 0.02


@pytest.mark.parametrize("name", ["stateful-warped", "stateful-interim"])
def test_the_interim_exports_are_the_same_network_as_the_final_one(name):
    def outputs(layout):
        ((graph, model),) = graphs_of(layout)
        run = runner(widened(model))
        state = {key: np.zeros(*port) for key, port in graph.inputs.items() if key.startswith("state_")}
        for step in range(10):
            feed = typical_inputs(graph, step) | state
            result = run(feed)
            state = {key: result[f"next_{key}"] for key in state}
        return result["outputs"]

    np.testing.assert_allclose(outputs(name), outputs("stateful"), atol=1e-5)


def test_the_graphs_of_one_model_have_their_own_weights():
    _, (graph, off), (_, on) = graphs_of("off-policy")
    first, second = (runner(widened(model))(typical_inputs(graph))["outputs"][0, :990] for model in (off, on))
    assert rms(first - second) > 0.3


def test_files_get_their_real_names_in_a_folder(tmp_path):
    for seed in (0, 1):
        save_standin("tiny", tmp_path / "split", layout="split-2025-09", seed=seed)
        save_standin("tiny", tmp_path, layout="big-merged", seed=seed)
        save_standin("tiny", tmp_path / "named.onnx", layout="supercombo-0.9.4", seed=seed)
    assert {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.*")} == {
        "split/driving_vision.onnx",
        "split/driving_policy.onnx",
        "big_driving_supercombo.onnx",
        "named.onnx",
    }


@pytest.mark.parametrize("content", [b"not ONNX", SAMPLE.read_bytes()], ids=["other", "sample"])
def test_one_foreign_file_stops_all_from_being_written(tmp_path, content):
    (path := tmp_path / "driving_policy.onnx").write_bytes(content)
    with pytest.raises(InputError, match=r"driving_policy\.onnx exists and is not a stand-in"):
        save_standin("tiny", tmp_path, layout="split-2025-09")
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == content


def test_two_split_models_are_not_mixed(tmp_path):
    save_standin("tiny", tmp_path, layout="off-policy")
    with pytest.raises(InputError, match=r"driving_off_policy\.onnx would be read as part of the new model"):
        save_standin("tiny", tmp_path, layout="split-2025-09")


@pytest.mark.parametrize(
    ("kind", "out", "options", "message"),
    [
        ("tiny", "new", {"layout": "of-policy"}, "did you mean off-policy?"),
        ("small", "new", {"layout": "merged"}, "small has only its own layouts"),
        ("tiny", "new", {"layout": "stateful", "stateful": False}, "leave out --stateless"),
        ("tiny", "file", {"layout": "off-policy"}, "name a folder"),
        ("big", "", {}, "is a folder; name the file to write, such as .*big_driving_supercombo"),
    ],
)
def test_what_cannot_be_written_is_explained(tmp_path, kind, out, options, message):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=message):
        save_standin(kind, tmp_path / out, **options)


def test_the_command_lists_layouts_and_writes_one(modeld, tmp_path):
    rows = [line.split(maxsplit=1) for line in modeld("standin", "--list").output.splitlines()]
    assert [name for name, _ in rows] == list(LAYOUTS)
    assert all(rest.startswith(LAYOUTS[name].family) for name, rest in rows)
    assert "driving_on_policy.onnx" in modeld("standin", "tiny", "--layout", "off-policy", "--out", tmp_path).output
    modeld("standin", "tiny", "--layout", "driver", "--out", f"{tmp_path}/new/")
    assert (tmp_path / "new" / "dmonitoring_model.onnx").is_file()


@pytest.mark.long
def test_big_is_the_real_architecture(tmp_path):
    path = tmp_path / "big_driving_supercombo.onnx"
    assert save_standin("big", path) == pytest.approx(383e6, rel=2e-3)
    assert path.stat().st_size == pytest.approx(766e6, rel=2e-3)
    onnx.checker.check_model(path, full_check=True)
    model = onnx.load(path)
    path.unlink()
    assert described("", model) == described("", build_standin("tiny", layout="big-stateful"))
    counts = Counter(node.op_type for node in model.graph.node)
    assert [counts[name] for name in ("Conv", "Softmax", "Split", "Contiguous")] == [41, 8, 8, 1]
    # Only the trunk's GELUs are the erf form.
    assert sum(node.op_type == "Gelu" and not node.attribute for node in model.graph.node) == 36


@pytest.mark.long
def test_big_is_accurate_in_float16_and_depends_on_each_input():
    (graph,) = LAYOUTS["big-merged"].graphs
    usual, other, heads = typical_inputs(graph), typical_inputs(graph, 1), graph.outputs.slices
    rounded = runner(widened(build_standin("big", stateful=False), rounded=True))(usual)["outputs"][0]
    run = runner(widened(build_standin("big", stateful=False)))
    exact = run(usual)["outputs"][0]
    errors = [rms((rounded - exact)[at]) / rms(exact[at]) for at in heads_of(graph)]
    print(f"worst head {max(errors):.2g}")
    assert 0 < max(errors) < 0.01
    assert all(0.2 < rms(exact[at]) < 5 for at in heads_of(graph))
    for key in usual:
        change = run(usual | {key: other[key]})["outputs"][0] - exact
        assert min(rms(change[heads[name]]) for name in ("plan", "action")) > 0.02, key
