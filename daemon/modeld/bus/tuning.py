"""From the params that tune the model's inputs to the `VehicleState`. But for CarParams, they are sunnypilot's."""

import math
from collections.abc import Mapping

from modeld.core.inputs import MAX_CAMERA_OFFSET_M, MAX_DELAY_S, VehicleState
from modeld.util.errors import InputError

TUNING_KEYS = ("CameraOffset", "LagdToggle", "LagdToggleDelay", "LagdValueCache")

_USUAL_ADDED_DELAY_S = 0.2


def apply_tuning(vehicle: VehicleState, values: Mapping[str, bytes | None]) -> None:
    """Applies every sound value, and then raises for the first that is not. Such a key changes nothing."""
    faults = []

    def number(key: str, low: float, high: float, unset: float, now: float) -> float:
        try:
            value = float(text) if (text := values.get(key)) else unset
        except ValueError:
            value = math.nan
        if low <= value <= high:
            return value
        faults.append(f"{key} holds {text!r:.40}, not a number from {low:g} to {high:g}")
        return now

    if "CameraOffset" in values:
        limit = MAX_CAMERA_OFFSET_M
        vehicle.camera_offset_m = number("CameraOffset", -limit, limit, 0.0, vehicle.camera_offset_m)
    vehicle.saved_lateral_delay_s = number("LagdValueCache", 0, MAX_DELAY_S, 0.0, vehicle.saved_lateral_delay_s)
    was_s = _USUAL_ADDED_DELAY_S if vehicle.added_lateral_delay_s is None else vehicle.added_lateral_delay_s
    added_s = number("LagdToggleDelay", 0, MAX_DELAY_S, _USUAL_ADDED_DELAY_S, was_s)
    if (learned := (values.get("LagdToggle") or b"1").strip()) in (b"0", b"1"):
        vehicle.added_lateral_delay_s = None if learned == b"1" else added_s
    else:
        faults.append(f"LagdToggle holds {learned!r:.40}, not 0 or 1")
    if faults:
        raise InputError(faults[0])
