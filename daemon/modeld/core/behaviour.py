"""The rules by which each openpilot release feeds a network and uses its outputs. No model file records them."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, get_args, get_type_hints

from modeld.util.errors import InputError, did_you_mean

STEP_S = 0.05
STEP_NS = 50_000_000

LATEST = "2026-12"
"""openpilot's master branch, as of that month."""

_MAX_SECONDS, _MAX_FRAME_SKIP = 10, 20


@dataclass(frozen=True)
class Behaviour:
    """The defaults are the latest rules. docs/behaviour.md describes each field, under its name without the unit."""

    version: str = LATEST
    frame_skip: int | None = None
    """None derives it from the graph."""

    # The action
    lateral_delay: Literal["live", "car"] = "live"
    lateral_smoothing_s: float = 0.0
    longitudinal_smoothing_s: float = 0.3
    action_delay_s: float = 0.075
    """Added to the car's delays: one frame of age and half a step."""
    horizon_floor: bool = True
    action_scale: Literal["speed", "fixed"] = "speed"
    curvature: Literal["head", "plan"] = "plan"
    curvature_hold: bool = True
    inactive_curvature: Literal["published", "car"] = "published"
    longitudinal_action: bool = True
    stop_speed: Literal["car", "plan", "horizon"] = "car"

    # The network's inputs
    curvature_feedback: bool = False
    curvature_rows: Literal["spaced", "consecutive"] = "spaced"
    speed_clamp: bool = True
    after_drop: Literal["run", "skip", "skip-keeping-desire"] = "run"
    driver_border: Literal["fill", "clamp"] = "fill"

    # The rest of the messages
    finishing_state: bool = False
    late_direction: bool = False
    line_times: bool = False
    temporal_pose: bool = False
    exp_limit: bool = True
    planplus: bool = False

    @property
    def settings(self) -> dict[str, Any]:
        """Every rule, under its key."""
        return self._by_key() | {"old_fields": self.line_times and self.temporal_pose}

    def _by_key(self) -> dict[str, Any]:
        return {name.removesuffix("_s"): value for name, value in asdict(self).items()}

    def __str__(self) -> str:
        """In the form that `parse_overrides` reads."""
        usual = VERSIONS[self.version]._by_key()
        changes = (f"{key}={str(value).lower()}" for key, value in self._by_key().items() if value != usual[key])
        return ",".join([self.version, *changes])


_CHANGES: dict[str, dict[str, Any]] = {
    "0.9.7": {
        "lateral_delay": "car",
        "longitudinal_smoothing_s": 0.0,
        "action_delay_s": 0.0,
        "horizon_floor": False,
        "curvature": "head",
        "curvature_hold": False,
        "longitudinal_action": False,
        "stop_speed": "horizon",
        "curvature_feedback": True,
        "speed_clamp": False,
        "after_drop": "skip-keeping-desire",
        "driver_border": "clamp",
        "finishing_state": True,
        "late_direction": True,
        "line_times": True,
        "temporal_pose": True,
        "exp_limit": False,
    },
    "2024-10": {"speed_clamp": True, "exp_limit": True, "curvature_feedback": False},
    "0.9.8": {"curvature_feedback": True},
    "0.9.9": {
        "lateral_delay": "live",
        "action_delay_s": 0.05,
        "curvature_hold": True,
        "longitudinal_action": True,
        "line_times": False,
    },
    "0.10.0": {
        "lateral_smoothing_s": 0.1,
        "longitudinal_smoothing_s": 0.3,
        "curvature": "plan",
        "curvature_feedback": False,
        "temporal_pose": False,
    },
    "0.10.1": {"after_drop": "skip", "late_direction": False},
    "0.11.0": {"lateral_smoothing_s": 0.0},
    "0.11.1": {"action_delay_s": 0.075, "horizon_floor": True, "stop_speed": "plan"},
    LATEST: {"stop_speed": "car", "after_drop": "run", "finishing_state": False, "driver_border": "fill"},
    "sunnypilot": {
        "based_on": "2026-12",
        "longitudinal_smoothing_s": 0.0,
        "inactive_curvature": "car",
        "curvature_rows": "consecutive",
        "line_times": True,
        "temporal_pose": True,
        "planplus": True,
    },
}
"""The table of rules by release. A row holds what changed from the row above it, or from the row `based_on`.

The first row holds how it differs from the defaults.
"""


def _versions() -> dict[str, Behaviour]:
    versions, last = dict[str, Behaviour](), Behaviour()
    for name, row in _CHANGES.items():
        changes = dict(row)
        last = versions[name] = replace(versions.get(changes.pop("based_on", ""), last), version=name, **changes)
    return versions


VERSIONS: Mapping[str, Behaviour] = _versions()

OLD_NAMES: Mapping[str, Behaviour] = {
    "0.9": VERSIONS["0.9.7"],
    "2025-03": VERSIONS["0.9.9"],
    "2025-07": VERSIONS["0.10.0"],
    "2026-01": VERSIONS["0.11.1"],
    "2026-06": VERSIONS[LATEST],
}
"""Names that stored files still use. Some covered several releases, which `models.releases` tells apart by the file."""

_OLD_KEYS = {"old_fields": ("line_times", "temporal_pose")}
_FIELDS = {name.removesuffix("_s"): (name, kind) for name, kind in get_type_hints(Behaviour).items()}


def parse_overrides(text: str) -> dict[str, str]:
    """From a version's name, `key=value` pairs, or both, between commas."""
    items = (item.partition("=") for item in text.split(",") if item.strip())
    return {key.strip() if equals else "version": (value if equals else key).strip() for key, equals, value in items}


def overridden(
    behaviour: Behaviour, overrides: Mapping[str, object], old_names: Mapping[str, Behaviour] = OLD_NAMES
) -> Behaviour:
    """A `version` among the overrides replaces `behaviour` first."""
    texts = {key.replace("-", "_"): str(value).lower() for key, value in overrides.items()}
    if (name := texts.pop("version", None)) is not None:
        if name not in VERSIONS and name not in old_names:
            raise InputError(f"version cannot be {name!r}; write one of {', '.join(VERSIONS)}")
        behaviour = VERSIONS.get(name) or old_names[name]
    changes: dict[str, Any] = {}
    for key in _OLD_KEYS.keys() & texts.keys():
        changes |= dict.fromkeys(_OLD_KEYS[key], _value(key, bool, texts.pop(key)))
    for key, text in texts.items():
        if key not in _FIELDS:
            raise InputError(f"{key} is not part of a behaviour; {did_you_mean(key, _FIELDS)}")
        field, kind = _FIELDS[key]
        changes[field] = _value(key, kind, text)
    return replace(behaviour, **changes)


def _value(key: str, kind: Any, text: str) -> Any:
    if kind is float:
        try:
            if 0 <= float(text) <= _MAX_SECONDS:
                return float(text)
        except ValueError:
            pass
        raise InputError(f"{key} cannot be {text!r}; write seconds, from 0 to {_MAX_SECONDS}")
    if key == "frame_skip":
        if text in map(str, range(1, _MAX_FRAME_SKIP + 1)):
            return int(text)
        raise InputError(f"frame_skip cannot be {text!r}; write a whole number from 1 to {_MAX_FRAME_SKIP}")
    choices = {str(choice).lower(): choice for choice in ((True, False) if kind is bool else get_args(kind))}
    if text not in choices:
        raise InputError(f"{key} cannot be {text!r}; write one of {', '.join(choices)}")
    return choices[text]
