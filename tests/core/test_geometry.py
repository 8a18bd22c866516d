import numpy as np
import pytest

from modeld.core.geometry import (
    AR_OX,
    NARROW_MODEL_FRAME,
    NEO,
    OS,
    WIDE_MODEL_FRAME,
    Pinhole,
    Stream,
    camera_set,
    euler_angles,
    rotation,
    warp_matrix,
)
from modeld.core.inputs import VehicleState
from modeld.core.nv12 import Nv12
from modeld.core.pairing import Frame
from modeld.core.warp import CameraIntrinsics
from modeld.util.errors import InputError
from tests.support.data import golden


def assert_same_matrix(ours, expected):
    expected = np.array(expected, np.float32)
    assert (abs(ours - expected) <= 1e-5 * abs(expected) + [[1e-4], [1e-4], [1e-9]]).all()


def test_golden_layouts():
    for case in golden("warp_matrices")["nv12"]:
        layout = Nv12.padded(case["width"], case["height"])
        assert (layout.stride, layout.uv_offset) == (case["stride"], case["stride"] * case["y_rows"])
        assert layout.device_bytes == case["size"]


def test_golden_matrices():
    for case in golden("warp_matrices")["driving"]:
        camera = getattr(camera_set(case["deviceType"], case["sensor"], 2, 2), case["camera"])
        frame = NARROW_MODEL_FRAME if case["model_frame"] == "narrow" else WIDE_MODEL_FRAME
        assert_same_matrix(warp_matrix(camera, frame, tuple(np.float32(case["rpyCalib"]).tolist())), case["matrix"])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((641, 480, 642, 642 * 480), "even"),
        ((0, 0, 0, 0), "even"),
        ((640, 480, 600, 640 * 480), "too small"),
        ((640, 480, 640, 640 * 479), "too small"),
        ((8192, 8192, 8192, 8192**2), "32 MiB"),
    ],
)
def test_impossible_layouts_are_refused(arguments, cause):
    with pytest.raises(InputError, match=cause):
        Nv12(*arguments)


@pytest.mark.parametrize(
    ("size", "cameras"), [((1344, 760), OS), ((582, 437), NEO), ((1928, 1208), AR_OX), ((640, 480), AR_OX)]
)
def test_an_unnamed_device_is_told_by_its_frames(size, cameras):
    assert camera_set("unknown", "unknown", *size) is cameras


def test_the_user_counts_over_the_camera_and_the_camera_over_the_table():
    frame = Frame(Stream.NARROW, Nv12.packed(964, 302), 0, 0, 0)
    declared = VehicleState(declared_cameras=((0, Pinhole.centred(964, 302, 700)),))
    other_size = VehicleState(declared_cameras=((0, Pinhole.centred(640, 480, 700)),))
    assert CameraIntrinsics(focal_px=500).pinhole(frame, declared).fx == 500
    assert CameraIntrinsics(wide_focal_px=500).pinhole(frame, declared).fx == 700
    assert CameraIntrinsics().pinhole(frame, other_size) == Pinhole(964, 302, 1324, 662, 482, 151)


def test_euler_angles_undo_rotation():
    assert euler_angles(rotation((0.1, -0.2, 0.3))) == pytest.approx((0.1, -0.2, 0.3))
