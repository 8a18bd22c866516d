"""What the car itself computed and did during a segment, and how to read the `modelV2` of any release or fork."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

import capnp
import numpy as np

from modeld.bus.inputs import enum_name, read_event
from modeld.bus.outputs import OUTPUT_SERVICES
from modeld.core.arrays import Doubles
from modeld.core.decode import X_IDXS
from modeld.core.geometry import DEFAULT_CAMERA_HEIGHT_M, Rpy
from modeld.core.poses import Poses
from modeld_msgs import decode

LANE_LINES = 4
"""A fork may add more after these, which are not lines on the road: FrogPilot adds the middles of the next lanes."""

_SAMPLES_IN_A_SEGMENT = 1200
"""About one for each frame. Reading all of a 100 Hz service would take as long as a GPU takes for the frames."""

Samples = list[tuple[int, float]]
"""Values with their times, in the order of the log."""


class YawSource(IntEnum):
    """Where a yaw rate comes from, the best first."""

    LOCALIZER = 0
    CAR = 1
    ODOMETRY = 2


@dataclass
class Recorded:
    outputs: dict[int, dict[str, bytes]] = field(default_factory=dict)
    """Its model's messages, by frame id and service."""
    poses: Poses | None = None
    """From an offline localizer, as comma1M has them."""
    camera_offset_m: float = 0.0
    has_setup: bool = False
    """Whether `modeld record` saved it: the daemon's own frames, at their size, and the settings that it used."""
    _motion: dict[str, list[bytes]] = field(default_factory=lambda: defaultdict(list))
    """These messages are read only when asked for, since a replay needs none of them."""

    def add(self, service: str | None, payload: Any, data: bytes) -> None:
        if service in OUTPUT_SERVICES:
            self.outputs.setdefault(payload.frameId, {})[service] = data
        if service in ("carState", "carControl", "cameraOdometry", "liveCalibration"):
            self._motion[service].append(data)

    def set_up(self, calibrations: list[bytes], camera_offset_m: float) -> None:
        """Gives what the model had, where that is not what was on the bus."""
        self._motion["liveCalibration"], self.camera_offset_m = calibrations, camera_offset_m
        self.has_setup = True

    @cached_property
    def speeds(self) -> Samples:
        """Negative in reverse."""

        def speed(event: Any) -> tuple[int, float]:
            reversing = enum_name((car := event.carState).gearShifter, "car", "CarState", "GearShifter") == "reverse"
            return event.logMonoTime, -abs(car.vEgo) if reversing else car.vEgo

        return self._samples("carState", speed)

    @cached_property
    def yaw_rates(self) -> dict[YawSource, Samples]:
        """Positive to the right, as the model has it. Sources after the first that says anything are not read."""

        def odometry(event: Any) -> tuple[int, float]:
            return event.cameraOdometry.timestampEof or event.logMonoTime, _about_z(event.cameraOdometry.rot)

        def localizer(event: Any) -> tuple[int, float]:
            return event.logMonoTime, _about_z(event.carControl.angularVelocity)

        def car(event: Any) -> tuple[int, float]:
            return event.logMonoTime, -event.carState.yawRate

        rates, readers = {}, (("carControl", localizer), ("carState", car), ("cameraOdometry", odometry))
        for source, reader in zip(YawSource, readers, strict=True):
            rates[source] = self._samples(*reader)
            if any(rate for _, rate in rates[source]):
                break
        return rates

    @cached_property
    def calibrations(self) -> list[tuple[int, Rpy]]:
        """With their times, in order."""
        logged = self._motion["liveCalibration"]
        return sorted((decode(data).logMonoTime, read_event("liveCalibration", data)["calibration"]) for data in logged)

    def has(self, service: str) -> bool:
        """Whether the log has `carState`, or `carControl`."""
        return bool(self._motion.get(service))

    def model(self, frame_id: int) -> bytes | None:
        return self.outputs.get(frame_id, {}).get("modelV2")

    @property
    def yaw_source(self) -> YawSource | None:
        """The best source that shows a turn, or else a straight drive's. Most cars report zero, always."""
        logged = [source for source in YawSource if self.yaw_rates.get(source)]
        turning = [source for source in logged if any(rate for _, rate in self.yaw_rates[source])]
        return next(iter(turning or [source for source in logged if source is not YawSource.CAR]), None)

    def _samples(self, service: str, read: Callable[[Any], tuple[int, float]]) -> Samples:
        samples, messages = [], self._motion[service]
        for data in messages[:: max(1, round(len(messages) / _SAMPLES_IN_A_SEGMENT))]:
            with suppress(capnp.KjException):
                samples.append(read(decode(data)))
        return [sample for sample in samples if math.isfinite(sample[1])]


def _about_z(rates: Sequence[float]) -> float:
    return rates[2] if len(rates) == 3 else math.nan


class Lead(NamedTuple):
    probability: float
    x: float
    y: float


def leads_of(model: Any) -> list[Lead]:
    """The present lead first. A position that is not logged is NaN. Early releases have only `leads`."""
    if leads := model.leadsV3:
        return [Lead(lead.prob, next(iter(lead.x), math.nan), next(iter(lead.y), math.nan)) for lead in leads]
    return [Lead(lead.prob, *[*lead.xyva, math.nan, math.nan][:2]) for lead in model.leads]


def path_points(model: Any) -> Doubles:
    """Rows of x, y and z, at the camera's height."""
    return _points(list(model.position.x), model.position, 0.0)


def line_points(line: Any) -> Doubles:
    """Rows of x, y and z of a lane line or a road edge."""
    return _points(list(line.x) or X_IDXS.tolist(), line, DEFAULT_CAMERA_HEIGHT_M)


def ego_lines(model: Any) -> list[Doubles]:
    """The points of the left and the right line of the car's own lane. One that is not logged has none."""
    lines, absent = model.laneLines, np.empty((0, 3))
    if len(lines) == 2 and lines[0].y and lines[1].y and lines[0].y[0] < 0 < lines[1].y[0]:
        return [line_points(line) for line in lines]  # only these two are logged
    return [line_points(lines[at]) if at < len(lines) else absent for at in (1, 2)]


def _points(x: list[float], line: Any, flat_z: float) -> Doubles:
    if len(x) != len(line.y):
        return np.empty((0, 3))
    return np.array([x, list(line.y), list(line.z) if len(line.z) == len(x) else [flat_z] * len(x)]).T
