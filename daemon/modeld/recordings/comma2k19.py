"""The comma2k19 data set. Its arrays say more than its logs, which predate frame times and calibration angles."""

import math
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from modeld.bus.inputs import apply_event
from modeld.core.inputs import VehicleState
from modeld.recordings.notes import Notes
from modeld.recordings.recorded import Samples, Turning
from modeld.recordings.segment_log import SegmentLog
from modeld.recordings.sources import Segment
from modeld.recordings.stamps import FRAMES_PER_SEGMENT, IndexEntry, Stamp
from modeld.recordings.ticks import Logged
from modeld_msgs import MessageError

_FRAME_TIMES, _ORIENTATIONS, _VELOCITIES, _SPEED_TIMES, _SPEEDS = ARRAYS = (
    "global_pose/frame_times",
    "global_pose/frame_orientations",
    "global_pose/frame_velocities",
    "processed_log/CAN/speed/t",
    "processed_log/CAN/speed/value",
)
_MIN_SPEED_MPS = 5
_MAX_TIME_S, _MAX_SPEED_MPS, _MAX_QUATERNION_PART = 4e9, 200, 2
"""An array with a larger value is damaged."""


def read_comma2k19(segment: Segment, notes: Notes) -> SegmentLog | None:
    """None if the segment is not of that data set."""

    def array(name: str, limit: float, columns: int = 1) -> NDArray[Any]:
        path = segment.folder / name
        try:
            values = np.array(np.load(path, mmap_mode="r"), np.float64).reshape(-1, columns)
            if (abs(values) <= limit).all():
                return values
        except FileNotFoundError:
            return np.empty((0, columns))
        except (OSError, ValueError, EOFError):
            pass
        notes.warn(f"{path} is damaged; going on without it")
        return np.empty((0, columns))

    def nanoseconds(name: str) -> list[int]:
        return [max(0, round(time_s * 1e9)) for time_s in array(name, _MAX_TIME_S)[:, 0]]

    if not (times_ns := nanoseconds(_FRAME_TIMES)):
        return None
    log, first_id = SegmentLog(), FRAMES_PER_SEGMENT * (segment.number or 0)
    notes.assume(f"{segment.name}: comma2k19's arrays have no frame ids; counting from {first_id}")
    log.indexes["roadEncodeIdx"] = [
        IndexEntry(0, position, Stamp.ending(first_id + position, time_ns), time_ns)
        for position, time_ns in enumerate(times_ns)
    ]
    speeds_mps = array(_SPEEDS, _MAX_SPEED_MPS)[:, 0].tolist()
    log.recorded.speeds = speeds = list(zip(nanoseconds(_SPEED_TIMES), speeds_mps, strict=False))
    log.events = sorted(Logged.made(time_ns, "carState", {"vEgo": speed}) for time_ns, speed in speeds)
    log.at_start.append(Logged.made(0, "deviceState", {"deviceType": "neo"}))
    if len(orientations := array(_ORIENTATIONS, _MAX_QUATERNION_PART, 4)) == len(times_ns):
        log.recorded.yaw_rates[Turning.LOCALIZER] = _yaw_rates(times_ns, orientations)
    if rpy := _mounting(orientations, array(_VELOCITIES, _MAX_SPEED_MPS, 3)):
        calibration = Logged.made(0, "liveCalibration", {"rpyCalib": rpy, "calStatus": "calibrated"})
        try:
            apply_event(VehicleState(), calibration.service, calibration.data)
            log.events.insert(0, calibration)
        except MessageError as error:
            notes.warn(f"{segment.name}: ignoring the calibration that its poses imply, because {error}")
    return log


def _yaw_rates(times_ns: list[int], orientations: NDArray[Any]) -> Samples:
    """From the rotation between each two frames, about the camera's downward axis."""
    before, after = orientations[:-1], orientations[1:]
    axis = before[:, :1] * after[:, 1:] - after[:, :1] * before[:, 1:] - np.cross(before[:, 1:], after[:, 1:])
    angles = 2 * axis[:, 2] * np.sign((before * after).sum(axis=1))  # a quaternion and its negative are one rotation
    steps = zip(pairwise(times_ns), angles.tolist(), strict=True)
    return [((start + end) // 2, angle / (end - start) * 1e9) for (start, end), angle in steps if end > start]


def _mounting(orientations: NDArray[Any], velocities: NDArray[Any]) -> list[float] | None:
    """The calibration, from the direction in which the camera saw itself travel."""
    if len(orientations) != len(velocities) or not (fast := np.linalg.norm(velocities, axis=1) > _MIN_SPEED_MPS).any():
        return None
    # Rotating by the conjugate quaternion takes the velocity from Earth's frame to the camera's.
    scalar, axis, velocity = orientations[fast, :1], -orientations[fast, 1:], velocities[fast]
    forward, right, down = (velocity + 2 * np.cross(axis, np.cross(axis, velocity) + scalar * velocity)).sum(axis=0)
    return [0.0, -math.atan2(down, math.hypot(forward, right)), math.atan2(right, forward)]
