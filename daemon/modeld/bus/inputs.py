"""Updates the `VehicleState` from input messages and params, after checking their values."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

import capnp
import numpy as np

from modeld.core.geometry import (
    DEFAULT_CAMERA_HEIGHT_M,
    MAX_ANGLE_RAD,
    MAX_HEIGHT_M,
    MIN_HEIGHT_M,
    VIEW_FROM_DEVICE,
    Pinhole,
    euler_angles,
)
from modeld.core.inputs import MAX_CAMERA_OFFSET_M, MAX_DELAY_S, VehicleState
from modeld.util.errors import InputError
from modeld_msgs import MessageError, decode, decode_car_params, schema, service_of

Fields = dict[str, Any]

INPUT_PARAMS = ("CameraOffset", "LagdToggle", "LagdToggleDelay", "LagdValueCache")
"""sunnypilot's params that adjust the model's inputs."""
MAX_INPUT_BYTES = 1 << 20

_DEFAULT_ADDED_DELAY_S = 0.2
# Far above any real value, and far below what would overflow a float16 network.
_MAX_SPEED_MPS, _MAX_TORQUE, _MAX_CURVATURE = 200, 1e6, 1
_MAX_FOCAL_PX, _MAX_CAMERAS = 1e6, 8


def within(value: float, name: str, low: float, high: float) -> float:
    if not low <= value <= high:
        raise MessageError(f"its {name} is {value:g}, outside {low:g} to {high:g}")
    return value


def _delay(message: Any, name: str) -> float:
    return within(getattr(message, name), name, 0, MAX_DELAY_S)


def _angles(values: Iterable[float], name: str) -> tuple[float, ...]:
    return tuple(within(angle, name, -MAX_ANGLE_RAD, MAX_ANGLE_RAD) for angle in values)


@cache
def _enum_names(file: str, struct: str, enum: str) -> dict[int, str]:
    enumerants = getattr(getattr(schema(file), struct), enum).schema.enumerants
    return {number: name for name, number in enumerants.items()}


def enum_name(value: Any, *enum: str) -> str:
    """A value that is newer than our schema reads as unknown."""
    return _enum_names(*enum).get(value.raw, "unknown")


def _calibration_angles(message: Any) -> Fields:
    if not message.rpyCalib and len(message.extrinsicMatrix) == 12:  # before mid 2019
        values = [within(value, "extrinsicMatrix", -10, 10) for value in message.extrinsicMatrix]
        device_from_road = VIEW_FROM_DEVICE.T @ np.reshape(values, (3, 4))[:, :3] * (1, -1, -1)
        return {"calibration": _angles(euler_angles(device_from_road), "extrinsicMatrix's angle")}
    if len(message.rpyCalib) != 3:
        raise MessageError(f"its rpyCalib has {len(message.rpyCalib)} values, not 3")
    return {"calibration": _angles(message.rpyCalib, "rpyCalib")}


def _live_calibration(message: Any) -> Fields:
    """An implausible height gets the default. Only the camera offset needs it, so the angles are still used."""
    height_m = next(iter(message.height), 0.0)
    status = enum_name(message.calStatus, "camera", "LiveCalibrationData", "Status")
    return _calibration_angles(message) | {
        "calibration_progress": 1.0 if status == "calibrated" else min(max(message.calPerc / 100, 0), 1),
        "calibration_rejected": status == "invalid",
        "camera_height_m": height_m if MIN_HEIGHT_M < height_m < MAX_HEIGHT_M else DEFAULT_CAMERA_HEIGHT_M,
    }


def _car_state(message: Any) -> Fields:
    return {
        "speed_mps": within(message.vEgo, "vEgo", -_MAX_SPEED_MPS, _MAX_SPEED_MPS),
        "left_blinker": message.leftBlinker,
        "right_blinker": message.rightBlinker,
        "left_blindspot": message.leftBlindspot,
        "right_blindspot": message.rightBlindspot,
        "steering_pressed": message.steeringPressed,
        "steering_torque": within(message.steeringTorque, "steeringTorque", -_MAX_TORQUE, _MAX_TORQUE),
    }


def _car_control(message: Any) -> Fields:
    """An implausible curvature reads as 0. Only sunnypilot's rules need it, so the other fields are still used."""
    curvature = message.currentCurvature
    return {
        "lateral_active": message.latActive,
        "longitudinal_active": message.longActive,
        "curvature": curvature if abs(curvature) <= _MAX_CURVATURE else 0.0,
    }


def _camera_state(message: Any) -> Fields:
    sensor = enum_name(message.sensor, "camera", "FrameData", "ImageSensor")
    return {"camera_frame_id": message.frameId, "sensor": sensor}


def _device(message: Any) -> Fields:
    device_type = enum_name(message.deviceType, "device", "InitData", "DeviceType")
    known = {} if device_type == "unknown" else {"device_type": device_type}
    return {"chestnut_present": message.chestnutPresent, **known}


def declaration(stream: int, camera: Pinhole) -> dict[str, Any]:
    """One of `modeldOptics`' cameras. A lens is not sent, since a daemon compiles its own into its warp."""
    size = {"width": camera.width, "height": camera.height}
    centre = {"offCentreX": camera.cx - camera.width / 2, "offCentreY": camera.cy - camera.height / 2}
    focal = {"focalX": camera.fx, "focalY": camera.fy}
    return {"stream": int(stream), **size, **focal, **centre, "aboveRoad": camera.above_road_m or 0.0}


def _intrinsics(message: Any) -> Fields:
    def pinhole(camera: Any) -> Pinhole:
        fx, fy = (within(focal, "focal length", 1, _MAX_FOCAL_PX) for focal in (camera.focalX, camera.focalY))
        cx = camera.width / 2 + within(camera.offCentreX, "offCentreX", -camera.width, camera.width)
        cy = camera.height / 2 + within(camera.offCentreY, "offCentreY", -camera.height, camera.height)
        above_road_m = camera.aboveRoad and within(camera.aboveRoad, "aboveRoad", MIN_HEIGHT_M, MAX_HEIGHT_M)
        return Pinhole(camera.width, camera.height, fx, fy, cx, cy, above_road_m=above_road_m or None)

    within(len(message.cameras), "number of cameras", 0, _MAX_CAMERAS)
    return {"declared_cameras": tuple((camera.stream, pinhole(camera)) for camera in message.cameras)}


def _car_params(message: Any) -> Fields:
    return {
        "longitudinal_delay_s": _delay(message, "longitudinalActuatorDelay"),
        "steering_delay_s": _delay(message, "steerActuatorDelay"),
    }


_READERS: dict[str, Callable[[Any], Fields]] = {
    "liveCalibration": _live_calibration,
    "deviceState": _device,
    "roadCameraState": _camera_state,
    "carState": _car_state,
    "carControl": _car_control,
    "liveDelay": lambda message: {"lateral_delay_s": _delay(message, "lateralDelay")},
    "driverMonitoringState": lambda message: {"right_hand_drive": message.isRHD},
    "carParams": _car_params,
    "modeldOptics": _intrinsics,
}
INPUT_SERVICES = tuple(_READERS)
INPUT_SLOTS = {name: name for name in _READERS} | {"driverMonitoringStateDEPRECATED": "driverMonitoringState"}
"""The input service for each of an event's members."""


def input_service(event: Any) -> str | None:
    """The input service that carries this event, if any does."""
    return INPUT_SLOTS.get(service_of(event) or "")


def apply_event(vehicle: VehicleState, service: str, data: bytes) -> None:
    """Raises `MessageError`, and changes nothing, if the message is invalid."""
    apply_fields(vehicle, service, read_event(service, data))


def read_event(service: str, data: bytes, payload: Any = None) -> Fields:
    """What it sets in the `VehicleState`. `payload` saves decoding it again."""
    if len(data) > MAX_INPUT_BYTES:
        raise MessageError(f"its {len(data)} bytes are over the limit of {MAX_INPUT_BYTES >> 20} MiB")
    try:
        if payload is None:
            if input_service(event := decode(data)) != service:
                raise MessageError(f"it holds {service_of(event) or 'an unknown service'}")
            payload = getattr(event, event.which())
        return _READERS[service](payload)
    except capnp.KjException as error:
        raise MessageError("it is damaged") from error


def apply_fields(vehicle: VehicleState, service: str, fields: Fields) -> None:
    for name, value in fields.items():
        setattr(vehicle, name, value)
    vehicle.calibrations += service == "liveCalibration"


def apply_car_params(vehicle: VehicleState, data: bytes) -> None:
    try:
        apply_fields(vehicle, "carParams", _car_params(decode_car_params(data)))
    except capnp.KjException as error:
        raise MessageError("it is damaged") from error


def apply_params(vehicle: VehicleState, values: Mapping[str, bytes | None]) -> None:
    """Applies each valid param, and then raises `InputError` for the first invalid one, which changes nothing."""
    errors = []

    def number(key: str, low: float, high: float, default: float, current: float) -> float:
        try:
            value = float(text) if (text := values.get(key)) else default
        except ValueError:
            value = math.nan
        if low <= value <= high:
            return value
        errors.append(f"{key} holds {text!r:.40}, not a number from {low:g} to {high:g}")
        return current

    if "CameraOffset" in values:
        limit = MAX_CAMERA_OFFSET_M
        vehicle.camera_offset_m = number("CameraOffset", -limit, limit, 0.0, vehicle.camera_offset_m)
    vehicle.saved_lateral_delay_s = number("LagdValueCache", 0, MAX_DELAY_S, 0.0, vehicle.saved_lateral_delay_s)
    current_s = _DEFAULT_ADDED_DELAY_S if vehicle.added_lateral_delay_s is None else vehicle.added_lateral_delay_s
    added_s = number("LagdToggleDelay", 0, MAX_DELAY_S, _DEFAULT_ADDED_DELAY_S, current_s)
    if (learned := (values.get("LagdToggle") or b"1").strip()) in (b"0", b"1"):
        vehicle.added_lateral_delay_s = None if learned == b"1" else added_s
    else:
        errors.append(f"LagdToggle holds {learned!r:.40}, not 0 or 1")
    if errors:
        raise InputError(errors[0])
