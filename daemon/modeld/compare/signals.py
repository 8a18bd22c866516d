"""What is compared. Each signal gives a value for each side, to plot, and how far apart the two are."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from modeld.compare.outlook import Outlook
from modeld.core.arrays import Doubles
from modeld.core.decode import T_IDXS, X_IDXS
from modeld.replay.overlay import MIN_LEAD_PROB

HORIZONS_S = (1, 2, 4)
_TIMES_S = np.linspace(0, 4, 17)
_AT_TIMES = np.stack([np.interp(_TIMES_S, T_IDXS, unit) for unit in np.eye(len(T_IDXS))], axis=1)
_AT_HORIZONS = np.searchsorted(_TIMES_S, HORIZONS_S)
_NEAR = X_IDXS <= 40

Reading = tuple[float, float, float]
"""A's value, B's value, and the difference."""


class Signal(NamedTuple):
    name: str
    unit: str
    meaning: str
    plotted: str
    """What each side's value is."""
    read: Callable[[Outlook, Outlook], Reading]
    pictured: bool = True


def _plan(outlook: Outlook) -> Doubles:
    """x, y and speed over the next four seconds."""
    return np.asarray(_AT_TIMES @ np.column_stack([outlook.path[:, :2], outlook.speeds]))


def plan_at_horizons(outlook: Outlook) -> Doubles:
    return _plan(outlook)[_AT_HORIZONS]


def _number(pick: Callable[[Outlook], float]) -> Callable[[Outlook, Outlook], Reading]:
    return lambda a, b: (pick(a), pick(b), abs(pick(a) - pick(b)))


def _planned(*columns: int) -> Callable[[Outlook, Outlook], Reading]:
    def read(a: Outlook, b: Outlook) -> Reading:
        first, second = _plan(a)[:, columns], _plan(b)[:, columns]
        return first[-1, 0], second[-1, 0], np.linalg.norm(first - second, axis=1).max()

    return read


def _lanes(a: Outlook, b: Outlook) -> Reading:
    apart = np.fmax.reduce(abs(a.lanes - b.lanes)[:, _NEAR, 0], axis=None)  # over the points that both have
    return a.lanes[:, 0, 0].mean(), b.lanes[:, 0, 0].mean(), apart


def _leads(a: Outlook, b: Outlook) -> Reading:
    first, second = (side.lead[1] if side.lead[0] > MIN_LEAD_PROB else math.nan for side in (a, b))
    neither = a.lead[0] <= MIN_LEAD_PROB and b.lead[0] <= MIN_LEAD_PROB
    return first, second, 0.0 if neither else math.dist(a.lead[1:], b.lead[1:])


def _pose(row: int, column: int) -> Callable[[Outlook, Outlook], Reading]:
    return lambda a, b: (a.pose[row, column], b.pose[row, column], math.dist(a.pose[row], b.pose[row]))


SIGNALS = (
    Signal(
        "curvature",
        "1/m",
        "the curvature that is asked for",
        "curvature to the right",
        _number(lambda side: side.curvature),
    ),
    Signal("acceleration", "m/s²", "the acceleration that is asked for", "", _number(lambda side: side.acceleration)),
    Signal(
        "path",
        "m",
        "the largest distance between the plans, over the next 4 s",
        "distance ahead in 4 s",
        _planned(0, 1),
    ),
    Signal("path_lateral", "m", "the sideways part of that alone", "distance to the right in 4 s", _planned(1)),
    Signal("speed", "m/s", "the largest gap in planned speed, over the next 4 s", "speed in 4 s", _planned(2)),
    Signal(
        "lane_lines",
        "m",
        "the largest sideways gap of the ego lane's lines, out to 40 m",
        "the lane's middle, right of the car",
        _lanes,
    ),
    Signal(
        "leads", "m", "the distance between the two leads; zero if neither sees one", "distance to the lead", _leads
    ),
    Signal("lead_probability", "", "the probability that there is a lead", "", _number(lambda side: side.lead[0])),
    Signal("pose", "m/s", "the velocity that the camera's odometry gives", "forward speed", _pose(0, 0)),
    Signal("pose_rotation", "rad/s", "its rate of rotation", "yaw rate", _pose(1, 2)),
    Signal(
        "hard_brake",
        "",
        "1 where only one side warns of hard braking",
        "warning",
        _number(lambda side: side.hard_brake),
    ),
    Signal(
        "step_time",
        "ms",
        "how long a step took; measured, so never quite equal",
        "",
        _number(lambda side: side.step_ms),
        pictured=False,
    ),
)
NAMES = tuple(signal.name for signal in SIGNALS)


def readings(a: Outlook, b: Outlook) -> list[Reading]:
    return [signal.read(a, b) for signal in SIGNALS]
