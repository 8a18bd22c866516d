"""sunnypilot's bundles, as its catalog and its params spell them.

A bundle's own files are pickles for one device, so their names and addresses are never read: its `ref` leads to ONNX.
"""

import math
from typing import Annotated, Any

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field

from modeld.store.documents import Document, parse_json, validated
from modeld.util.errors import InputError

COMMIT = r"[0-9a-f]{40}"
_MAX_TEXT = 200
_MAX_SMOOTHING_S = 5
_FIRST_SMOOTHED_GENERATION = 10
"""Before this one, sunnypilot neither smooths the curvature nor holds it at a standstill."""
_FIRST_PLAN_GENERATION = 11
"""From this one on, sunnypilot steers by the plan even where a model has a curvature head."""


def _sendable(text: str) -> str:
    """JSON can spell half of a character, and UTF-8 cannot."""
    return text[:_MAX_TEXT].encode(errors="replace").decode()


_Text = Annotated[str, BeforeValidator(lambda text: text or ""), AfterValidator(_sendable)]
_Count = Annotated[int, Field(ge=0, lt=2**32)]


def _as_table(overrides: Any) -> Any:
    if isinstance(overrides, list) and all(isinstance(item, dict) for item in overrides):
        overrides = {str(item.get("key")): item.get("value", "") for item in overrides}
    return {key: str(value) for key, value in overrides.items()} if isinstance(overrides, dict) else overrides or {}


def _check_smoothing(overrides: dict[str, str]) -> dict[str, str]:
    for key in ("lat", "long"):
        if not 0 <= _seconds(overrides, key) <= _MAX_SMOOTHING_S:
            raise ValueError(f"{key} should be a time of 0 to {_MAX_SMOOTHING_S} seconds")
    return overrides


def _seconds(overrides: dict[str, str], key: str) -> float:
    try:
        return float(overrides.get(key) or 0)
    except ValueError:
        return math.nan


def _named(default: Any, *names: str) -> Any:
    return Field(default, validation_alias=AliasChoices(*names))


class Bundle(Document):
    ref: _Text
    index: _Count = 0
    short_name: _Text = _named("", "short_name", "internalName")
    display_name: _Text = _named("", "display_name", "displayName")
    generation: _Count = 0
    minimum_selector_version: _Count = _named(0, "minimum_selector_version", "minimumSelectorVersion")
    environment: _Text = "release"
    is_20hz: bool = _named(False, "is_20hz", "is20hz")
    is_big: bool = False
    overrides: Annotated[
        dict[_Text, _Text], Field(max_length=64), BeforeValidator(_as_table), AfterValidator(_check_smoothing)
    ] = Field(default={})

    @property
    def behaviour(self) -> dict[str, str | bool | int | float]:
        rules: dict[str, str | bool | int | float] = {
            "version": "sunnypilot",
            "lateral_smoothing": _seconds(self.overrides, "lat"),
            "longitudinal_smoothing": _seconds(self.overrides, "long"),
        }
        if self.generation < _FIRST_PLAN_GENERATION:
            rules |= {"curvature": "head", "curvature_feedback": True}
        if 0 < self.generation < _FIRST_SMOOTHED_GENERATION:  # 0 means that it was not given
            rules |= {"lateral_smoothing": 0.0, "curvature_hold": False}
        return rules

    @property
    def wire_fields(self) -> dict[str, Any]:
        """As a `ModelBundle`, which is also how the param spells it."""
        return {
            "index": self.index,
            "internalName": self.short_name,
            "displayName": self.display_name,
            "models": [],
            "generation": self.generation,
            "environment": self.environment,
            "runner": "tinygrad",
            "is20hz": self.is_20hz,
            "ref": self.ref,
            "minimumSelectorVersion": self.minimum_selector_version,
            "overrides": [{"key": key, "value": value} for key, value in self.overrides.items()],
        }


class _Catalog(Document):
    bundles: list[Any] = Field(max_length=2000)


class _Listed(Bundle):
    ref: str = Field(pattern=f"^{COMMIT}$")
    index: _Count


def parse_bundles(data: bytes) -> tuple[list[Bundle], list[str]]:
    """A catalog's bundles, and what is wrong with the others: one bad bundle does not cost the rest."""
    bundles, problems = list[Bundle](), []
    for position, content in enumerate(validated(_Catalog, parse_json(data)).bundles, 1):
        try:
            bundles.append(Bundle(**validated(_Listed, content).model_dump()))
        except InputError as error:
            problems.append(f"bundle number {position}: {error}")
    return bundles, problems
