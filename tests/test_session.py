"""From raw outputs to the bytes on the bus."""

import numpy as np
import pytest

from modeld.bus.outputs import Messages
from modeld.core.action import Confidence, ConfidenceMeter
from modeld.core.behaviour import Behaviour
from modeld.core.inputs import VehicleState
from modeld.devtools.standin.builder import OUTPUT_SIZE, SLICES
from modeld.util.errors import InputError
from modeld_msgs import decode
from tests.core.test_lane_change import car
from tests.support.data import GOLDEN, assert_matches, golden
from tests.support.sessions import inputs_after, pair, scripted

HEADS = {name: range(OUTPUT_SIZE)[at] for name, at in SLICES.items()}
RAW = np.random.default_rng(0).standard_normal(OUTPUT_SIZE, np.float32)


def published(session, result, execution_s=0.0):
    events = [decode(bytes(data)) for _, data in Messages(session.contract).outputs(result, 7, execution_s)]
    assert [(event.which(), event.logMonoTime) for event in events] == [
        ("modelV2", 7),
        ("drivingModelData", 7),
        ("cameraOdometry", 7),
    ]
    return {str(event.which()): getattr(event, event.which()).to_dict() | {"valid": event.valid} for event in events}


def lists(message, where=""):
    if isinstance(message, dict):
        return {path for name, value in message.items() for path in lists(value, f"{where}.{name}")}
    return {where}.union(*(lists(item, where) for item in message)) if isinstance(message, list) else set()


@pytest.mark.parametrize("name", ["seq_action", "seq_plan", "seq_legacy"])
def test_golden_sequences(name):
    vectors, raws = golden(name), np.load(GOLDEN / f"{name}.npz")["raw"].astype(np.float32)
    given, whole = vectors["inputs"], {message["step"]: message for message in vectors["messages"]}
    heads = {head: range(vectors["output_length"])[slice(*at)] for head, at in vectors["output_slices"].items()}
    session = scripted(heads, raws[0], Behaviour(curvature="head"))

    for step, raw in enumerate(raws):
        vehicle = VehicleState(
            calibration=(0.0, 0.0, 0.0) if given["calibrated"][step] else None,
            camera_frame_id=given["cameraStateFrameId"][step],
            right_hand_drive=bool(given["isRHD"][step]),
            lateral_delay_s=given["lateralDelay"][step],
            longitudinal_delay_s=vectors["longitudinalActuatorDelay"],
            **car(given, step),
        )
        frames = pair(given["frameId"][step], given["frameIdExtra"][step], given["timestampEof"][step])
        session.executor.raw, inputs = raw, inputs_after(session, frames, vehicle)
        messages = published(session, session.collect(), vectors["modelExecutionTime"])
        model = messages["modelV2"]
        assert inputs.desire.sum() == (inputs.desire.argmax() > 0)
        seen = model | model["action"] | model["meta"] | {
            "in_desire_pulse": inputs.desire.argmax(),
            "in_traffic_convention": inputs.traffic_convention,
            "in_action_t": inputs.action_t,
            "modelValid": model["valid"],
            "odometryValid": messages["cameraOdometry"]["valid"],
            "positionXLast": model["position"]["x"][32],
            "leadX0": [lead["x"][0] for lead in model["leadsV3"]],
        }  # fmt: skip
        assert_matches(seen, {key: row[step] for key, row in vectors["expected"].items()}, f"step {step}")
        if step in whole:
            assert_matches(messages | {"step": step}, whole[step], f"step {step}")
            assert lists(messages) == lists(whole[step])


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_non_finite_output_leaves_the_filters_and_is_followed_by_invalid_ones(poison):
    vehicle, bad = VehicleState(speed_mps=20, calibration=(0, 0, 0)), RAW.copy()
    bad[SLICES["plan"].start] = poison
    clean, poisoned = scripted(HEADS, RAW), scripted(HEADS, bad)
    assert poisoned.step(pair(), vehicle) is None
    assert (poisoned.finite, poisoned.executor.resets) == (False, 2)
    poisoned.executor.raw = RAW
    for frame_id in range(1, 6):
        after, usual = (session.step(pair(frame_id), vehicle) for session in (poisoned, clean))
        assert (after.valid, usual.valid) == (frame_id > poisoned.history.needed, True)
        assert published(poisoned, after._replace(valid=True)) == published(clean, usual)


def test_what_makes_an_output_invalid():
    vehicle, late = VehicleState(calibration=(0, 0, 0)), scripted(HEADS, RAW, mid_drive=True)
    assert [late.step(pair(frame_id), vehicle).valid for frame_id in range(1, 6)] == [False] * 3 + [True] * 2
    late.submit(pair(6), vehicle)
    assert not late.collect(overwritten=True).valid
    assert scripted(HEADS, RAW).step(pair(), VehicleState())[1:3] == (False, True)  # sound, but not calibrated


def test_a_path_that_overflows_is_saturated():
    huge = RAW.copy()
    session = scripted(HEADS, huge)
    huge[SLICES["plan"]][:495:15] = 3e38 * np.sign(np.arange(33) - 8)
    path = published(session, session.step(pair(), VehicleState()))["drivingModelData"]["path"]
    assert np.abs(path["xCoefficients"]).max() == np.finfo(np.float32).max


def test_a_missing_optional_head_gives_empty_lists():
    optional = ("desire_state", "desire_pred", "road_transform", "wide_from_device_euler")
    session = scripted({name: at for name, at in HEADS.items() if name not in optional}, RAW)
    messages = published(session, session.step(pair(), VehicleState()))
    assert messages["modelV2"]["meta"]["desireState"] == messages["cameraOdometry"]["roadTransformTrans"] == []
    assert messages["cameraOdometry"]["trans"] == RAW[SLICES["pose"]][:3].tolist()


def test_the_meta_layout_of_53():
    start = SLICES["meta"].start
    prediction = scripted(HEADS | {"meta": range(start, start + 53)}, RAW).decoder(RAW)
    probabilities = 1 / (1 + np.exp(-RAW[start:]))
    assert prediction.disengage[1] == pytest.approx(probabilities[[2, 10, 18, 26, 34]])
    assert prediction.brake_press == pytest.approx(probabilities[[8, 16, 24, 32, 40]])


@pytest.mark.parametrize(
    ("heads", "cause"),
    [
        ({name: at for name, at in HEADS.items() if name != "plan"}, "no plan head"),
        (HEADS | {"lead": range(9)}, "lead head has 9"),
    ],
)
def test_unusable_heads_are_named(heads, cause):
    with pytest.raises(InputError, match=cause):
        scripted(heads, RAW)


def test_a_certain_disengagement_is_red():
    meter, certain = ConfidenceMeter(), np.ones((6, 5), np.float32)
    assert [meter.update(40 * sample, certain) for sample in range(3)] == [Confidence.RED] * 3
