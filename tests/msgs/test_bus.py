import pytest

from modeld_msgs import Bus


@pytest.mark.parametrize(
    ("service", "fnv", "renamed", "std"),
    [
        ("modelV2", 58537, 58537, 27098),
        ("drivingModelData", 49244, 49244, 31971),
        ("cameraOdometry", 50972, 50972, 8136),
        ("liveCalibration", 36768, 32584, 31676),
        ("roadCameraState", 12432, 20911, 37524),
        ("driverCameraState", 46980, 15833, 9105),
        ("carState", 9041, 9041, 43447),
        ("driverMonitoringState", 31369, 31369, 43705),
        ("roadEncodeData", 51336, 52737, 24277),
    ],
)
def test_ports_are_openpilots(service, fnv, renamed, std):
    buses = Bus(), Bus(renamed=True), Bus(port_scheme="std")
    assert [bus.endpoint(service) for bus in buses] == [f"tcp://127.0.0.1:{port}" for port in (fnv, renamed, std)]


def test_other_endpoints():
    assert Bus().stream_endpoint(2) == "tcp://127.0.0.1:9002"
    assert Bus(ports={"modelV2": 8050}).endpoint("modelV2") == "tcp://127.0.0.1:8050"
    assert Bus("ipc:///run/bus/", renamed=True).endpoint("liveDelay") == "ipc:///run/bus/lateralDelay"


@pytest.mark.parametrize("address", ["127.0.0.1", "tcp://127.0.0.1:8000", "ipc://relative", ""])
def test_a_wrong_address_shows_the_right_forms(address):
    with pytest.raises(ValueError, match="tcp://HOST"):
        Bus(address)
