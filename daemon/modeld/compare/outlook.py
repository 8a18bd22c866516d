"""What one side said about one frame, read from its messages. Whatever it did not say is NaN."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import capnp
import numpy as np
from numpy.polynomial import polynomial

from modeld.core.arrays import Doubles
from modeld.core.decode import T_IDXS
from modeld_msgs import decode

_POINTS = len(T_IDXS)
_MAX_VALUE = 1e30  # so that a difference fits a float32


def _unknown(*shape: int) -> Callable[[], Doubles]:
    return partial(np.full, shape, np.nan)


@dataclass
class Outlook:
    curvature: float = math.nan
    acceleration: float = math.nan
    path: Doubles = field(default_factory=_unknown(_POINTS, 3))
    """x, y and z at each of the plan's times."""
    speeds: Doubles = field(default_factory=_unknown(_POINTS))
    lanes: Doubles = field(default_factory=_unknown(2, _POINTS, 2))
    """The ego lane's left and right line: y and z at each distance."""
    lead: Doubles = field(default_factory=_unknown(3))
    """Its probability, x and y."""
    pose: Doubles = field(default_factory=_unknown(2, 3))
    """Velocity, and rate of rotation."""
    hard_brake: float = math.nan
    step_ms: float = math.nan


def outlooks(
    a: Mapping[str, bytes], b: Mapping[str, bytes], logged: Sequence[bool] = (False, False)
) -> tuple[Outlook, Outlook]:
    """From messages by service. Against a qlog's polynomial, a model's own polynomial stands for its plan."""
    service = "modelV2" if "modelV2" in a and "modelV2" in b else "drivingModelData"
    return _read(a, service, logged=logged[0]), _read(b, service, logged=logged[1])


def _read(messages: Mapping[str, bytes], service: str, *, logged: bool) -> Outlook:
    outlook = Outlook()
    with suppress(capnp.KjException):  # a logged message can be damaged within
        if data := messages.get("cameraOdometry"):
            odometry = decode(data).cameraOdometry
            outlook.pose = _rows(3, odometry.trans, odometry.rot)
        if data := messages.get(service):
            message = getattr(decode(data), service)
            (_read_whole if service == "modelV2" else _read_brief)(outlook, message)
            action = message.action
            said = _rows(3, [action.desiredCurvature, action.desiredAcceleration, 1000 * message.modelExecutionTime])
            outlook.curvature, outlook.acceleration, outlook.step_ms = said[0].tolist()
    if logged:  # releases from before these fields leave them zero
        outlook.curvature = outlook.curvature if outlook.curvature or outlook.acceleration else math.nan
        outlook.acceleration, outlook.step_ms = outlook.acceleration or math.nan, outlook.step_ms or math.nan
    return outlook


def _read_whole(outlook: Outlook, model: Any) -> None:
    position, velocity = model.position, model.velocity
    outlook.path = _rows(_POINTS, position.x, position.y, position.z).T
    outlook.speeds = np.hypot(*_rows(_POINTS, velocity.x, velocity.y))
    if len(lines := model.laneLines) == 4:
        outlook.lanes = np.stack([_rows(_POINTS, line.y, line.z).T for line in (lines[1], lines[2])])
    if len(model.leadsV3) and (lead := model.leadsV3[0]).x and lead.y:
        outlook.lead = _rows(3, [lead.prob, lead.x[0], lead.y[0]])[0]
    outlook.hard_brake = float(model.meta.hardBrakePredicted)


def _read_brief(outlook: Outlook, data: Any) -> None:
    path, lanes = data.path, data.laneLineMeta
    coefficients = _rows(max(len(path.xCoefficients), 1), path.xCoefficients, path.yCoefficients, path.zCoefficients).T
    outlook.path = np.asarray(polynomial.polyval(T_IDXS, coefficients).T)
    outlook.speeds = np.hypot(*polynomial.polyval(T_IDXS, polynomial.polyder(coefficients))[:2])
    if lanes.leftY or lanes.rightY:
        outlook.lanes[:, 0, 0] = _rows(2, [lanes.leftY, lanes.rightY])[0]


def _rows(length: int, *lists: Any) -> Doubles:
    rows = np.array([list(values) if len(values) == length else [math.nan] * length for values in lists], np.float64)
    return np.where(np.isfinite(rows), rows.clip(-_MAX_VALUE, _MAX_VALUE), np.nan)
