"""Runs a fault recording through a model, and holds the outputs against the recorded ones."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import numpy as np

from modeld.bus.outputs import Messages
from modeld.core.geometry import Stream
from modeld.core.synthetic import head_errors
from modeld.core.warp import CameraIntrinsics, as_frame
from modeld.engines.base import LocalExecutor
from modeld.recordings.stamps import Stamp
from modeld.recordings.ticks import DriveFrame, Shot
from modeld.replay.lockstep import Model, Moment
from modeld.replay.log_writer import LOG_NAME, check_destination, log_writer
from modeld.session import RoadSession
from modeld.store.fault_file import Moment as RecordedStep
from modeld.store.fault_file import Recording
from modeld.util.errors import InputError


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


class _RecordedSession(RoadSession):
    """It feeds the network what the failed worker was fed. Those frames are already warped."""

    recorded: RecordedStep

    def _prepare(self) -> None:
        super()._prepare()
        self.executor.inputs.values[:], self.skipped = self.recorded.inputs.values, self.recorded.skipped
        self.executor.inputs.warps[:] = np.eye(3)


def _moments(recording: Recording, model: Model, name: str, verdict: Verdict) -> Iterator[Moment]:
    executor, messages = LocalExecutor(model.engine), Messages(model.contract, with_raw=True)
    session = _RecordedSession(model.contract, executor, CameraIntrinsics(), mid_drive=not recording.from_empty)
    for step in recording.moments:
        cameras = zip((Stream.NARROW, Stream.WIDE), map(as_frame, step.warped), strict=True)
        stamp = Stamp(step.frame_id, step.eof_ns, step.eof_ns)
        moment = Moment(
            DriveFrame(name, [], tuple(Shot.of(stream, stamp, image) for stream, image in cameras)), step.vehicle
        )
        session.recorded = step
        if output := session.step(moment.tick.pair, step.vehicle):
            moment = moment._replace(outputs=tuple(bytes(data) for _, data in messages.outputs(output, step.eof_ns, 0)))
        elif not session.skipped:
            verdict.not_finite_now.append(step.frame_id)
        if step.output is not None and not np.isfinite(step.output).all():
            verdict.not_finite_then.append(step.frame_id)
        elif step.output is not None and output and output.sound and step.output.shape == output.raw.shape:
            (difference,) = head_errors(output.raw[None], step.output[None], {"all": range(output.raw.size)}).values()
            verdict.compared, verdict.difference = verdict.compared + 1, max(verdict.difference, difference)
        yield moment
