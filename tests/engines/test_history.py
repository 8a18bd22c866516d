"""The history rules of every family on every engine, seen through models that echo their inputs."""

import numpy as np
import pytest

from modeld.core.inputs import StepInputs
from modeld.core.nv12 import Image, Nv12
from modeld.models.contract import Family
from modeld.models.families import TensorSpec
from modeld.models.reader import read_contract
from tests.support.data import golden
from tests.support.echo import echo_model, whole

pytestmark = pytest.mark.xdist_group("history")  # its JITs share one warp kernel, which is slow to compile

CASES = {case["name"]: case for case in golden("history")["cases"]}
DESIRES = golden("history")["desire"]
IMAGE, LAYOUT = TensorSpec((1, 12, 4, 8), "uint8"), Nv12.packed(16, 8)


def newest_pixels(b, image, count):
    """So that features and curvature tell which frame they were made from."""
    return b.slice(b.reshape(b.cast(image, "float32"), 1, -1), 1, -count), count


def history_inputs(case):
    return {
        "desire_pulse": TensorSpec((1, case["desire_rows"], 8), "float16"),
        "features_buffer": TensorSpec((1, case["feature_rows"], 2), "float16"),
        "prev_desired_curv": TensorSpec((1, case["desire_rows"], 1), "float16"),
    }


def one_graph(folder, case, narrow, wide):
    inputs = {narrow: IMAGE, wide: IMAGE} | history_inputs(case)

    def heads(b):
        fed_back = dict.fromkeys(("hidden_state", "desired_curvature"), newest_pixels(b, narrow, 2))
        names = {narrow: "img", wide: "big_img"}
        return fed_back | {names.get(name, name): whole(b, inputs, name) for name in inputs}

    echo_model(folder / "model.onnx", inputs, heads)


def split(folder, case, *policies):
    images, inputs = {"img": IMAGE, "big_img": IMAGE}, history_inputs(case)

    def vision(b):
        return {"hidden_state": newest_pixels(b, "img", 2)} | {name: whole(b, images, name) for name in images}

    def policy(b, prefix):
        echoes = {prefix + name: whole(b, inputs, name) for name in inputs}
        # The off-policy network offers both fed-back heads too, and must not be listened to.
        wrong = {"hidden_state": (b.constant([[7, 7]], "float32"), 2)} if prefix else {}
        return (
            echoes | wrong | {"desired_curvature": wrong.get("hidden_state") or newest_pixels(b, "features_buffer", 2)}
        )

    echo_model(folder / "driving_vision.onnx", images, vision)
    for name in policies:
        echo_model(folder / f"driving_{name}.onnx", inputs, lambda b, name=name: policy(b, "off_" * ("off" in name)))


def stateful(folder, case):
    shapes = {"state_img_q": (2, 5, 6, 4, 8), "state_desire_q": (100, 1, 8), "state_feat_q": (96, 1, 2)}
    states = {name: TensorSpec(shape, "uint8" if "img" in name else "float32") for name, shape in shapes.items()}

    def heads(b):
        def push(state, axis, newest):
            return b.op("Concat", b.slice(state, axis, 1), newest, axis=axis, output=f"next_{state}")

        frames = push("state_img_q", 1, b.op("Unsqueeze", "new_img", b.ints(1)))
        narrow, wide = (b.cast(b.slice(b.select(frames, 0, camera), 0, 0, step=4), "float32") for camera in (0, 1))
        pulses = b.reshape(push("state_desire_q", 0, b.reshape("desire", 1, 1, 8)), 25, 4, 8)
        push("state_feat_q", 0, b.reshape(newest_pixels(b, narrow, 2)[0], 1, 1, 2))
        return {
            "img": (narrow, 384),
            "big_img": (wide, 384),
            "desire_pulse": (b.op("ReduceMax", pulses, b.ints(1)), 200),
            "features_buffer": (b.slice("state_feat_q", 0, 0, step=4), 48),
        }

    inputs = {"new_img": TensorSpec((2, 6, 4, 8), "uint8"), "desire": TensorSpec((8,), "float32")} | states
    echo_model(folder / "model.onnx", inputs, heads, extra_outputs={f"next_{k}": v for k, v in states.items()})


def frames(number, desire=0):
    """Each is filled with its number plus one; the wide camera's, plus 101."""
    inputs = StepInputs()
    inputs.desire[desire] = desire != 0
    return *(
        Image(np.full(layout.used_bytes, number + first, np.uint8), layout)
        for first, layout in ((1, LAYOUT), (101, LAYOUT))
    ), inputs


def made_from(output, at, rows, first=1):
    """The number of the frame behind each row, or -1 for zeros."""
    values = output[at].reshape(rows, -1)
    assert (values == values[:, :1]).all()
    return [int(value) - first if value else -1 for value in values[:, 0]]


@pytest.mark.parametrize(
    ("family", "case", "write", "arguments", "version"),
    [
        (Family.SUPERCOMBO, "supercombo_99", one_graph, ("input_imgs", "big_input_imgs"), "0.9"),
        (Family.MERGED, "supercombo_24", one_graph, ("img", "big_img"), "curvature_feedback=true"),
        pytest.param(
            Family.MERGED,
            "supercombo_32",
            one_graph,
            ("img", "big_img"),
            "curvature_feedback=true",
            marks=pytest.mark.long,
        ),
        (Family.STATEFUL, "supercombo_24", stateful, (), "curvature_feedback=true"),
        (Family.SPLIT, "split_100", split, ("policy",), "2025-03"),
        (Family.SPLIT_OFF_POLICY, "split_25", split, ("on_policy", "off_policy"), "2026-01,curvature_feedback=true"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_golden_history(engine_for, target, tmp_path, family, case, write, arguments, version):
    write(tmp_path, case := CASES[case], *arguments)
    contract = read_contract(tmp_path, behaviour=version)
    engine = engine_for(contract, target, built=family is Family.SPLIT_OFF_POLICY)
    at, skip, rows = contract.heads, case["frame_skip"], case["desire_rows"]
    checks = {check["step"]: check for check in case["checks"]}
    assert contract.family is family

    for step, desire in enumerate(DESIRES):
        output = engine.step(*frames(step, desire if desire != (DESIRES[step - 1] if step else 0) else 0))
        if not (check := checks.pop(step, None)):
            continue
        assert made_from(output, at["img"], 2) == made_from(output, at["big_img"], 2, 101) == check["image_from"]
        for prefix in ("", "off_") if family is Family.SPLIT_OFF_POLICY else ("",):
            assert made_from(output, at[prefix + "features_buffer"], case["feature_rows"]) == check["features_from"]
            assert np.argwhere(output[at[prefix + "desire_pulse"]].reshape(-1, 8)).tolist() == check["desire_ones"]
            if family is not Family.STATEFUL:
                expected = [max(step - 1 - skip * (rows - 1 - row), -1) for row in range(rows)]
                assert made_from(output, at[prefix + "prev_desired_curv"], rows) == expected
    assert not checks

    if contract.behaviour.after_drop != "run":
        engine.reset()
        for number in range(10):
            output = engine.skip(*frames(8, desire=3)) if number == 8 else engine.step(*frames(number))
        runs = [*range(8), 9]
        newest = runs[-1::-skip] if case["kind"] == "split" else runs[-1 - skip :: -skip]
        assert made_from(output, at["img"], 2) == [9 - skip, 9]
        assert made_from(output, at["features_buffer"], case["feature_rows"])[: -len(newest) - 1 : -1] == newest
        assert made_from(output, at["prev_desired_curv"], rows)[-1] == 7
        pulses = np.argwhere(output[at["desire_pulse"]].reshape(-1, 8)).tolist()
        assert pulses == ([] if contract.behaviour.after_drop == "skip" else [[rows - 2, 3]])


def test_the_small_inputs_arrive_in_their_own_types(engine_for, target, tmp_path):
    sizes = {"traffic_convention": 2, "action_t": 2, "lateral_control_params": 2, "lat_planner_state": 4}
    sizes |= {"nav_features": 64, "driving_style": 12, "prev_desired_curvs": 20, "desire": 8}
    inputs = {name: TensorSpec((1, size), "float16") for name, size in sizes.items()}
    inputs["input_imgs"] = TensorSpec((1, 18, 4, 8), "float16")
    model = echo_model(tmp_path / "m.onnx", inputs, lambda b: {name: whole(b, inputs, name) for name in inputs})
    contract = read_contract(model, behaviour="frame_skip=2")
    engine = engine_for(contract, target, built=False)
    for number in range(6):
        narrow, wide, given = frames(number)
        given.values[18:] = np.arange(18, given.SIZE)
        output = engine.step(narrow, wide, given)
    seen = {name: output[contract.heads[name]].tolist() for name in sizes}
    assert made_from(output, contract.heads["input_imgs"], 3) == [1, 3, 5]
    assert seen == {
        "desire": given.desire.tolist(),
        "traffic_convention": given.traffic_convention.tolist(),
        "action_t": given.action_t.tolist(),
        "lateral_control_params": given.lateral_control.tolist(),
        "lat_planner_state": given.planner_state.tolist(),
        "nav_features": [0] * 64,
        "driving_style": [1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0],
        "prev_desired_curvs": [0] * 20,
    }
