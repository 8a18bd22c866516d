"""How a network is to be fed and its outputs used: what its file cannot tell."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, get_args, get_type_hints

from modeld.core.errors import InputError, did_you_mean

STEP_S = 0.05
STEP_NS = 50_000_000

_MAX_SECONDS, _MAX_FRAME_SKIP = 10, 20


@dataclass(frozen=True)
class Behaviour:
    """docs/models.md describes each field, under its name without the unit."""

    version: str = "2026-06"
    frame_skip: int | None = None
    """None derives it from the graph."""
    lateral_smoothing_s: float = 0.0
    longitudinal_smoothing_s: float = 0.3
    action_delay_s: float = 0.075
    """Added to the car's delays: one frame of age and half a step."""
    lateral_delay: Literal["live", "car"] = "live"
    action_scale: Literal["speed", "fixed"] = "speed"
    curvature: Literal["head", "plan"] = "head"
    curvature_feedback: bool = True
    stop_speed: Literal["car", "plan"] = "car"
    finishing_state: bool = False
    after_drop: Literal["run", "skip", "skip-keeping-desire"] = "run"
    old_fields: bool = False
    driver_border: Literal["fill", "clamp"] = "fill"

    @property
    def settings(self) -> dict[str, Any]:
        return {name.removesuffix("_s"): value for name, value in asdict(self).items()}

    def __str__(self) -> str:
        """In the form that `parse_overrides` reads."""
        usual = VERSIONS[self.version].settings
        changes = (f"{key}={str(value).lower()}" for key, value in self.settings.items() if value != usual[key])
        return ",".join([self.version, *changes])


def _versions() -> dict[str, Behaviour]:
    """Each is told by how it differs from the one after it."""
    steps: list[dict[str, Any]] = [
        {"version": "2026-06"},
        {"version": "2026-01", "action_scale": "fixed", "stop_speed": "plan", "finishing_state": True}
        | {"after_drop": "skip", "driver_border": "clamp", "curvature": "plan", "curvature_feedback": False},
        {"version": "2025-07", "lateral_smoothing_s": 0.1, "action_delay_s": 0.0}
        | {"after_drop": "skip-keeping-desire", "old_fields": True},
        {"version": "2025-03", "lateral_smoothing_s": 0.0, "longitudinal_smoothing_s": 0.0}
        | {"curvature": "head", "curvature_feedback": True},
        {"version": "2024-10", "lateral_delay": "car", "curvature_feedback": False},
        {"version": "0.9", "curvature_feedback": True},
    ]
    behaviour = Behaviour()
    return {changes["version"]: (behaviour := replace(behaviour, **changes)) for changes in steps}


VERSIONS: Mapping[str, Behaviour] = _versions()
_FIELDS = {name.removesuffix("_s"): (name, kind) for name, kind in get_type_hints(Behaviour).items()}


def parse_overrides(text: str) -> dict[str, str]:
    """From a version's name, `key=value` pairs, or both, between commas."""
    items = (item.partition("=") for item in text.split(",") if item.strip())
    return {key.strip() if equals else "version": (value if equals else key).strip() for key, equals, value in items}


def overridden(behaviour: Behaviour, overrides: Mapping[str, object]) -> Behaviour:
    """Naming a version starts afresh from it."""
    changes = dict(_checked(key.replace("-", "_"), str(value).lower()) for key, value in overrides.items())
    return replace(VERSIONS[changes["version"]] if "version" in changes else behaviour, **changes)


def _checked(key: str, text: str) -> tuple[str, Any]:
    if key not in _FIELDS:
        raise InputError(f"{key} is not part of a behaviour; {did_you_mean(key, _FIELDS)}")
    name, kind = _FIELDS[key]
    if kind is float:
        try:
            if 0 <= float(text) <= _MAX_SECONDS:
                return name, float(text)
        except ValueError:
            pass
        raise InputError(f"{key} cannot be {text!r}; write seconds, from 0 to {_MAX_SECONDS}")
    if name == "frame_skip":
        if text in map(str, range(1, _MAX_FRAME_SKIP + 1)):
            return name, int(text)
        raise InputError(f"frame_skip cannot be {text!r}; write a whole number from 1 to {_MAX_FRAME_SKIP}")
    allowed = VERSIONS if name == "version" else (True, False) if kind is bool else get_args(kind)
    if text not in (choices := {str(choice).lower(): choice for choice in allowed}):
        raise InputError(f"{key} cannot be {text!r}; write one of {', '.join(choices)}")
    return name, choices[text]
