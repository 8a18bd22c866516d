import pytest

from modeld.core.behaviour import Behaviour
from modeld.core.inputs import VehicleState
from modeld.core.lane_change import LaneChange
from tests.support.data import golden


def car(inputs, step):
    return {
        "speed_mps": inputs["vEgo"][step],
        "steering_torque": inputs["steeringTorque"][step],
        "left_blinker": bool(inputs["leftBlinker"][step]),
        "right_blinker": bool(inputs["rightBlinker"][step]),
        "left_blindspot": bool(inputs["leftBlindspot"][step]),
        "right_blindspot": bool(inputs["rightBlindspot"][step]),
        "steering_pressed": bool(inputs["steeringPressed"][step]),
        "lateral_active": bool(inputs["latActive"][step]),
    }


@pytest.mark.parametrize("version", ["three_state", "four_state"])
def test_golden(version):
    inputs, expected = golden("lane_change")["inputs"], golden("lane_change")[version]
    machine = LaneChange(Behaviour(finishing_state=version == "four_state"))
    for step, probability in enumerate(inputs["laneChangeProb"]):
        machine.update(VehicleState(**car(inputs, step)), probability)
        assert {name: getattr(machine, name) for name in expected} == {
            name: row[step] for name, row in expected.items()
        }, step
