"""What a step knows besides its frames."""

from dataclasses import dataclass

import numpy as np

from modeld.core.arrays import Floats
from modeld.core.geometry import Pinhole, Rpy

DEFAULT_LONGITUDINAL_DELAY_S = 0.15
DEFAULT_CAMERA_HEIGHT_M = 1.22
MAX_CAMERA_OFFSET_M, MAX_DELAY_S = 2, 10
DESIRES = 8


@dataclass(slots=True)
class VehicleState:
    """The latest word from the car and the device. What was never heard keeps its default."""

    calibration: Rpy | None = None
    calibrations: int = 0
    """How many calibration messages have been heard."""
    camera_height_m: float = DEFAULT_CAMERA_HEIGHT_M
    camera_offset_m: float = 0.0
    device_type: str = "unknown"
    chestnut_present: bool = False
    """Whether comma's external GPU is plugged in."""
    sensor: str = "unknown"
    declared_cameras: tuple[tuple[int, Pinhole], ...] = ()
    camera_frame_id: int = 0
    right_hand_drive: bool = False
    lateral_delay_s: float | None = None
    """The live estimate."""
    saved_lateral_delay_s: float = 0.0
    fixed_lateral_delay_s: float | None = None
    added_lateral_delay_s: float | None = None
    """If set, the lateral delay is this plus `steering_delay_s`."""
    steering_delay_s: float = 0.0
    longitudinal_delay_s: float = DEFAULT_LONGITUDINAL_DELAY_S
    speed_mps: float = 0.0
    left_blinker: bool = False
    right_blinker: bool = False
    left_blindspot: bool = False
    right_blindspot: bool = False
    steering_pressed: bool = False
    steering_torque: float = 0.0
    curvature: float = 0.0
    """What the car is driving now, in 1/m."""
    lateral_active: bool = False
    longitudinal_active: bool = False


class StepInputs:
    """The small inputs of one step, as named views of one vector, so that they travel in one copy."""

    WARPS = slice(0, 18)
    DESIRE = slice(18, 26)
    TRAFFIC_CONVENTION = slice(26, 28)
    ACTION_T = slice(28, 30)
    LATERAL_CONTROL = slice(30, 32)
    PLANNER_STATE = slice(32, 36)
    CALIBRATION = slice(36, 39)
    SIZE = 39

    def __init__(self, values: Floats | None = None) -> None:
        self.values: Floats = np.zeros(self.SIZE, np.float32) if values is None else values
        self.warps = self.values[self.WARPS].reshape(2, 3, 3)
        self.desire = self.values[self.DESIRE]
        self.traffic_convention = self.values[self.TRAFFIC_CONVENTION]
        self.action_t = self.values[self.ACTION_T]
        self.lateral_control = self.values[self.LATERAL_CONTROL]
        self.planner_state = self.values[self.PLANNER_STATE]
        self.calibration = self.values[self.CALIBRATION]
