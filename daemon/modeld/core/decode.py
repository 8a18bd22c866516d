"""From the network's flat output to means, standard deviations and probabilities, in a dozen array operations."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from modeld.core.arrays import MAX_FLOAT32, Doubles, Floats, Indices, all_finite
from modeld.core.behaviour import LATEST, VERSIONS, Behaviour
from modeld.util.errors import InputError

Heads = Mapping[str, range]
"""Where each head lies in the flat output."""

T_IDXS = 10 * (np.arange(33) / 32) ** 2
X_IDXS = 192 * (np.arange(33) / 32) ** 2

MAX_LOG = 11
MAX_FINITE_LOG = 88
"""For releases with no limit: the exponential of anything much larger overflows a float32."""
_PATH_FIT = np.linalg.pinv(np.vander(T_IDXS, 5, increasing=True)).T
_REQUIRED = {
    "plan": (990, 4955),
    "lane_lines": (528,),
    "lane_lines_prob": (8,),
    "road_edges": (264,),
    "lead": (144, 102),
    "lead_prob": (3,),
    "meta": (55, 53, 48),
    "pose": (12,),
}
_OPTIONAL = {
    "desire_state": (8,),
    "desire_pred": (32,),
    "wide_from_device_euler": (6,),
    "road_transform": (12,),
    "action": (4,),
    "desired_curvature": (2,),
    "planplus": (990, 4955),
    "sim_pose": (12,),
    "lat_planner_solution": (264,),
}
_META_LAYOUTS = {  # by length: the step between horizons, then the elements of gas press and brake press
    55: (6, range(31, 55, 4), range(32, 55, 4)),
    53: (8, range(7, 41, 8), range(8, 41, 8)),
    48: (7, range(7, 36, 7), range(0)),
}


@dataclass(frozen=True)
class Prediction:
    """Named views of `flat`. The view of a head that the model lacks is empty."""

    flat: NDArray[Any]
    has_temporal_pose: bool
    plan: NDArray[Any]
    """(33 times, 15): position, velocity, acceleration, orientation and its rate, three columns each."""
    plan_std: NDArray[Any]
    lane_lines: NDArray[Any]
    """(4 lines from left to right, 33 distances, y and z)."""
    lane_lines_std: NDArray[Any]
    lane_line_probs: NDArray[Any]
    road_edges: NDArray[Any]
    road_edges_std: NDArray[Any]
    leads: NDArray[Any]
    """(3 slots, 6 times, x y v a)."""
    leads_std: NDArray[Any]
    lead_probs: NDArray[Any]
    pose: NDArray[Any]
    pose_std: NDArray[Any]
    sim_pose: NDArray[Any]
    sim_pose_std: NDArray[Any]
    wide_euler: NDArray[Any]
    wide_euler_std: NDArray[Any]
    road_transform: NDArray[Any]
    road_transform_std: NDArray[Any]
    engaged: NDArray[Any]
    disengage: NDArray[Any]
    """(gas, brake, steering, braking over 3, 4 and 5 m/s²; 5 horizons)."""
    gas_press: NDArray[Any]
    brake_press: NDArray[Any]
    desire_state: NDArray[Any]
    desire_prediction: NDArray[Any]
    action: NDArray[Any]
    curvature: NDArray[Any]
    plan_plus: NDArray[Any]
    """A correction, which `plan` already includes."""
    planner: NDArray[Any]
    """(33 times, x y yaw and yaw rate)."""
    line_times: NDArray[Any]
    """When the plan reaches each of the 33 distances. They come first in `flat`, and may be NaN."""
    path: NDArray[Any]
    """(x y z, 5): polynomials in time through the plan's positions, constant term first. See `fit_path`."""

    def is_finite(self) -> bool:
        return all_finite(self.flat[self.line_times.size :])

    def fit_path(self) -> None:
        """Not part of decoding, because `modelV2` has no path and should not wait for one."""
        np.maximum(np.minimum(self.plan[:, :3].T.dot(_PATH_FIT), MAX_FLOAT32), -MAX_FLOAT32, out=self.path)


class _Choice(NamedTuple):
    """Outputs that come from whichever hypothesis has the largest logit."""

    logits: Indices
    stride: int
    positions: Indices
    first: Indices


def check_heads(heads: Heads) -> None:
    if missing := [name for name in _REQUIRED if name not in heads]:
        raise InputError(f"it has no {' or '.join(missing)} head, which a driving model needs; export it with one")
    for name, lengths in (_REQUIRED | _OPTIONAL).items():
        if name in heads and len(heads[name]) not in lengths:
            known = " or ".join(map(str, lengths))
            raise InputError(f"its {name} head has {len(heads[name])} values, not {known}; check its output_slices")


def _sources(heads: Heads, behaviour: Behaviour) -> tuple[dict[str, Indices], ...]:
    """The raw element behind each decoded one, grouped by the function applied: none, exp, sigmoid, softmax."""

    def head(name: str) -> Indices:
        return np.array(heads.get(name, ()), np.intp)

    lead = head("lead")
    gaussians = {
        "plan": head("plan")[:990].reshape(2, 33, 15),
        "lane_lines": head("lane_lines").reshape(2, 4, 33, 2),
        "road_edges": head("road_edges").reshape(2, 2, 33, 2),
        "leads": lead.reshape(2, 3, 6, 4) if len(lead) == 144 else lead[:48].reshape(2, 1, 6, 4).repeat(3, axis=1),
        "pose": head("pose").reshape(2, 6),
        "sim_pose": head("sim_pose").reshape(2, -1),
        "wide_euler": head("wide_from_device_euler").reshape(2, -1),
        "road_transform": head("road_transform").reshape(2, -1),
    }
    meta = head("meta")
    step, gas_press, brake_press = _META_LAYOUTS[len(meta)]
    return (
        # The first two only get their room: they are computed afterwards.
        {"line_times": np.zeros(33 * behaviour.line_times, np.intp), "path": np.zeros((3, 5), np.intp)}
        | {name: block[0] for name, block in gaussians.items()}
        | {"action": head("action")[:2], "curvature": head("desired_curvature")[:1]}
        | {"plan_plus": head("planplus")[:495].reshape(-1, 15)}
        | {"planner": head("lat_planner_solution")[:132].reshape(-1, 4)},
        {f"{name}_std": block[1] for name, block in gaussians.items()},
        {
            "lane_line_probs": head("lane_lines_prob")[1::2],
            "lead_probs": head("lead_prob"),
            "engaged": meta[:1],
            "disengage": meta[1 + np.arange(6)[:, None] + step * np.arange(5)],
            "gas_press": meta[list(gas_press)],
            "brake_press": meta[list(brake_press)],
        },
        {"desire_state": head("desire_state"), "desire_prediction": head("desire_pred")},
    )


def _arrival_times(x: Doubles) -> Doubles:
    """When the plan first reaches each distance after the first.

    As in openpilot, the first distance that it does not reach gets its last time, and those beyond get NaN.
    """
    after = np.searchsorted(np.maximum.accumulate(x[1:]), X_IDXS[1:]) + 1
    reached = np.count_nonzero(after < len(x))
    after = after[:reached]
    advance = x[after] - x[after - 1]
    share = (X_IDXS[1 : reached + 1] - x[after - 1]) / np.where(np.abs(advance) > 1e-9, advance, np.nan)
    times = np.full(len(X_IDXS) - 1, np.nan)
    times[:reached] = T_IDXS[after - 1] + share * (T_IDXS[after] - T_IDXS[after - 1])
    times[reached : reached + 1] = T_IDXS[-1]
    return times


class Decoder:
    """Decodes one model's outputs into the same `Prediction` each time."""

    def __init__(self, heads: Heads, behaviour: Behaviour = VERSIONS[LATEST]) -> None:
        check_heads(heads)
        heads = {name: at for name, at in heads.items() if name != "planplus" or behaviour.planplus}
        groups, self._has_temporal_pose = _sources(heads, behaviour), behaviour.temporal_pose
        self._sources = {name: source for group in groups for name, source in group.items()}
        self._gather = np.concatenate([source.ravel() for source in self._sources.values()])
        self.prediction = self._views(np.zeros(len(self._gather), np.float32))
        self.positions = self._views(np.arange(len(self._gather)))
        """Where each value lies in `prediction.flat`."""

        stds, sigmoids, softmaxes, _ = np.cumsum([sum(source.size for source in group.values()) for group in groups])
        self._exponentials = self.prediction.flat[stds:]
        self._sigmoids = self.prediction.flat[sigmoids:softmaxes]
        self._softmaxes = self.prediction.flat[softmaxes:].reshape(-1, 8)
        # NumPy takes longer to convert a scalar than to read a whole array.
        self._max_logs = np.full_like(self._exponentials, MAX_LOG if behaviour.exp_limit else MAX_FINITE_LOG)
        self._ones = np.ones_like(self._sigmoids)
        self._choices = self._hypotheses(heads)

    def __call__(self, raw: Floats) -> Prediction:
        for choice in self._choices:
            self._gather[choice.positions] = choice.first + choice.stride * raw[choice.logits].argmax()
        raw.take(self._gather, out=self.prediction.flat, mode="wrap")

        exponentials, sigmoids, softmaxes = self._exponentials, self._sigmoids, self._softmaxes
        np.negative(sigmoids, out=sigmoids)
        softmaxes -= np.maximum.reduce(softmaxes, axis=1, keepdims=True)
        np.exp(np.minimum(exponentials, self._max_logs, out=exponentials), out=exponentials)
        np.reciprocal(sigmoids + self._ones, out=sigmoids)
        softmaxes /= np.add.reduce(softmaxes, axis=1, keepdims=True)
        prediction = self.prediction
        if prediction.plan_plus.size:
            prediction.plan[:] += prediction.plan_plus
        if prediction.line_times.size:
            prediction.line_times[1:] = _arrival_times(prediction.plan[:, 0].astype(np.float64))
            prediction.line_times[0] = 0
        return prediction

    def _views(self, flat: NDArray[Any]) -> Prediction:
        views, start = {}, 0
        for name, source in self._sources.items():
            views[name] = flat[start : start + source.size].reshape(source.shape)
            start += source.size
        return Prediction(flat, self._has_temporal_pose, **views)

    def _hypotheses(self, heads: Heads) -> list[_Choice]:
        def choice(logits: range, *blocks: Indices) -> _Choice:
            positions = np.concatenate([block.ravel() for block in blocks])
            return _Choice(np.array(logits), logits.step, positions, self._gather[positions])

        at, plan, lead = self.positions, heads["plan"], heads["lead"]
        choices = [choice(plan[990::991], at.plan, at.plan_std)] if len(plan) == 4955 else []
        if len(plus := heads.get("planplus", range(0))) == 4955:
            choices.append(choice(plus[990::991], at.plan_plus))
        if len(lead) == 102:
            choices += [choice(lead[48 + slot :: 51], at.leads[slot], at.leads_std[slot]) for slot in range(3)]
        return choices
