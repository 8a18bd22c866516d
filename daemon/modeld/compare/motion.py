"""What the car did after each frame, by dead reckoning from its log, and how far each plan was from that."""

import numpy as np

from modeld.compare.signals import HORIZONS_S
from modeld.core.arrays import Doubles, Floats

QUANTITIES = {"path": "m", "path_lateral": "m", "speed": "m/s"}
_MAX_GAP_S = 1.0
"""A qlog has a yaw rate twice a second at least."""
_STEPS_A_SECOND = 20


def plan_errors(times_s: Doubles, plans: Floats, speeds: Doubles, yaw_rates: Doubles) -> Doubles:
    """(frames, quantities, horizons, sides). NaN where the log, or either plan, does not tell."""
    x, y, speed = np.moveaxis(plans - driven(times_s, speeds, yaw_rates)[:, None], (3, 1), (0, 3))
    errors = np.stack([np.hypot(x, y), abs(y), abs(speed)], axis=1)
    return np.where(np.isnan(errors).any(axis=-1, keepdims=True), np.nan, errors)


def driven(times_s: Doubles, speeds: Doubles, yaw_rates: Doubles) -> Doubles:
    """(frames, horizons, x, y and speed), seen from where the car was at each frame."""
    ahead_s = times_s[:, None] + np.arange(max(HORIZONS_S) * _STEPS_A_SECOND + 1) / _STEPS_A_SECOND
    speed, heading = _sampled(speeds, ahead_s), _integral(_sampled(yaw_rates, ahead_s))
    course = np.stack([_integral(speed * np.cos(heading)), _integral(speed * np.sin(heading)), abs(speed)], axis=-1)
    return course[:, np.multiply(HORIZONS_S, _STEPS_A_SECOND)]


def _sampled(samples: Doubles, times_s: Doubles) -> Doubles:
    """NaN outside the samples, and in a gap between them."""
    if len(samples) < 2:
        return np.full(times_s.shape, np.nan)
    known_s, values = samples[samples[:, 0].argsort()].T
    gaps_s = np.diff(known_s)[(known_s.searchsorted(times_s, "right") - 1).clip(0, len(known_s) - 2)]
    return np.where(gaps_s <= _MAX_GAP_S, np.interp(times_s, known_s, values, np.nan, np.nan), np.nan)


def _integral(rates: Doubles) -> Doubles:
    steps = (rates[:, :-1] + rates[:, 1:]) / (2 * _STEPS_A_SECOND)
    return np.pad(steps.cumsum(axis=1), ((0, 0), (1, 0)))
