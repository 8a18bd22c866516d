"""The comma2k19 data set. Its arrays say more than its logs, which predate frame times and calibration angles."""

import math
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from modeld.replay.notes import Notes
from modeld.replay.recorded import Samples, Turning
from modeld.replay.segment_log import SegmentLog
from modeld.replay.sources import Segment
from modeld.replay.stamps import IndexEntry, Stamp
from modeld.replay.ticks import Logged

FRAMES_PER_SEGMENT = 1200
_FRAME_TIMES, _ORIENTATIONS, _VELOCITIES, _SPEED_TIMES, _SPEEDS = ARRAYS = (
    "global_pose/frame_times",
    "global_pose/frame_orientations",
    "global_pose/frame_velocities",
    "processed_log/CAN/speed/t",
    "processed_log/CAN/speed/value",
)
_MIN_SPEED_MPS = 5


def read_comma2k19(segment: Segment, notes: Notes) -> SegmentLog | None:
    """None if the segment is not of that data set."""

    def array(name: str, columns: int = 1) -> NDArray[Any]:
        path = segment.folder / name
        try:
            values = np.array(np.load(path, mmap_mode="r"), np.float64).reshape(-1, columns)
            if np.isfinite(values).all():
                return values
        except FileNotFoundError:
            return np.empty((0, columns))
        except (OSError, ValueError, EOFError):
            pass
        notes.warn(f"{path} is damaged; going on without it")
        return np.empty((0, columns))

    def nanoseconds(name: str) -> list[int]:
        return [max(0, round(time_s * 1e9)) for time_s in array(name)[:, 0]]

    if not (times_ns := nanoseconds(_FRAME_TIMES)):
        return None
    log, first_id = SegmentLog(), FRAMES_PER_SEGMENT * (segment.number or 0)
    log.indexes["roadEncodeIdx"] = [
        IndexEntry(0, position, Stamp.ending(first_id + position, time_ns), time_ns)
        for position, time_ns in enumerate(times_ns)
    ]
    log.recorded.speeds = speeds = list(zip(nanoseconds(_SPEED_TIMES), array(_SPEEDS)[:, 0].tolist(), strict=False))
    log.events = sorted(Logged.made(time_ns, "carState", {"vEgo": speed}) for time_ns, speed in speeds)
    log.at_start.append(Logged.made(0, "deviceState", {"deviceType": "neo"}))
    if len(orientations := array(_ORIENTATIONS, 4)) == len(times_ns):
        log.recorded.yaw_rates[Turning.LOCALIZER] = _yaw_rates(times_ns, orientations)
    if rpy := _mounting(orientations, array(_VELOCITIES, 3)):
        log.events.insert(0, Logged.made(0, "liveCalibration", {"rpyCalib": rpy, "calStatus": "calibrated"}))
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
