"""A receipt says that a segment's files are whole, and what they were made from. It is written after them."""

import hashlib
import json
import platform
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field

import modeld
import modeld_msgs
from modeld.core.geometry import Rpy
from modeld.models.contract import Contract
from modeld.recordings.datasets import ARRAYS
from modeld.recordings.sources import RECEIPT, Clip, Drive
from modeld.util.documents import Document, parse_json, read_limited, validated
from modeld.util.errors import InputError
from modeld.util.files import replacing, source_digest

_SAMPLED_BYTES = 1 << 16


class ModelUsed(Document):
    name: str
    sha256: str
    toy: str | None = None
    """What it is, if it is not a trained model."""
    behaviour: str
    rules: dict[str, Any]
    assumption: str | None = None
    engine: str
    heads: list[str] | None = None
    history_steps: int | None = None

    @classmethod
    def of(cls, contract: Contract, engine: str) -> Self:
        return cls(
            name=contract.name,
            sha256=contract.sha256,
            toy=contract.toy,
            behaviour=str(contract.behaviour),
            rules=contract.behaviour.settings,
            assumption=contract.assumption(),
            engine=engine,
            heads=list(contract.heads),
            history_steps=contract.history_steps,
        )


class MadeBy(Document):
    """What made a result, for people to read. Reruns go by the receipt's key."""

    version: str
    source_digest: str
    libraries: dict[str, str]
    models: dict[str, ModelUsed]
    """By their role."""
    options: dict[str, Any]
    """The settings, and the flags about the footage, that were given and can change a result."""

    @classmethod
    def this_program(cls, models: dict[str, ModelUsed], options: dict[str, Any]) -> Self:
        return cls(**_installed(), models=models, options=options)


class Receipt(Document):
    format: Literal[1] = 1
    key: str
    reach: int = Field(ge=0)
    """How many segments before this one it depends on. The drive's start counts as one."""
    files: dict[str, str]
    """The SHA-256 of each."""
    engines: list[str]
    frames: int
    first_frame_id: int
    last_frame_id: int
    estimated_calibration: Rpy | None = None
    made_by: MadeBy | None = None
    inputs: str | None = None
    """The `content_digest` of the segment's own files."""
    continues: bool | None = None
    """Whether the models had earlier frames. Release c833b0a did not write these three."""
    assumptions: list[str]
    warnings: list[str]


class ReceiptKeys:
    """For one drive's segments, from the inputs as they are now."""

    def __init__(self, job_key: str, drive: Drive) -> None:
        self._recipe = job_key
        inputs = zip(drive.names, input_files(drive), strict=True)
        self._inputs = ["start", *(digest([name, *map(_fingerprint, files)]) for name, files in inputs)]

    def key(self, at: int, reach: int) -> str:
        is_last = at + 2 == len(self._inputs)  # a log says so
        return digest([self._recipe, self._inputs[max(at + 1 - reach, 0) : at + 2], reach, is_last])

    def fit(self, receipt: Receipt, at: int, *, exact: bool) -> bool:
        return receipt.key == self.key(at, receipt.reach) and (receipt.reach > at or not exact)


def input_files(drive: Drive) -> list[list[Path]]:
    """Of each segment."""
    if isinstance(drive, Clip):
        return [drive.files]
    return [
        sorted([*segment.files.values(), *filter(Path.exists, (segment.folder / name for name in ARRAYS))])
        for segment in drive.segments
    ]


def _fingerprint(path: Path) -> Sequence[object]:
    """Hashing all of a fleet's video would take as long as decoding it."""
    status: list[object] = []
    with suppress(OSError):
        status = [path.stat().st_size, path.stat().st_mtime_ns]
        if path.is_file():  # a pipe can be read only once
            with path.open("rb") as file:
                status.append(hashlib.sha256(file.read(_SAMPLED_BYTES)).hexdigest())
    return path.name, status


def content_digest(paths: Iterable[Path]) -> str:
    """From each file's size, start and end. Unlike a key, it is the same for a copy, as on another machine."""
    samples = []
    for path in filter(Path.is_file, paths):
        with suppress(OSError), path.open("rb") as file:
            size, start = path.stat().st_size, file.read(_SAMPLED_BYTES)
            file.seek(max(0, size - _SAMPLED_BYTES))
            samples.append((size, hashlib.sha256(start + file.read(_SAMPLED_BYTES)).hexdigest()))
    return digest(sorted(samples))


def digest(value: Sequence[object] | Mapping[str, object]) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


@cache
def program_digest() -> str:
    """Of every file in our packages: a fork that changes a kernel and not the version must not get the old results."""
    folders = (Path(package.__file__ or "").parent for package in (modeld, modeld_msgs))
    return source_digest(*folders, without="config", suffixes=("",))  # people edit the examples in their checkout


@cache
def library_versions() -> dict[str, str]:
    """Of Python, and of each installed package that modeld or one of its extras requires."""
    versions = {"python": platform.python_version()}
    for requirement in metadata.requires("modeld") or ():
        if not re.search(r"extra == .dev.$", requirement):
            with suppress(metadata.PackageNotFoundError):
                name = re.split(r"[^\w.-]", requirement)[0]
                versions[name] = metadata.version(name)
    return versions


@cache
def _installed() -> dict[str, Any]:
    return {"version": metadata.version("modeld"), "source_digest": program_digest(), "libraries": library_versions()}


def hashes(paths: Iterable[Path]) -> list[str]:
    def sha256(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    return list(map(sha256, paths))


def write_receipt(folder: Path, receipt: Receipt) -> None:
    with replacing(folder / RECEIPT) as staged:
        staged.write_bytes(receipt.encode())


def read_receipt(folder: Path, only: str | None = None) -> Receipt | None:
    """None unless it is valid, and the files, or `only` that one, are still those that it lists."""
    with suppress(OSError, ValueError, InputError):
        receipt = validated(Receipt, parse_json(read_limited(folder / RECEIPT)))
        names = [only] if only else list(receipt.files)
        if names and hashes(folder / name for name in names) == list(map(receipt.files.get, names)):
            return receipt
    return None
