import numpy as np
import pytest

from modeld.core.decode import X_IDXS
from modeld.core.inputs import VehicleState
from modeld.core.warp import CameraIntrinsics
from modeld.devtools.demo.drive import road_frames
from modeld.devtools.demo.scene import CAMERA_HEIGHT_M, Scene
from modeld.recordings.base import Diagnostics, ReadOptions
from modeld.recordings.reader import read_frames
from modeld.recordings.sources import find_drives
from modeld.replay.overlay import Overlay, project
from modeld.replay.steps import steps_of
from modeld_msgs import decode, encode
from tests.support.data import reference

SCENE = Scene(solid=1.0, curvature=0.002, yellow=0.0, line_width=0.3)


@pytest.fixture(scope="module")
def draw():
    (step,) = steps_of(road_frames([SCENE]), VehicleState())
    overlay = Overlay(step.frame.pair.main.layout, CameraIntrinsics())
    return lambda fields: np.asarray(overlay.draw(step, decode(encode("modelV2", fields)).modelV2, "<b>\x1b"), int)


def true_line(index):
    return {"x": X_IDXS.tolist(), "y": (SCENE.line(index) + SCENE.bend(X_IDXS)).tolist(), "z": [CAMERA_HEIGHT_M] * 33}


def test_true_lines_are_drawn_on_the_paint_by_probability(draw):
    bare = draw({})
    sure, unsure = (
        abs(draw({"laneLines": [true_line(0), true_line(1)], "laneLineProbs": [p, p]}) - bare).sum(axis=2)
        for p in (1, 0.3)
    )
    assert (sure > 0).sum() > 3000
    assert (bare[sure > 0].min(axis=1) > 170).mean() > 0.9
    assert unsure.sum() == pytest.approx(0.3 * sure.sum(), rel=0.1)


def test_a_forks_message_is_drawn_like_the_usual_one(draw):
    lines = [true_line(index) for index in (-1, 0, 1, 2)]
    usual = {"laneLines": lines, "laneLineProbs": [1] * 4, "roadEdges": lines[:1], "roadEdgeStds": [0]}
    usual["leadsV3"] = [{"prob": 1, "x": [20], "y": [1]}]
    expected = draw(usual)
    for change in (
        {"laneLines": [*lines, true_line(-0.5), true_line(1.5)], "laneLineProbs": [1] * 6},
        {"laneLineProbs": [], "roadEdgeStds": []},
        {"laneLines": [{axis: values[:28] for axis, values in line.items()} for line in lines]},
        {"laneLines": [{"y": line["y"]} for line in lines]},
        {"leadsV3": [], "leads": [{"prob": 1, "xyva": [20, 1, 0, 0]}]},
    ):
        assert (draw(usual | change) != expected).any(axis=2).sum() < 20, change


def test_rubbish_is_drawn_as_nothing_rather_than_a_crash(draw):
    line = {"x": [np.nan, 5, np.inf], "y": [1e38, np.nan, 0], "z": [0, 0, -np.inf]}
    lead = {"prob": 1, "x": [np.inf], "y": [np.nan]}
    fields = {
        "position": line,
        "laneLines": [line, {"x": [1, 9]}],
        "laneLineProbs": [np.nan, 9],
        "leadsV3": [lead, {"prob": 1}],
    }
    assert (draw(fields) == draw({})).all()


def test_a_real_cars_lines_lie_on_the_roads_markings():
    """Across each likely line, the picture is brightest where the line is projected."""
    diagnostics, profiles, offsets_m = Diagnostics(), [], np.linspace(-0.8, 0.8, 17)
    (drive,) = find_drives([str(reference("data/real/demo--0"))], diagnostics)
    for frame, vehicle, *_ in steps_of(read_frames(drive, ReadOptions(), diagnostics), VehicleState()):
        if not (recorded := frame.recorded.model((main := frame.pair.main).frame_id)):
            continue
        model, camera = decode(recorded).modelV2, CameraIntrinsics().pinhole(main, vehicle)
        luma = main.layout.planes(main.pixels)[0]
        for line in (model.laneLines[side] for side in (1, 2) if model.laneLineProbs[side] > 0.5):
            for i in range(7, 12):  # 9 to 23 m
                points = np.array([(line.x[i], line.y[i] + offset, line.z[i]) for offset in offsets_m])
                u, v = np.round(project(points, camera, vehicle.calibration)).astype(int).T
                profiles.append(luma[v.clip(0, luma.shape[0] - 1), u.clip(0, luma.shape[1] - 1)])
    assert len(profiles) > 50
    assert abs(offsets_m[np.mean(profiles, axis=0).argmax()]) < 0.15
