import io
import math
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image as Pillow

from modeld.core.decode import T_IDXS, X_IDXS
from modeld.core.geometry import Pinhole, projection, shifted
from modeld.core.nv12 import Image, Nv12
from modeld.evaluate.compare import picture
from modeld.evaluate.compare.gate import SYNTAX, check_limits
from modeld.evaluate.compare.job import Peak, Peaks
from modeld.evaluate.compare.report import MAX_CHART_POINTS, chart_points
from modeld.evaluate.compare.signals import (
    NAMES,
    SIGNALS,
    Conversion,
    Coverage,
    ModelOutput,
    compare_outputs,
    missing_frames,
    read_outputs,
    unset_fields,
)
from modeld.evaluate.compare.totals import WORST_FRAMES, closer_side, distribution, plan_errors, worst_case
from modeld.evaluate.course import dead_reckoning
from modeld.evaluate.limits import Limit
from modeld.evaluate.text import axis_labels
from modeld.recordings.recorded import Recorded, YawSource
from modeld.util.errors import InputError
from modeld_msgs import decode, encode
from tests.support.sessions import pair_of


def said(speed=20.0, drift=0.0, lane=0.0, lead=(0.9, 30, 0), brake=False, action=(0.01, 0.5), pose=(20, 0, 0)):
    def line(y):
        return {"y": (y + lane * X_IDXS).tolist(), "z": [1.2] * 33}

    model = {
        "position": {"x": (speed * T_IDXS).tolist(), "y": (drift * T_IDXS).tolist(), "z": [0] * 33},
        "velocity": {"x": [speed] * 33, "y": [0] * 33},
        "laneLines": [line(y) for y in (-5.4, -1.8, 1.8, 5.4)],
        "leadsV3": [{"prob": lead[0], "x": [lead[1]], "y": [lead[2]]}],
        "meta": {"hardBrakePredicted": brake},
        "action": dict(zip(("desiredCurvature", "desiredAcceleration"), action, strict=True)),
        "modelExecutionTime": 0.01,
    }
    odometry = {"trans": list(pose), "rot": [0, 0, 0.1]}
    return {"modelV2": encode("modelV2", model), "cameraOdometry": encode("cameraOdometry", odometry)}


def differences(a, b, unset=((), ())):
    return dict(zip(NAMES, compare_outputs(*read_outputs((a, b), unset))[0][:, 2], strict=True))


def covered(a, b, coverage):
    found = compare_outputs(*read_outputs((a, b)))[1]
    return {name for name, each in zip(NAMES, found, strict=True) if each is coverage}


def changed(messages, valid=True, **fields):
    """A field that is None is left out."""
    model = decode(messages["modelV2"]).modelV2.to_dict() | fields
    kept = {name: value for name, value in model.items() if value is not None}
    return messages | {"modelV2": encode("modelV2", kept, valid=valid)}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, {}),
        ({"speed": 20.75, "drift": -1}, {"path": 5, "path_lateral": 4, "speed": 0.75}),
        ({"lane": 0.01}, {"lane_lines": 0.3675}),  # at 36.75 m, the last point within 40
        ({"lead": (0.4, 33, 4)}, {"leads": 5, "lead_probability": 0.5}),
        ({"brake": True}, {"hard_brake": 1}),
        ({"action": (-0.01, 1.5)}, {"curvature": 0.02, "acceleration": 1}),
        ({"action": (0, 0)}, {"curvature": 0.01, "acceleration": 0.5}),
        ({"pose": (23, 0, 4)}, {"pose": 5}),
    ],
)
def test_each_change_shows_in_its_own_signals(change, expected):
    assert differences(said(), said(**change)) == pytest.approx(dict.fromkeys(NAMES, 0) | expected, abs=1e-5)


def test_leads_that_neither_believes_in_do_not_differ():
    assert differences(said(lead=(0.1, 10, 0)), said(lead=(0.1, 90, 0)))["leads"] == 0


def test_what_a_log_lacks_is_unknown_and_not_zero():
    def known(a, b):
        return {name for name, value in differences(a, b, ((), unset_fields([b]))).items() if not math.isnan(value)}

    assert set(NAMES) - known(said(), said(action=(0, 0))) == {"curvature", "acceleration"}
    assert known(said(), {"cameraOdometry": said()["cameraOdometry"]}) == {"pose", "pose_rotation"}
    assert known(said(), {"modelV2": encode("modelV2", {"position": {"x": [1, 2]}})}) == set()
    assert "path" not in known(said(), said(speed=math.nan))


def test_a_zero_is_a_value_if_the_log_has_others():
    assert unset_fields([said(action=(0, 0)), said(action=(0.1, 0))]) == ["acceleration"]
    assert unset_fields([said(action=(0, 0)), said(action=(0, 1))]) == []


def lines(ys, x=X_IDXS):
    return [{"x": x.tolist(), "y": (y + 0.01 * x).tolist()} for y in ys]


def plan(t):
    return {
        "position": {"t": t.tolist(), "x": (20 * t).tolist(), "y": t.tolist()},
        "velocity": {"x": [20] * len(t), "y": [0] * len(t)},
    }


FORKS = {
    "six lines": {"laneLines": lines((-5.4, -1.8, 1.8, 5.4, -3.6, 3.6))},
    "three lines": {"laneLines": lines((-5.4, -1.8, 1.8))},
    "two lines": {"laneLines": lines((-1.8, 1.8))},
    "shorter lines": {"laneLines": lines((-5.4, -1.8, 1.8, 5.4), X_IDXS[:17])},
    "denser lines": {"laneLines": lines((-5.4, -1.8, 1.8, 5.4), np.arange(100.0))},
    "a shorter plan": plan(T_IDXS[:22]),
    "a denser plan": plan(np.linspace(0, 10, 101)),
    "33 other times": plan(np.linspace(0, 8, 33)),
    "more leads": {"leadsV3": [{"prob": 0.9, "x": [x], "y": [0]} for x in (30, 40, 50, 60, 70)]},
    "the older leads": {"leadsV3": None, "leads": [{"prob": 0.9, "xyva": [30, 0, 1, 1]}]},
}


@pytest.mark.parametrize("fork", FORKS)
def test_a_forks_message_is_read_like_the_usual_one(fork):
    usual = said(drift=1, lane=0.01)
    logged = changed(usual, **FORKS[fork])
    assert differences(usual, logged) == pytest.approx(dict.fromkeys(NAMES, 0), abs=1e-5)
    assert covered(usual, logged, Coverage.BOTH) == set(NAMES)


@pytest.mark.parametrize(
    ("fields", "one_sided"),
    [
        ({"leadsV3": [{"prob": 0.1, "x": [30], "y": [0]}]}, {"leads"}),
        ({"leadsV3": [{"prob": 0.9}]}, {"leads"}),
        ({"leadsV3": [{"prob": math.nan, "x": [30], "y": [0]}]}, {"leads", "lead_probability"}),
        ({"leadsV3": None}, {"leads", "lead_probability"}),
        ({"laneLines": None}, {"lane_lines"}),
        ({"laneLines": lines((-5.4, -1.8))}, {"lane_lines"}),
        ({"laneLines": lines((-5.4, -1.8, math.nan, 5.4))}, {"lane_lines"}),
        ({"laneLines": lines((-5.4, -1.8, 1.8, 5.4), X_IDXS[:9])}, {"lane_lines"}),
        (plan(T_IDXS[:17]), {"path", "path_lateral", "speed"}),
        ({"position": {"x": [0, 80], "y": [0, 0]}}, {"path", "path_lateral"}),
        ({"velocity": None}, {"speed"}),
        ({"meta": None}, {"hard_brake"}),
        ({"action": {"desiredCurvature": math.inf, "desiredAcceleration": math.nan}}, {"curvature", "acceleration"}),
        ({"modelExecutionTime": 0}, {"step_time"}),
    ],
)
def test_a_value_that_only_one_side_has(fields, one_sided):
    sides = said(), changed(said(), **fields)
    assert covered(*sides, Coverage.ONE_SIDED) == covered(*sides[::-1], Coverage.ONE_SIDED) == one_sided


def test_a_message_that_is_absent_or_invalid_covers_nothing():
    pose, model = {"pose", "pose_rotation"}, {"modelV2": said()["modelV2"]}
    assert covered(said(), changed(said(), valid=False), Coverage.BOTH) == pose
    assert covered(said(), model, Coverage.ABSENT) == pose
    assert covered(said(), model | {"cameraOdometry": encode("cameraOdometry", {})}, Coverage.ONE_SIDED) == pose


def test_probabilities_on_either_side_of_the_threshold_miss_no_lead():
    assert not covered(said(lead=(0.51, 30, 0)), said(lead=(0.49, 30, 0)), Coverage.ONE_SIDED)


@pytest.mark.parametrize(
    ("frames", "missing"),
    [("###1##", 1), ("###....###", 0), ("###.....###", 5), ("####.....", 5), ("." * 9, 9), ("", 0)]
    + [(("." * (every - 1) + "#") * 4 + "." * gap, missing) for every, gap, missing in ((10, 19, 0), (10, 30, 30))]
    + [(("." * 39 + "#") * 3, 0), ("#" + "." * 200 + "#", 200)],
    ids=lambda value: str(value)[:12],
)
def test_only_gaps_that_the_logs_rate_does_not_explain_are_missing(frames, missing):
    assert missing_frames(np.array([".#1".index(frame) for frame in frames], np.int8)).sum() == missing


def test_against_a_qlog_both_sides_are_read_as_a_qlog_has_them():
    def brief(acceleration, left):
        path = {"xCoefficients": [0, 20, acceleration / 2], "yCoefficients": [0] * 3, "zCoefficients": [0] * 3}
        fields = {"path": path, "laneLineMeta": {"leftY": left, "rightY": 2}}
        return {"drivingModelData": encode("drivingModelData", fields)}

    found = differences(said(speed=5) | brief(0, -2), brief(1, -1.5))
    assert [found[name] for name in ("path", "speed", "lane_lines")] == pytest.approx([8, 4, 0.5], abs=0.02)
    assert math.isnan(found["leads"])


def test_the_worst_moments_are_separate_events():
    worst = Peaks(3)
    for frame_id, difference in {10: 1, 11: 5, 12: 4, 100: 2, 200: 0, 300: 3, 301: math.nan, 400: 2}.items():
        worst.add(Peak(difference, 0, frame_id, None))
    assert [peak.frame_id for peak in worst.largest] == [11, 300, 100]
    worst.add(Peak(4, 1, 12, None))
    assert [(peak.drive, peak.frame_id) for peak in worst.largest] == [(0, 11), (1, 12), (0, 300)]


def steady(value, times_s):
    return np.column_stack([times_s, np.full(len(times_s), value)])


def test_a_car_on_a_circle():
    times_s, horizons_s = np.arange(100, 110, 0.1), np.array([1, 2, 4])
    (course,) = dead_reckoning(np.array([103.0]), steady(10, times_s), steady(0.2, times_s), (1, 2, 4))
    circle = [50 * np.sin(0.2 * horizons_s), 50 * (1 - np.cos(0.2 * horizons_s)), [10] * 3]
    assert pytest.approx(np.array(circle), abs=1e-3) == course.T


def test_motion_is_not_made_up_across_a_gap_or_past_the_end():
    times_s = np.r_[0:2.55:0.1, 3.9:10:0.1]
    course = dead_reckoning(np.array([0.0, 7.0]), steady(10, times_s), steady(0, times_s), (1, 2, 4))
    assert np.isnan(course[..., 0]).tolist() == [[False, False, True]] * 2
    assert np.isnan(dead_reckoning(np.array([0.0]), steady(10, times_s), steady(0, []), (1, 2, 4))[..., :2]).all()


def test_errors_count_only_where_both_sides_have_one():
    times_s, plans = np.arange(0, 9, 0.5), np.zeros((2, 2, 3, 3), np.float32)
    plans[:, 0], plans[:, 1], plans[1, 1] = (3, 4, 1), (0, 0, 2), np.nan
    errors = plan_errors(plans, dead_reckoning(np.array([1.0, 2.0]), steady(0, times_s), steady(0, times_s), (1, 2, 4)))
    assert errors[0, :, 0].tolist() == [[5, 0], [4, 0], [1, 2]]
    assert np.isnan(errors[1]).all()


def test_the_best_yaw_rate_that_says_anything_is_used():
    recorded = Recorded()

    def hear(service, **fields):
        nonlocal recorded
        recorded = replace(recorded)  # with the same messages, not yet read
        recorded.add(service, getattr(decode(data := encode(service, fields, time_ns=5)), service), data)
        return recorded.yaw_source, recorded.yaw_rates.get(recorded.yaw_source, [None])[-1]

    assert hear("carState", vEgo=2, gearShifter="reverse") == (None, None)
    assert hear("carControl", latActive=True) == (None, None)
    assert hear("carControl", angularVelocity=[0, 0, 0]) == (YawSource.LOCALIZER, (5, 0))
    assert hear("cameraOdometry", rot=[0, 0, 0.25]) == (YawSource.ODOMETRY, (5, 0.25))
    assert hear("carState", vEgo=3, yawRate=0.5) == (YawSource.CAR, (5, -0.5))  # a car's is positive to the left
    assert hear("carControl", angularVelocity=[0, 0, 1]) == (YawSource.LOCALIZER, (5, 1))
    assert recorded.speeds == [(5, -2), (5, 3)]


def test_a_gear_that_is_newer_than_our_schema_is_not_reverse():
    recorded, data = Recorded(), encode("carState", {"vEgo": 2, "gearShifter": 99}, time_ns=5)
    recorded.add("carState", decode(data).carState, data)
    assert recorded.speeds == [(5, 2)]


def test_a_distribution():
    found = distribution(np.arange(101, dtype=np.float32)[::-1].copy())
    assert sum(found.pop("histogram")) == 101
    assert found == {"frames": 101, "differing": 100, "mean": 50, "p50": 50, "p95": 95, "p99": 99, "max": 100}


def test_limits():
    assert SYNTAX.parse("Lane-Lines : p99 = 1e-1") == Limit("lane_lines", "p99", 0.1)
    leads = {"max": 1, "mean": 1, "p95": 1, "p99": 1, "missing": 3, "worst_case": worst_case(np.ones(97), 3)}
    segment = {"drive": "r", "segment": "r--0", "compared": 100, "missing": {"leads": 3}}
    summary = {
        **{side: {"absent": []} for side in "ab"},
        "complete": True,
        "frames": {"left_out": {"not_finite": 0}},
        "signals": {"path": {"max": 0.5, "missing": 0}, "pose": {"max": None}, "leads": leads},
        "segments": [segment],
    }

    def failure(text, **changes):
        (check,) = check_limits([SYNTAX.parse(text)], summary | changes)
        assert check["passed"] == (check["failure"] is None)
        return check["failure"]

    assert failure("path=0.5") is failure("leads:p95=1") is None
    assert "above" in failure("path=0.49")
    assert "no frame has it" in failure("pose=9")
    assert all("in 3 frames, first in r--0" in failure(f"leads:{each}=9") for each in ("max", "mean", "p99"))
    assert "incomplete" in failure("path=1", complete=False)
    assert "not finite" in failure("path=1", frames={"left_out": {"not_finite": 1}})
    assert "no frame of short" in failure("path=1", segments=[segment, {"drive": "short", "compared": 0}])


@pytest.mark.parametrize("text", ["path", "=1", "path=", "path=0,5", "path=nan", "path=inf", "path=-1", "path:p9=1"])
def test_what_is_no_limit(text):
    with pytest.raises(InputError, match="write "):
        SYNTAX.parse(text)


def test_thinning_keeps_each_signals_peak():
    values = np.zeros((7, 2, 3), np.float32)
    values[1, 0], values[6, 0], values[0, 1], values[5, 1] = (1, 3, 2), (0, 1, 1), np.nan, (9, 4, 5)
    points = chart_points(np.arange(10, 17), values, 4)
    assert points.tolist() == [[[11, 1, 3, 2], [11, 0, 0, 0]], [[16, 0, 1, 1], [15, 9, 4, 5]]]


def test_the_report_is_under_20_mb_whatever_the_footage():
    layout = Nv12.packed(960, 720)
    noise = Image(np.random.default_rng(0).integers(0, 256, layout.used_bytes, np.uint8), layout)
    jpeg = picture.draw(
        picture.Picture(
            pair_of(1, noise).main, Pinhole.centred(960, 720, 900), (0, 0, 0), (ModelOutput(), ModelOutput())
        )
    )
    assert len(jpeg) <= picture.MAX_BYTES
    assert len(SIGNALS) * (WORST_FRAMES * picture.MAX_BYTES + MAX_CHART_POINTS * 16) * 4 / 3 < 17e6


def test_each_side_is_drawn_in_its_colour_where_it_goes():
    layout = Nv12.packed(96, 64)
    grey = Image(np.full(layout.used_bytes, 128, np.uint8), layout)
    sides = read_outputs((said(drift=-4), said(drift=4)))
    for side in sides:
        side.lines, side.lead[:] = (), np.nan
    jpeg = picture.draw(picture.Picture(pair_of(1, grey).main, Pinhole.centred(96, 64, 90), (0, 0, 0), sides))
    red, _, blue = np.asarray(Pillow.open(io.BytesIO(jpeg)), int).transpose(2, 0, 1)
    assert np.nonzero(blue - red > 120)[1].mean() < 400 < 560 < np.nonzero(red - blue > 120)[1].mean()


@pytest.mark.parametrize(("errors", "side"), [((0.1, 0.11), "a"), ((0.01, 0), "b"), ((1.65, 1.650001), None)])
def test_rounding_makes_neither_side_the_closer(errors, side):
    assert closer_side(*errors) == side


def test_a_converted_point_is_where_the_side_s_warp_took_it_from():
    camera, own, drives, road = Pinhole.centred(1928, 1208, 2648), (0, 0.03, -0.02), (0, 0.01, 0.01), (20, -1.8, 1.22)
    seen = shifted(projection(camera, own), camera, own, 0.4 / road[2]) @ road
    converted = projection(camera, drives) @ Conversion.between(own, drives, 0.4).places(np.array(road))
    assert converted[:2] / converted[2] == pytest.approx(seen[:2] / seen[2], abs=1)  # in pixels; the offset is 53
    assert Conversion.between(own, own, 0) is None


def test_the_ends_of_an_axis_differ_unless_they_are_equal():
    spans = (0.07111, 1.7039), (79.962, 79.998), (20, 20)
    assert [axis_labels(*span) for span in spans] == [["0.0711", "1.7"], ["79.96", "80"], ["20", "20"]]
