"""What the behaviour versions and the user's params change."""

from dataclasses import replace

import numpy as np
import pytest

from modeld.bus.inputs import apply_event, apply_params
from modeld.core.behaviour import VERSIONS, Behaviour, overridden, parse_overrides
from modeld.core.decode import T_IDXS, X_IDXS, Decoder
from modeld.core.driver_state import FIXED_HEADS
from modeld.core.geometry import Stream, camera_set
from modeld.core.inputs import VehicleState, lateral_delay_s
from modeld.core.nv12 import Nv12
from modeld.core.pairing import Frame, FramePair
from modeld.util.errors import InputError
from modeld_msgs import encode
from tests.core.test_geometry import assert_same_matrix
from tests.support.data import assert_matches, golden
from tests.support.sessions import driver_message, inputs_after, scripted, scripted_driver
from tests.test_session import HEADS, RAW, pair, published


def with_heads(**heads):
    raw, table = RAW.copy(), dict(HEADS)
    for name, values in heads.items():
        table[name] = range(len(raw), len(raw) + np.size(values))
        raw = np.append(raw, np.float32(values))
    return table, raw


def parsed(text):
    return overridden(Behaviour(), parse_overrides(text))


def concluded(behaviour, vehicle, **heads):
    table, raw = with_heads(**heads)
    return scripted(table, raw, behaviour).step(pair(), vehicle)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_behaviour_reads_back_from_its_text(version):
    changed = replace(VERSIONS[version], frame_skip=3, lateral_smoothing_s=0.25, finishing_state=False)
    assert overridden(Behaviour(), parse_overrides(str(changed))) == changed


@pytest.mark.parametrize(
    ("rules", "curvature"), [("0.11.1", 2 / 400), ("2026-01", 2 / 400), ("action_scale=fixed", 2 / 100)]
)
def test_the_action_scale(rules, curvature):
    assert concluded(parsed(rules), VehicleState(speed_mps=20), action=[2, 0, 0, 0]).action.curvature == curvature


def test_the_curvature_head_is_passed_over_from_mid_2025():
    def curvature(version, **heads):
        return concluded(VERSIONS[version], VehicleState(speed_mps=20), **heads).action.curvature

    assert curvature("0.9.9", desired_curvature=[0.5, 0]) == 0.5
    assert curvature("0.10.0", desired_curvature=[0.5, 0]) == curvature("0.10.0")


def test_older_versions_stop_by_the_plans_speed():
    versions = [*list(VERSIONS)[:9], "sunnypilot"]  # later releases come between these
    stops = [concluded(VERSIONS[v], VehicleState(speed_mps=5), plan=np.zeros(990)).action.should_stop for v in versions]
    assert stops == [False] * 3 + [True] * 5 + [False] * 2


def test_sunnypilot_starts_from_the_cars_curvature_while_not_steering():
    def curvature(rules, active, speed_mps=0.0, current=0.125):
        message = encode("carControl", {"latActive": active, "currentCurvature": current})
        apply_event(vehicle := VehicleState(speed_mps=speed_mps), "carControl", message)
        return concluded(parsed(rules), vehicle, desired_curvature=[0.5, 0]).action.curvature

    assert [curvature("sunnypilot", False), curvature("sunnypilot", True), curvature("2026-12", False)] == [0.125, 0, 0]
    assert curvature("sunnypilot", False, current=np.nan) == 0
    smoothed = curvature("sunnypilot,curvature=head,lateral_smoothing=0.1", False, 20)
    assert smoothed == pytest.approx(0.5 - 0.375 * np.exp(-0.5))
    assert curvature("sunnypilot,curvature=head,curvature_hold=false", False) == 0.5  # before its generation 10


def test_a_horizon_of_zero_still_gives_an_action():
    action = concluded(parsed("0.10.0,action_delay=0,lateral_smoothing=0"), VehicleState(speed_mps=20)).action
    assert np.isfinite(action.curvature)


@pytest.mark.parametrize(("version", "log_std", "expected"), [("0.9.8", 20, 11), ("0.9.7", 20, 20), ("0.9.7", 500, 88)])
def test_the_limit_of_the_exponential(version, log_std, expected):
    prediction = concluded(VERSIONS[version], VehicleState(), pose=np.full(12, log_std)).prediction
    assert prediction.pose_std == pytest.approx(np.exp(expected))


def test_no_release_adds_planplus():
    plans = (
        concluded(VERSIONS["0.11.1"], VehicleState(), **more).prediction.plan
        for more in ({}, {"planplus": np.ones(990)})
    )
    np.testing.assert_array_equal(*plans)


def test_planplus_adds_to_the_means_only():
    plain, plus = (
        concluded(parsed("planplus=true"), VehicleState(), **extra).prediction
        for extra in ({}, {"planplus": np.ones(990)})
    )
    np.testing.assert_array_equal([plus.plan, plus.plan_std], [plain.plan + 1, plain.plan_std])
    plain.fit_path()
    plus.fit_path()
    assert plus.path[:, 0] == pytest.approx(plain.path[:, 0] + 1, abs=1e-5)


def test_line_times_and_temporal_pose():
    plan = np.zeros((2, 33, 15))
    plan[0, :, 0], plan[0, :, 3] = 10 * T_IDXS, 10
    heads, raw = with_heads(plan=plan)
    session = scripted(heads, raw, VERSIONS["0.9.7"])
    model = published(session, session.step(pair(), VehicleState()))["modelV2"]
    assert model["roadEdges"][1]["t"] == pytest.approx([*X_IDXS[:24] / 10, 10, *[np.nan] * 8], abs=1e-5, nan_ok=True)
    assert model["temporalPose"]["trans"] == [10, 0, 0]
    np.testing.assert_array_equal(Decoder(heads, VERSIONS["0.9.8"])(raw * 0).line_times, [0, 10] + [np.nan] * 31)


def test_the_old_lateral_inputs():
    solution = np.zeros((2, 33, 4))
    solution[0, :, 2], solution[0, :, 3] = 2 * T_IDXS, 3
    heads, raw = with_heads(lat_planner_solution=solution)
    session, vehicle = scripted(heads, raw, VERSIONS["0.9.7"]), VehicleState(speed_mps=-1, steering_delay_s=0.1)
    session.step(pair(), vehicle)
    inputs = inputs_after(session, pair(2), vehicle)
    assert [*inputs.planner_state, *inputs.lateral_control] == pytest.approx([0, 0, 0.1, 3, -1, 0.3])


@pytest.mark.parametrize(
    ("version", "expected"),
    [("0.10.0", [(5, 0), (6, 0), (10, 3), (14, 3)]), ("2026-12", [(5, 0), (6, 0), (9, 2), (10, 0), (12, 1), (14, 1)])],
)
def test_the_frame_after_a_drop_is_skipped_but_never_two_in_a_row(version, expected):
    session, frames = scripted(HEADS, RAW, VERSIONS[version]), map(pair, (5, 6, 9, 10, 12, 14))
    results = filter(None, (session.step(frame, VehicleState()) for frame in frames))
    assert [(result.pair.main.frame_id, result.dropped) for result in results] == expected


def test_golden_camera_offsets():
    for case in golden("warp_matrices")["camera_offset"]:
        vehicle = VehicleState(device_type=case["deviceType"], sensor=case["sensor"])
        camera = camera_set(case["deviceType"], case["sensor"], 2, 2).narrow
        frame = Frame(Stream[case["camera"].upper()], Nv12.padded(camera.width, camera.height), 0, 0, 0)
        session = scripted(HEADS, RAW, Behaviour())
        message = encode("liveCalibration", {"rpyCalib": case["rpyCalib"], "height": [case["height"]]})
        inputs_after(session, FramePair(frame, frame), vehicle)
        vehicle.camera_offset_m = case["offset"]  # the vectors ease it in from zero
        for _ in range(case["updates"]):
            apply_event(vehicle, "liveCalibration", message)
            warps = inputs_after(session, FramePair(frame, frame), vehicle).warps
        assert_same_matrix(warps[int(case["model_frame"] == "wide")], case["matrix"])


def test_only_a_camera_offset_that_changes_is_eased_in():
    def warps(*steps):
        """After steps given as the number of calibration messages so far, and the offset."""
        session = scripted(HEADS, RAW, Behaviour())
        vehicles = (
            VehicleState(calibration=(0, 0, 0), calibrations=count, camera_offset_m=offset) for count, offset in steps
        )
        return [inputs_after(session, pair(), vehicle).warps.tolist() for vehicle in vehicles][-1]

    full = warps((0, 0.2))
    assert warps((1, 0.2)) == warps((1, 0.2), (2, 0.2)) == full
    assert warps((1, 0), (2, 0.2)) not in (full, warps((1, 0)))
    assert warps((0, 0), (0, 0.2)) == warps((1, 0), *[(2, 0.2)] * 50) == full  # no messages come


@pytest.mark.parametrize(
    ("params", "known", "delay"),
    [
        ({}, {}, 0),
        ({"LagdValueCache": b"0.25"}, {}, 0.25),
        ({"LagdValueCache": b"0.25", "LagdToggle": b"1"}, {"lateral_delay_s": 0.5}, 0.5),
        ({"LagdToggle": b"0"}, {"lateral_delay_s": 0.5, "steering_delay_s": 0.1}, 0.3),
        ({"LagdToggle": b"0\n", "LagdToggleDelay": b".3\n"}, {"steering_delay_s": 0.1}, 0.4),
        ({"LagdToggle": b"0"}, {"fixed_lateral_delay_s": 0.7}, 0.7),
    ],
)
def test_the_lateral_delay(params, known, delay):
    apply_params(vehicle := VehicleState(**known), params)
    assert lateral_delay_s(vehicle, Behaviour()) == pytest.approx(delay)


@pytest.mark.parametrize("key", ["CameraOffset", "LagdToggle", "LagdToggleDelay", "LagdValueCache"])
@pytest.mark.parametrize("rubbish", [b"nan", b"1e9", b"\xff\x00"])
def test_rubbish_in_an_input_param_changes_nothing(key, rubbish):
    sound = {"CameraOffset": b"0.1", "LagdToggle": b"0", "LagdToggleDelay": b"0.3", "LagdValueCache": b"0.4"}
    apply_params(vehicle := VehicleState(), sound)
    before = replace(vehicle)
    with pytest.raises(InputError, match=key):
        apply_params(vehicle, sound | {key: rubbish})
    assert vehicle == before != VehicleState()


def test_golden_driver_monitoring():
    vectors = golden("driver_monitoring")
    heads = {name: range(*at) for name, at in vectors["output_slices"].items()}
    for case in vectors["cases"]:
        assert_matches(driver_message(heads, case["raw"]).to_dict(), case["driverStateV2"])
    for case in golden("warp_matrices")["driver_monitoring"]:
        assert (
            inputs_after(
                scripted_driver(heads, []), pair(layout=Nv12.padded(case["width"], case["height"])), VehicleState()
            )
            .warps[0]
            .tolist()
            == case["matrix"]
        )


@pytest.mark.parametrize(("size", "scale"), [(84, 0.25), (596, 1)])
def test_the_fixed_driver_layouts(size, scale):
    raw = np.arange(size, dtype=np.float32) / 64
    state = driver_message(FIXED_HEADS[size], raw, with_raw=True)
    right, sigmoid = state.rightDriverData, 1 / (1 + np.exp(-raw))
    assert [*right.faceOrientation, *right.facePosition] == (scale * raw[41:46]).tolist()
    assert [*right.faceOrientationStd, *right.facePositionStd] == pytest.approx(np.exp(raw[47:52]))
    seen = [right.faceProb, right.leftEyeProb, right.rightEyeProb, right.leftBlinkProb, right.rightBlinkProb]
    seen += [right.sunglassesProb, right.occludedProb, *right.readyProb, *right.notReadyProb]
    assert [*seen, state.poorVisionProb, state.wheelOnRightProb] == pytest.approx(sigmoid[[53, 62, *range(71, 84)]])
    assert state.rawPredictions == raw.tobytes()
    assert driver_message(FIXED_HEADS[size], raw * np.nan) is None
