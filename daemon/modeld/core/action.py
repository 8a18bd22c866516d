"""The curvature and acceleration that the controls are asked for. Computed in float64: float32 loses too much."""

import math
from bisect import bisect_right
from collections.abc import Callable
from typing import NamedTuple

from modeld.core.behaviour import STEP_S, Behaviour
from modeld.core.decode import T_IDXS, Prediction
from modeld.core.inputs import World

_TIMES_S: list[float] = T_IDXS.tolist()
_SPEED, _ACCELERATION, _YAW, _YAW_RATE = 3, 6, 11, 14  # columns of the plan
_MIN_HORIZON_S = 0.3
STANDSTILL_MPS = 0.3
_PULL_AWAY_MPS2 = 0.1
_FIXED_ACTION_SCALE = 100
_SOFTWARE_DELAY_S = 0.2  # what openpilot added to the car's own delay, before it learned the whole


class Action(NamedTuple):
    curvature: float = 0.0
    acceleration: float = 0.0
    should_stop: bool = False


def lateral_delay_s(world: World, behaviour: Behaviour) -> float:
    if world.fixed_lateral_delay_s is not None:
        return world.fixed_lateral_delay_s
    if world.added_lateral_delay_s is not None:
        return world.steering_delay_s + world.added_lateral_delay_s
    if behaviour.lateral_delay == "car":
        return world.steering_delay_s + _SOFTWARE_DELAY_S
    return world.saved_lateral_delay_s if world.lateral_delay_s is None else world.lateral_delay_s


def horizons_s(world: World, behaviour: Behaviour) -> tuple[float, float]:
    """How far ahead the lateral and the longitudinal action take effect."""
    return (
        lateral_delay_s(world, behaviour) + behaviour.lateral_smoothing_s + behaviour.action_delay_s,
        world.longitudinal_delay_s + behaviour.longitudinal_smoothing_s + behaviour.action_delay_s,
    )


def next_action(prediction: Prediction, world: World, behaviour: Behaviour, previous: Action) -> Action:
    speed = max(world.speed_mps, 0.0)
    curvature, acceleration = _wanted(prediction, behaviour, max(speed, 1.0), *horizons_s(world, behaviour))
    planned = behaviour.stop_speed == "plan" and not prediction.action.size
    moving = speed > STANDSTILL_MPS
    return Action(
        _smooth(curvature, previous.curvature, behaviour.lateral_smoothing_s) if moving else previous.curvature,
        _smooth(acceleration, previous.acceleration, behaviour.longitudinal_smoothing_s),
        (prediction.plan.item(0, _SPEED) if planned else speed) < STANDSTILL_MPS and acceleration < _PULL_AWAY_MPS2,
    )


def _wanted(
    prediction: Prediction, behaviour: Behaviour, speed: float, lateral_s: float, longitudinal_s: float
) -> tuple[float, float]:
    if prediction.action.size:
        scale = speed**2 if behaviour.action_scale == "speed" else _FIXED_ACTION_SCALE
        return prediction.action.item(0) / scale, prediction.action.item(1)

    plan_at = prediction.plan.item
    acceleration = 2 * _mean_rate(plan_at, _SPEED, plan_at(0, _SPEED), longitudinal_s) - plan_at(0, _ACCELERATION)
    if prediction.curvature.size and behaviour.curvature == "head":
        return prediction.curvature.item(0), acceleration
    return (2 * _mean_rate(plan_at, _YAW, 0.0, lateral_s) - plan_at(0, _YAW_RATE)) / speed, acceleration


def _mean_rate(plan_at: Callable[[int, int], float], column: int, start: float, horizon_s: float) -> float:
    time_s = max(horizon_s, _MIN_HORIZON_S)  # over a shorter time the plan's noise would dominate
    after = min(bisect_right(_TIMES_S, time_s), len(_TIMES_S) - 1)
    share = min((time_s - _TIMES_S[after - 1]) / (_TIMES_S[after] - _TIMES_S[after - 1]), 1.0)
    first, second = plan_at(after - 1, column), plan_at(after, column)
    return (first + share * (second - first) - start) / time_s


def _smooth(value: float, previous: float, time_constant_s: float) -> float:
    gain = 1 - math.exp(-STEP_S / time_constant_s) if time_constant_s > 0 else 1.0
    return gain * value + (1 - gain) * previous
