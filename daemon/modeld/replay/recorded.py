"""What the car itself computed and did during a segment."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from modeld.bus.inputs import enum_name
from modeld.bus.outputs import OUTPUT_SERVICES

Samples = list[tuple[int, float]]
"""Values with their times, in the order of the log."""


class Turning(IntEnum):
    """Where a yaw rate comes from, the best first."""

    LOCALIZER = 0
    CAR = 1
    ODOMETRY = 2


@dataclass
class Recorded:
    outputs: dict[int, dict[str, bytes]] = field(default_factory=dict)
    """Its model's messages, by frame id and service."""
    speeds: Samples = field(default_factory=list)
    """Negative in reverse."""
    yaw_rates: dict[Turning, Samples] = field(default_factory=lambda: defaultdict(list))
    """Positive to the right, as the model has it."""

    def add(self, service: str | None, event: Any, data: bytes) -> None:
        if service in OUTPUT_SERVICES:
            self.outputs.setdefault(getattr(event, service).frameId, {})[service] = data
        if service == "carState":
            car, time_ns = event.carState, event.logMonoTime
            reversing = enum_name(car.gearShifter, "car", "CarState", "GearShifter") == "reverse"
            self.speeds.append((time_ns, -abs(car.vEgo) if reversing else car.vEgo))
            self._turn(Turning.CAR, time_ns, -car.yawRate)
        elif service == "carControl" and len(rates := event.carControl.angularVelocity) == 3:
            self._turn(Turning.LOCALIZER, event.logMonoTime, rates[2])
        elif service == "cameraOdometry" and len(rates := event.cameraOdometry.rot) == 3:
            self._turn(Turning.ODOMETRY, event.cameraOdometry.timestampEof or event.logMonoTime, rates[2])

    def model(self, frame_id: int) -> bytes | None:
        return self.outputs.get(frame_id, {}).get("modelV2")

    @property
    def turning(self) -> Turning | None:
        """The best source that says anything. Most cars report a yaw rate of zero, always."""
        return next((source for source in Turning if any(rate for _, rate in self.yaw_rates.get(source, ()))), None)

    def _turn(self, source: Turning, time_ns: int, rate: float) -> None:
        if math.isfinite(rate):
            self.yaw_rates[source].append((time_ns, rate))
