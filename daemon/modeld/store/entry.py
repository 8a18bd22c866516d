"""sunnypilot's bundles, as its catalog and its params spell them.

A bundle's own files are pickles for one device, so their names and addresses are never read: its `ref` leads to ONNX.
"""

import hashlib
import json
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, AliasChoices, BeforeValidator, ConfigDict, Field, PlainValidator, model_validator

from modeld.models.contract import BIG_PREFIX
from modeld.models.model_files import SAMPLE
from modeld.store.sources import NAME
from modeld.util.documents import Document, parse_json, read_limited, validated
from modeld.util.errors import InputError, printable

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


# A model that can be chosen (a catalog's entry, or files used in place), and the record of a stored one.


MAX_FILE_BYTES = 2 << 30  # protobuf's own limit
BUNDLE_PREFIX = "sp-"

# These become parts of paths and addresses, so none can hold a slash or start with a dot.
_Name = Annotated[str, Field(pattern=f"^{NAME}$")]
_Sha256 = Annotated[str, Field(pattern="^[0-9a-fA-F]{64}$"), AfterValidator(str.lower)]  # Windows prints capitals
_Size = Annotated[int, Field(gt=0, le=MAX_FILE_BYTES)]


class _Strict(Document):
    model_config = ConfigDict(extra="forbid")


class Blob(_Strict):
    """Bytes that can be fetched and checked on their own."""

    name: str
    sha256: _Sha256
    size: _Size | None = None


class File(_Strict):
    name: str = Field(pattern=rf"^{NAME}\.onnx$")
    sha256: _Sha256 | None = None
    size: _Size | None = None
    chunks: tuple[Blob, ...] = ()
    """The pieces that it is published in, if it is."""

    @property
    def pinned(self) -> bool:
        return bool(self.sha256 or self.chunks)


class Entry(_Strict):
    id: _Name
    title: str = Field("", max_length=200)
    purpose: Literal["driving", "driver monitoring"] = "driving"
    ref: _Name | None = None
    folder: str | None = Field(default=None, pattern=f"^{NAME}(/{NAME})*$")
    """Where the files are in the repository at `ref`."""
    files: tuple[File, ...] = ()
    """None are known of a bundle until its repository has been asked."""
    behaviour: dict[Annotated[str, Field(pattern="^[a-z_]+$")], str | bool | int | float] = Field(default={})
    bundle: Bundle | None = None

    @model_validator(mode="after")
    def _can_be_verified(self) -> Self:
        if not self.pinned and not self.ref:
            raise ValueError("it needs a sha256 for each file, or a ref at which to read their LFS pointers")
        return self

    @classmethod
    def of_bundle(cls, bundle: Bundle) -> "Entry":
        name = "-".join(re.findall("[a-z0-9]+", bundle.short_name.lower()))[:40] or bundle.ref[:8]
        return cls(
            id=BUNDLE_PREFIX + name,
            title=bundle.display_name,
            ref=bundle.ref,
            behaviour=bundle.behaviour,
            bundle=bundle,
        )

    @property
    def name(self) -> str:
        return self.id

    @property
    def key(self) -> str:
        """Its name in the store. It changes with anything that would change what is stored."""
        identity = [self.ref, self.big, [(file.name, file.sha256) for file in self.files], self.behaviour_text]
        return f"{self.id}-{hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:12]}"

    @property
    def pinned(self) -> bool:
        return bool(self.files) and all(file.pinned for file in self.files)

    @property
    def big(self) -> bool:
        return self.bundle.is_big if self.bundle else any(file.name.startswith(BIG_PREFIX) for file in self.files)

    @property
    def sidecar(self) -> str:
        """The name of the file with its rules. A folder's behaviour.toml applies to driving models only."""
        own = self.purpose != "driving" and self.behaviour and self.files
        return f"{Path(self.files[0].name).stem}.behaviour.toml" if own else "behaviour.toml"

    @property
    def behaviour_text(self) -> str:
        settings = sorted(self.behaviour.items())
        return "".join(f"{name} = {json.dumps(value)}\n" for name, value in [("format", 1), *settings])


class Record(Document):
    """It outlives pruning, so that a hash read from a pointer is trusted once only."""

    format: Literal[1] = 1
    entry: Entry
    folder: str | None = None
    files: tuple[File, ...]
    former_ref: str | None = None
    """Set if these are the files that an earlier modeld took from this ref, and the entry may now mean others."""

    @property
    def links(self) -> dict[str, str]:
        return {file.name: f"../../blobs/{file.sha256}" for file in self.files}

    @property
    def hashes(self) -> set[str]:
        return {file.sha256 for file in self.files if file.sha256} | {
            c.sha256 for file in self.files for c in file.chunks
        }


def read_record(home: Path, key: str) -> Record | None:
    """None if it is missing or damaged."""
    with suppress(OSError, InputError):
        record = validated(Record, parse_json(read_limited(home / "store" / "records" / f"{key}.json")))
        if record.entry.key == key and record.files and all(file.pinned for file in record.files):
            return record
    return None


def stored_keys(home: Path) -> list[str]:
    """A link among the folders is only a model's former name."""
    return sorted(path.name for path in (home / "store" / "models").glob("[!.]*") if not path.is_symlink())


def stored_records(home: Path) -> list[Record]:
    return [record for key in stored_keys(home) if (record := read_record(home, key))]


def _absolute(path: object) -> Path:
    if (
        not isinstance(path, str | Path)
        or not Path(path).is_absolute()
        or not re.fullmatch(r"[^\0]{1,4096}", str(path))
    ):
        raise ValueError("it should be an absolute path")
    return Path(path)


class LocalModel(Document):
    path: Annotated[Path, PlainValidator(_absolute)]

    @property
    def name(self) -> str:
        return "sample" if self.path == SAMPLE else printable(self.path.name)

    @property
    def key(self) -> str:
        return str(self.path)


Model = Entry | LocalModel
