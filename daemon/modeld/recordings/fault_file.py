"""A fault recording: what one worker was given before it failed, and what it gave. It is a NumPy archive."""

import zipfile
from collections.abc import Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import Field, TypeAdapter

from modeld.core.arrays import Bytes, Floats
from modeld.core.inputs import StepInputs, VehicleState
from modeld.core.warp import PLANES
from modeld.util.documents import Document, parse_json, validated
from modeld.util.errors import InputError, first_line
from modeld.util.files import replacing

SUFFIX = ".npz"
_MAX_BYTES = 2 << 30
_INPUTS = ("warps", "desire", "traffic_convention", "action_t", "lateral_control", "planner_state", "calibration")
_WORLD = {field.name for field in fields(VehicleState)} - {"declared_cameras"}  # the warps say all about the cameras


class FailedModel(Document):
    """The model that failed."""

    name: str
    path: str
    sha256: str
    behaviour: str
    engine: str
    history_steps: int = Field(ge=0)


class FaultStep(NamedTuple):
    frame_id: int
    eof_ns: int
    vehicle: VehicleState
    skipped: bool
    inputs: StepInputs
    warped: Bytes
    output: Floats | None
    """None if the network was skipped, or never finished."""


class FaultRecording(NamedTuple):
    model: FailedModel
    reason: str
    from_empty: bool
    """Whether the worker's history was empty at the first moment."""
    steps: Sequence[FaultStep]


class _Step(Document):
    frame_id: Annotated[int, Field(ge=0, lt=2**32)]
    eof_ns: Annotated[int, Field(ge=0, lt=2**63)]
    world: dict[str, Any]
    skipped: bool
    finished: bool


class _Header(Document):
    format: Literal[1] = 1
    model: FailedModel
    reason: str
    from_empty: bool
    steps: list[_Step] = Field(min_length=1)


def write_recording(path: Path, recording: FaultRecording) -> None:
    model, reason, from_empty, moments = recording
    steps = [
        _Step(
            frame_id=moment.frame_id,
            eof_ns=moment.eof_ns % 2**63,
            world={name: value for name, value in asdict(moment.vehicle).items() if name in _WORLD},
            skipped=moment.skipped,
            finished=moment.output is not None,
        )
        for moment in moments
    ]
    header = _Header(model=model, reason=reason, from_empty=from_empty, steps=steps)
    arrays: dict[str, Any] = {name: [getattr(moment.inputs, name) for moment in moments] for name in _INPUTS}
    arrays |= {"outputs": np.array([moment.output for moment in moments if moment.output is not None], np.float32)}
    arrays |= {"warped": [moment.warped for moment in moments], "header": np.frombuffer(header.encode(), np.uint8)}
    with replacing(path) as staged, staged.open("wb") as file:
        np.savez_compressed(file, **arrays)


def read_recording(path: Path) -> FaultRecording:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MAX_BYTES:
                raise InputError(f"it unpacks to over {_MAX_BYTES >> 30} GiB")
        with np.load(path) as stored:
            return _recording(dict(stored))
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from error
    except Exception as error:  # zipfile and NumPy meet damage with a dozen kinds of error
        raise InputError(f"{path} is not a sound fault recording: {first_line(error)}; copy it again") from error


def _recording(arrays: dict[str, Any]) -> FaultRecording:
    if missing := sorted({"header", "warped", "outputs", *_INPUTS} - arrays.keys()):
        raise InputError(f"it has no {missing[0]}")
    content = parse_json(arrays["header"].tobytes())
    if isinstance(content, dict) and content.get("format") != 1:
        raise InputError(f"it has format {content.get('format')!r}, which needs a newer modeld")
    header, warped, worlds = validated(_Header, content), arrays["warped"], TypeAdapter(VehicleState)
    if warped.dtype != np.uint8 or warped.ndim != 5 or warped.shape[:3] != (len(header.steps), 2, PLANES):
        raise InputError("its frames do not match its steps")
    if len(arrays["outputs"]) != sum(step.finished for step in header.steps):
        raise InputError("its outputs do not match its steps")
    outputs, moments = iter(arrays["outputs"].astype(np.float32)), []
    for step, frames, *values in zip(header.steps, warped, *(arrays[name] for name in _INPUTS), strict=True):
        inputs, output = StepInputs(), next(outputs) if step.finished else None
        for name, value in zip(_INPUTS, values, strict=True):
            getattr(inputs, name)[:] = value
        world = worlds.validate_python(step.world)
        moments.append(FaultStep(step.frame_id, step.eof_ns, world, step.skipped, inputs, frames, output))
    return FaultRecording(header.model, header.reason, header.from_empty, moments)
