import math
import random
from dataclasses import replace

import numpy as np
import pytest

from modeld.bus.inputs import INPUT_SERVICES, apply_event
from modeld.core.geometry import VIEW_FROM_DEVICE, rotation
from modeld.core.inputs import VehicleState
from modeld_msgs import MessageError, encode


def after(service, fields, slot=None):
    apply_event(vehicle := VehicleState(), service, encode(slot or service, fields, valid=False))
    return vehicle


@pytest.mark.parametrize(
    ("service", "fields", "expected"),
    [
        ("liveCalibration", {"rpyCalib": [0, 0.5, -0.25]}, {"calibration": (0, 0.5, -0.25), "calibrations": 1}),
        ("deviceState", {"deviceType": "mici"}, {"device_type": "mici"}),
        ("deviceState", {"deviceType": 99}, {}),
        ("deviceState", {"chestnutPresent": True}, {"chestnut_present": True}),
        ("roadCameraState", {"frameId": 7, "sensor": "os04c10"}, {"camera_frame_id": 7, "sensor": "os04c10"}),
        (
            "carState",
            {"vEgo": 3, "leftBlinker": True, "rightBlindspot": True},
            {"speed_mps": 3, "left_blinker": True, "right_blindspot": True},
        ),
        ("carState", {"rightBlinker": True, "leftBlindspot": True}, {"right_blinker": True, "left_blindspot": True}),
        (
            "carState",
            {"steeringPressed": True, "steeringTorque": -2},
            {"steering_pressed": True, "steering_torque": -2},
        ),
        ("carControl", {"latActive": True}, {"lateral_active": True}),
        ("liveDelay", {"lateralDelay": 0.25}, {"lateral_delay_s": 0.25}),
        ("driverMonitoringState", {"isRHD": True}, {"right_hand_drive": True}),
        ("carParams", {"longitudinalActuatorDelay": 0.5}, {"longitudinal_delay_s": 0.5}),
    ],
)
def test_each_input(service, fields, expected):
    assert after(service, fields) == replace(VehicleState(), **expected)


def test_the_older_driver_monitoring_slot():
    assert after("driverMonitoringState", {"isRHD": True}, "driverMonitoringStateDEPRECATED").right_hand_drive


def test_a_calibration_from_before_it_had_angles():
    extrinsic = np.c_[VIEW_FROM_DEVICE @ rotation((0, 0.03, -0.02)) @ np.diag([1, -1, -1]), [0, 1.22, 0]]
    vehicle = after("liveCalibration", {"extrinsicMatrix": extrinsic.ravel().tolist()})
    assert vehicle.calibration == pytest.approx((0, 0.03, -0.02), abs=1e-6)


@pytest.mark.parametrize(
    ("service", "data", "cause"),
    [
        ("liveCalibration", encode("liveCalibration", {"rpyCalib": [0, 1]}), "2 values"),
        ("liveCalibration", encode("liveCalibration", {"rpyCalib": [0, math.nan, 0]}), "rpyCalib is nan"),
        (
            "carState",
            encode("carState", {"leftBlinker": True, "vEgo": 1, "steeringTorque": math.inf}),
            "steeringTorque",
        ),
        ("liveCalibration", encode("liveCalibration", {"rpyCalib": [0, 3, 0]}), "rpyCalib is 3, outside -1 to 1"),
        ("liveCalibration", encode("liveCalibration", {"extrinsicMatrix": [0, 0, 1] * 4}), "extrinsicMatrix's angle"),
        ("carState", encode("carState", {"leftBlinker": True, "vEgo": 1e38}), "vEgo is 1e.38"),
        ("liveDelay", encode("liveDelay", {"lateralDelay": -1}), "lateralDelay is -1"),
        ("carParams", encode("carParams", {"steerActuatorDelay": 1e6}), "steerActuatorDelay"),
        ("modeldOptics", encode("modeldOptics", {"cameras": [{"focalX": 1e38, "focalY": 1}]}), "focal length"),
        ("modeldOptics", encode("modeldOptics", {"cameras": [{"focalX": 1, "focalY": 1}] * 9}), "number of cameras"),
        pytest.param("carState", encode("carState", {}) + bytes(1 << 20), "limit of 1 MiB", id="too long"),
        ("carState", encode("carControl", {}), "holds carControl"),
        ("carState", b"rubbish", "not a Cap'n Proto message"),
    ],
)
def test_an_invalid_message_changes_nothing(service, data, cause):
    with pytest.raises(MessageError, match=cause):
        apply_event(vehicle := VehicleState(), service, data)
    assert vehicle == VehicleState()


@pytest.mark.parametrize("service", INPUT_SERVICES)
def test_damage_is_only_ever_a_message_error(service):
    chance, refused = random.Random(0), 0
    fields = {"liveCalibration": {"rpyCalib": [0, 0, 0]}, "modeldOptics": {"cameras": [{"focalX": 1, "focalY": 1}]}}
    for _ in range(300):
        data = bytearray(encode(service, fields.get(service, {})))
        for _ in range(3):
            data[chance.randrange(len(data))] = chance.randrange(256)
        try:
            apply_event(VehicleState(), service, bytes(data))
        except MessageError:
            refused += 1
    assert 0 < refused < 300
