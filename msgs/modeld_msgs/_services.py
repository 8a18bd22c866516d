"""The services that modeld reads or writes."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType


@dataclass(frozen=True)
class Service:
    name: str
    rate_hz: float
    renamed: str | None = None
    """Its name in openpilot from the second half of 2026, which changes its port but not its messages."""


SERVICES: Mapping[str, Service] = MappingProxyType(
    {
        service.name: service
        for service in (
            Service("modelV2", 20),
            Service("drivingModelData", 20),
            Service("cameraOdometry", 20),
            Service("driverStateV2", 20),
            Service("modeldTiming", 20),
            Service("modeldStatus", 1),
            Service("modeldOptics", 1),
            Service("modelManagerSP", 1),
            Service("liveCalibration", 4, "extrinsicsCalibration"),
            Service("liveDelay", 4, "lateralDelay"),
            Service("deviceState", 2),
            Service("carState", 100),
            Service("carControl", 100),
            Service("carParams", 0.02),
            Service("driverMonitoringState", 20),
            Service("roadCameraState", 20, "narrowRoadCameraState"),
            Service("wideRoadCameraState", 20),
            Service("driverCameraState", 20, "cabinCameraState"),
            Service("roadEncodeIdx", 20, "narrowRoadEncodeIdx"),
            Service("wideRoadEncodeIdx", 20),
            Service("driverEncodeIdx", 20, "cabinEncodeIdx"),
            Service("roadEncodeData", 20, "narrowRoadEncodeData"),
            Service("wideRoadEncodeData", 20),
            Service("driverEncodeData", 20, "cabinEncodeData"),
        )
    }
)
