import numpy as np
import pytest

from modeld.core.calibrator import Calibrator
from modeld.core.geometry import rotation
from modeld.core.inputs import VehicleState
from modeld.recordings.base import Diagnostics
from modeld.recordings.logs import read_log
from modeld_msgs import decode, service_of
from tests.support.data import reference

SURE = np.full(6, 0.01, np.float32)


def pose(forward=20.0, yaw_rate=0.0):
    return np.float32([forward, 0, 0, 0, 0, yaw_rate])


def test_it_converges_while_its_estimate_changes_the_warp():
    truth, vehicle, calibrator = (0.0, 0.05, -0.03), VehicleState(), Calibrator()
    random = np.random.default_rng(0)
    for _ in range(200):
        velocity = rotation(vehicle.calibration or (0, 0, 0)).T @ rotation(truth) @ (20, 0, 0)
        calibrator.update(vehicle, np.float32([*(velocity + random.normal(0, 0.05, 3)), 0, 0, 0]), SURE)
    assert vehicle.calibration == pytest.approx(truth, abs=1e-3)


@pytest.mark.parametrize(
    ("motion", "std"),
    [(pose(forward=5), SURE), (pose(forward=-20), SURE), (pose(yaw_rate=0.05), SURE), (pose(), 50 * SURE)],
)
def test_slow_turning_or_unsure_driving_is_not_used(motion, std):
    assert not Calibrator().observe((0, 0, 0), motion, std)


def test_it_agrees_with_a_real_cars_calibration():
    events = sorted(
        map(decode, read_log(reference("data/real/demo--0/qlog.bz2"), Diagnostics())),
        key=lambda event: event.logMonoTime,
    )
    calibrator, calibration = Calibrator(), (0.0, 0.0, 0.0)
    for event in events:
        if service_of(event) == "liveCalibration":
            calibration = tuple(event.liveCalibration.rpyCalib)
        elif service_of(event) == "cameraOdometry":
            seen = event.cameraOdometry
            calibrator.observe(
                calibration, np.float32([*seen.trans, *seen.rot]), np.float32([*seen.transStd, *seen.rotStd])
            )
    print("ours", calibrator.estimate, "the car's", calibration)
    assert calibrator.estimate == pytest.approx(calibration, abs=0.003)
    assert max(map(abs, calibration)) > 0.02
