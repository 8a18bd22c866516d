"""Runs a fault recording through a model, and holds the outputs against the recorded ones."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import numpy as np

from modeld.bus.outputs import Messages
from modeld.core.errors import InputError
from modeld.core.geometry import Stream
from modeld.core.inputs import StepInputs
from modeld.core.optics import Optics
from modeld.core.pairing import Frame
from modeld.core.pipeline import Pipeline
from modeld.core.trial import head_errors
from modeld.core.warp import as_frame
from modeld.replay.lockstep import Model, Moment
from modeld.replay.log_writer import LOG_NAME, check_destination, log_writer
from modeld.replay.ticks import Shot, Tick
from modeld.store.fault_file import Recording


@dataclass
class Verdict:
    fault: str
    frames: int
    same_model: bool
    log: Path
    compared: int = 0
    """The frames that had their whole history, and a finite output both then and now."""
    difference: float = 0.0
    """The largest among them: the RMS of the difference over the RMS of the recorded output."""
    not_finite_then: list[int] = field(default_factory=list)
    not_finite_now: list[int] = field(default_factory=list)


def reenact(recording: Recording, model: Model, folder: Path) -> Verdict:
    if (shape := recording.moments[0].warped.shape) != model.contract.view.shape:
        raise InputError(f"{model.contract.name} does not take frames of {shape}; use the model that failed")
    check_destination(folder)
    same = model.contract.sha256 == recording.model.sha256
    verdict = Verdict(recording.reason, len(recording.moments), same, folder / LOG_NAME)
    first = next(moments := _moments(recording, model, folder.name, verdict))
    with log_writer(verdict.log, first, starts_route=True, ends_route=True) as write:
        for moment in chain([first], moments):
            write(moment)
    return verdict


def _moments(recording: Recording, model: Model, name: str, verdict: Verdict) -> Iterator[Moment]:
    (contract, engine), unfilled = model, 0 if recording.from_empty else model.contract.history_steps
    pipeline = Pipeline(contract.heads, contract.behaviour, Optics(), view=contract.view)
    messages = Messages.of(contract, pipeline, with_raw=True)
    engine.reset()
    for frame_id, eof_ns, world, skipped, recorded_inputs, warped, recorded in recording.moments:
        images, inputs = [as_frame(planes) for planes in warped], StepInputs(recorded_inputs.values.copy())
        inputs.warps[:] = np.eye(3)
        cameras = zip((Stream.NARROW, Stream.WIDE), images, strict=True)
        shots = (Shot(Frame(stream, image.layout, frame_id, eof_ns, eof_ns), image) for stream, image in cameras)
        moment = Moment(Tick(name, [], tuple(shots)), world)
        pipeline.prepare(moment.tick.pair, world)
        if skipped:
            engine.skip(images[0], images[1], inputs)
            yield moment
            continue
        raw = engine.step(images[0], images[1], inputs)
        result, whole, unfilled = pipeline.conclude(moment.tick.pair, world, raw), unfilled <= 0, unfilled - 1
        verdict.not_finite_now += [] if result else [frame_id]
        if recorded is not None and not np.isfinite(recorded).all():
            verdict.not_finite_then.append(frame_id)
        elif recorded is not None and result and whole and recorded.shape == raw.shape:
            (difference,) = head_errors(raw[None], recorded[None], {"all": range(raw.size)}).values()
            verdict.compared, verdict.difference = verdict.compared + 1, max(verdict.difference, difference)
        if result:
            outputs = messages.outputs(result._replace(valid=result.valid and whole), eof_ns, 0.0)
            moment = moment._replace(outputs=tuple(bytes(data) for _, data in outputs))
        yield moment
