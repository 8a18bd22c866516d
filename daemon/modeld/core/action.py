"""What the controls get from a prediction: the action, the hard-brake warning and the confidence class.

The action is computed in float64, because float32 loses too much precision.
"""

import math
import operator
from bisect import bisect_right
from collections import deque
from enum import IntEnum
from typing import NamedTuple

from modeld.core.arrays import Floats
from modeld.core.behaviour import STEP_S, Behaviour
from modeld.core.decode import T_IDXS, Prediction
from modeld.core.inputs import VehicleState, horizons_s

_TIMES_S: list[float] = T_IDXS.tolist()
_SPEED, _ACCELERATION, _YAW, _YAW_RATE = 3, 6, 11, 14  # columns of the plan
_HORIZON_FLOOR_S = 0.3  # over a shorter time the plan's noise would dominate
STANDSTILL_MPS = 0.3
_PULL_AWAY_MPS2 = 0.1
_STOPPED_MPS = 0.05
_FIXED_ACTION_SCALE = 100


class Action(NamedTuple):
    curvature: float = 0.0
    acceleration: float = 0.0
    should_stop: bool = False


def next_action(prediction: Prediction, vehicle: VehicleState, behaviour: Behaviour, previous: Action) -> Action:
    speed = max(vehicle.speed_mps, 0.0)
    lateral_s, longitudinal_s = horizons_s(vehicle, behaviour)
    from_car = behaviour.inactive_curvature == "car" and not vehicle.lateral_active
    curvature = vehicle.curvature if from_car else previous.curvature
    if speed > STANDSTILL_MPS or not behaviour.curvature_hold:
        wanted = _curvature(prediction, behaviour, max(speed, 1.0), lateral_s)
        curvature = _smooth(wanted, curvature, behaviour.lateral_smoothing_s)
    if not behaviour.longitudinal_action:
        return Action(curvature)
    acceleration = _acceleration(prediction, behaviour, longitudinal_s)
    return Action(
        curvature,
        _smooth(acceleration, previous.acceleration, behaviour.longitudinal_smoothing_s),
        _should_stop(prediction, behaviour, speed, acceleration, longitudinal_s),
    )


def _curvature(prediction: Prediction, behaviour: Behaviour, speed: float, horizon_s: float) -> float:
    if prediction.action.size:
        scale = speed**2 if behaviour.action_scale == "speed" else _FIXED_ACTION_SCALE
        return float(prediction.action[0]) / scale
    if prediction.curvature.size and behaviour.curvature == "head":
        return float(prediction.curvature[0])
    plan: Floats = prediction.plan
    return (2 * _mean_rate(plan, _YAW, 0.0, horizon_s, behaviour) - plan.item(0, _YAW_RATE)) / speed


def _acceleration(prediction: Prediction, behaviour: Behaviour, horizon_s: float) -> float:
    if prediction.action.size:
        return float(prediction.action[1])
    plan: Floats = prediction.plan
    return 2 * _mean_rate(plan, _SPEED, plan.item(0, _SPEED), horizon_s, behaviour) - plan.item(0, _ACCELERATION)


def _should_stop(
    prediction: Prediction, behaviour: Behaviour, speed: float, acceleration: float, horizon_s: float
) -> bool:
    rule, plan = "car" if prediction.action.size else behaviour.stop_speed, prediction.plan
    if rule == "horizon":
        return max(_at(plan, _SPEED, horizon_s), _at(plan, _SPEED, horizon_s + 1)) < _STOPPED_MPS
    return (plan.item(0, _SPEED) if rule == "plan" else speed) < STANDSTILL_MPS and acceleration < _PULL_AWAY_MPS2


def _mean_rate(plan: Floats, column: int, start: float, horizon_s: float, behaviour: Behaviour) -> float:
    # No release has a horizon under one step, but overrides could make it zero.
    time_s = max(horizon_s, _HORIZON_FLOOR_S if behaviour.horizon_floor else STEP_S)
    return (_at(plan, column, time_s) - start) / time_s


def _at(plan: Floats, column: int, time_s: float) -> float:
    after = min(bisect_right(_TIMES_S, time_s), len(_TIMES_S) - 1)
    share = min((time_s - _TIMES_S[after - 1]) / (_TIMES_S[after] - _TIMES_S[after - 1]), 1.0)
    first, second = plan.item(after - 1, column), plan.item(after, column)
    return first + share * (second - first)


def _smooth(value: float, previous: float, time_constant_s: float) -> float:
    gain = 1 - math.exp(-STEP_S / time_constant_s) if time_constant_s > 0 else 1.0
    return gain * value + (1 - gain) * previous


class Confidence(IntEnum):
    RED = 0
    YELLOW = 1
    GREEN = 2


class HardBrakeWarning:
    """Warns when the probability of braking hard within 2 s has been high for several steps."""

    _OVER_5_LIMITS = (0.05, 0.05, 0.15, 0.15, 0.15)  # oldest first
    _OVER_3_LIMITS = (0.7, 0.7)

    def __init__(self) -> None:
        self._over_5 = deque([0.0] * 5, maxlen=5)
        self._over_3 = deque([0.0] * 2, maxlen=2)

    def update(self, over_3_prob: float, over_5_prob: float) -> bool:
        self._over_3.append(over_3_prob)
        self._over_5.append(over_5_prob)
        return all(map(operator.gt, self._over_3, self._OVER_3_LIMITS)) and all(
            map(operator.gt, self._over_5, self._OVER_5_LIMITS)
        )


class ConfidenceMeter:
    """Averages five forecasts, made 2 s apart, of a disengagement in the next 2 s."""

    _SAMPLE_EVERY_FRAMES = 40
    _GREEN_BELOW, _YELLOW_BELOW = 0.01165, 0.06157

    def __init__(self) -> None:
        self._samples = deque([[0.0] * 5] * 5, maxlen=5)  # newest first
        self._confidence = Confidence.GREEN

    def update(self, frame_id: int, disengage: Floats) -> Confidence:
        if frame_id % self._SAMPLE_EVERY_FRAMES == 0:
            engaged = [(1 - gas) * (1 - brake) * (1 - steer) for gas, brake, steer in disengage[:3].T.tolist()]
            before = [1.0, *engaged[:-1]]
            self._samples.appendleft(
                [1 - now / was if was else math.nan for now, was in zip(engaged, before, strict=True)]
            )
            self._confidence = self._classify(sum(sample[age] for age, sample in enumerate(self._samples)) / 5)
        return self._confidence

    def _classify(self, score: float) -> Confidence:
        if score < self._GREEN_BELOW:
            return Confidence.GREEN
        return Confidence.YELLOW if score < self._YELLOW_BELOW else Confidence.RED
