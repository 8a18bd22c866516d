import base64
import os
import pickle

import onnx
import pytest

from modeld.core.inputs import Signal
from modeld.core.warp import ROAD_VIEW
from modeld.models.contract import Family
from modeld.models.declaration import decode_slices, encode_slices
from modeld.models.reader import read_contract
from modeld.util.errors import InputError
from tests.support.data import by_name, golden


def test_a_merged_model_gets_its_history_from_the_host(standin):
    contract = read_contract(standin(stateful=False))
    assert (contract.family, contract.view, contract.output_size) == (Family.MERGED, ROAD_VIEW, 2576)
    assert contract.history_depths == {
        Signal.NARROW_IMAGE: 4,
        Signal.WIDE_IMAGE: 4,
        Signal.FEATURES: 96,
        Signal.DESIRE: 99,
    }
    assert contract.heads["plan"] == range(1576, 2566)
    assert "pad" not in contract.heads


def test_a_stateful_model_keeps_its_own(standin):
    contract = read_contract(standin())
    states = [spec.name for spec in contract.networks[0].inputs if spec.signal is Signal.STATE]
    assert (contract.family, contract.history_depths) == (Family.STATEFUL, {})
    assert states == ["state_img_q", "state_desire_q", "state_feat_q"]
    assert "random weights" in contract.toy


def test_a_stateful_models_queues_are_recognised(standin):
    contract = read_contract(standin())
    assert [spec.queue.axis for spec in contract.inputs if spec.queue] == [1, 0, 0]
    assert contract.history_steps == 100 + 5  # and the frames behind the oldest features


@by_name(golden("history")["cases"])
def test_golden_history_rules(case):
    for check in case["checks"]:
        for signal, rows, key in (
            (Signal.NARROW_IMAGE, 2, "image_from"),
            (Signal.FEATURES, case["feature_rows"], "features_from"),
        ):
            ages = signal.feed.window(rows, case["frame_skip"], case["kind"] == "split").ages
            assert [max(check["step"] - age, -1) for age in ages] == check[key]


def test_a_folder_stands_for_its_one_driving_model(standin, tmp_path):
    with pytest.raises(InputError, match="no ONNX model"):
        read_contract(tmp_path)
    (tmp_path / "driving_supercombo.onnx").symlink_to(standin())
    (tmp_path / "dmonitoring_model.onnx").touch()
    assert read_contract(tmp_path).name == "driving_supercombo.onnx"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>404</html>", "web page"),
        (pickle.dumps({}), "ONNX files that it was built from"),
        (b"just some text", "not ONNX"),
    ],
)
def test_what_is_not_a_model_is_named(tmp_path, content, cause):
    (path := tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(InputError, match=f"model.onnx.*{cause}"):
        read_contract(path)


def test_a_truncated_or_missing_model_is_named(standin, tmp_path):
    with pytest.raises(InputError, match="No such file"):
        read_contract(tmp_path / "cut.onnx")
    (tmp_path / "cut.onnx").write_bytes(standin().read_bytes()[:500_000])
    with pytest.raises(InputError, match="truncated"):
        read_contract(tmp_path / "cut.onnx")


def test_an_unknown_input_is_named(standin, tmp_path):
    model = onnx.load(standin())
    model.graph.input.append(onnx.helper.make_tensor_value_info("lidar", onnx.TensorProto.FLOAT, [1, 4]))
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(InputError, match="its input lidar"):
        read_contract(tmp_path / "model.onnx")


def test_slices_mean_what_they_do_in_python():
    text = encode_slices({"a": slice(None, 4), "b": slice(4, -2), "c": slice(-2, None), "pad": slice(0, None)})
    assert decode_slices(text, 10) == {"a": range(4), "b": range(4, 8), "c": range(8, 10)}


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_slices_of_any_pickle_protocol(protocol):
    assert decode_slices(base64.b64encode(pickle.dumps({"a": slice(1, 3)}, protocol)).decode(), 3) == {"a": range(1, 3)}


def test_slices_cannot_run_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(InputError, match=r"posix\.mkdir"):
        decode_slices(base64.b64encode(pickle.dumps({"a": MakesFolder()})).decode(), 10)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "text",
    [
        "",
        "%%%",
        "QUJD",
        "A" * 100_000,
        *map(encode_slices, [{"a": slice(0, 11)}, {"a": 3}, {"a": slice(0, 4, 2)}, {"a": slice("x")}]),
    ],
    ids=lambda text: text[:12],
)
def test_bad_slices_are_refused(text):
    with pytest.raises(InputError):
        decode_slices(text, 10)


def test_a_states_open_shape_is_its_inputs(standin, tmp_path):
    model = onnx.load(standin())
    model.graph.output[-1].type.tensor_type.shape.dim[0].dim_param = "Concat_dim_0"
    onnx.save(model, tmp_path / "model.onnx")
    assert read_contract(tmp_path / "model.onnx").networks[0].inputs == read_contract(standin()).networks[0].inputs
