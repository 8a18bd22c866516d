"""The fault recorder: a process that keeps each worker's latest steps, and saves them if that worker fails.

It warps the camera's frames itself, because a dead worker's memory is gone.
"""

import logging
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import numpy as np

from modeld.bus.handshake import Mapped
from modeld.core.behaviour import STEP_S
from modeld.core.inputs import StepInputs
from modeld.core.nv12 import Image
from modeld.core.pairing import Frame
from modeld.core.warp import Warp
from modeld.service import channel
from modeld.service.journal import Ended, Stepped
from modeld.service.logs import logging_to, repeats
from modeld.settings import Settings
from modeld.store.fault_file import SUFFIX, Moment, Recording, Subject, write_recording
from modeld.store.task import explain
from modeld.util.process import Parent

_MAX_WORKERS = 4
_REPEAT_AFTER_S = 600
"""A model that fails again and again must not push its first recording off the disk."""

log = logging.getLogger(__name__)


@dataclass
class _Tape:
    model: Subject
    warps: list[Warp]
    moments: deque[Moment]
    next_number: int = 0


class _Recorder:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._folder = settings, settings.home / "faults"
        self._streams: dict[int, Mapped] = {}
        self._tapes: dict[int, _Tape] = {}
        self._saved_s: dict[tuple[str, str], float] = {}
        self._writer = ThreadPoolExecutor(1)

    def heard(self, message: object, descriptors: list[int]) -> None:
        match message:
            case channel.Attach():  # here it comes first
                self._streams.clear()
            case channel.Map(buffers):
                with closing(replace(buffers, descriptors=descriptors)) as ours:
                    self._streams[ours.stream] = Mapped.of(ours)
            case Stepped():
                self._keep(message)
            case Ended(worker, fault):
                if (tape := self._tapes.pop(worker, None)) and tape.moments and fault:
                    self._save(tape, fault)

    def close(self) -> None:
        self._writer.shutdown()

    def _keep(self, step: Stepped) -> None:
        if not (tape := self._tapes.pop(step.worker, None)):
            length = step.model.history_steps + round(self._settings.fault_seconds / STEP_S) + 1
            tape = _Tape(step.model, [Warp(step.view), Warp(step.view)], deque(maxlen=length))
        # The most recently used come last, so a worker whose end was never heard of is forgotten in time.
        self._tapes = dict([*self._tapes.items(), (step.worker, tape)][-_MAX_WORKERS:])
        if step.number != tape.next_number:
            tape.moments.clear()
        inputs, main = StepInputs(step.inputs), step.pair.main
        if all(map(self._holds, step.pair)):
            cameras = zip(tape.warps, step.pair, inputs.warps, strict=True)
            warped = np.stack([warp(self._image(frame), matrix) for warp, frame, matrix in cameras])
            if all(map(self._holds, step.pair)):
                moment = Moment(main.frame_id, main.eof_ns, step.world, step.skipped, inputs, warped, step.output)
                tape.moments.append(moment)
                tape.next_number = step.number + 1
                return
        # The tape stays until another step comes: this one may be the last, told of only once it had hung.
        log.warning("the fault recorder came too late for a frame", extra=repeats("late"))

    def _image(self, frame: Frame) -> Image:
        return Image(self._streams[frame.stream].pixels[frame.buffer], frame.layout)

    def _holds(self, frame: Frame) -> bool:
        mapped = self._streams.get(frame.stream)
        if not mapped or frame.layout != mapped.buffers.layout or frame.buffer >= len(mapped.pixels):
            return False
        return not mapped.may_have_lost(frame)

    def _save(self, tape: _Tape, fault: str) -> None:
        now_s, kind = time.monotonic(), (tape.model.sha256, fault)
        self._saved_s = {other: at_s for other, at_s in self._saved_s.items() if now_s - at_s < _REPEAT_AFTER_S}
        if kind not in self._saved_s:
            self._saved_s[kind], from_empty = now_s, tape.next_number == len(tape.moments)
            self._writer.submit(self._write, Recording(tape.model, fault, from_empty, tape.moments))

    def _write(self, recording: Recording) -> None:
        path = self._folder / f"fault-{datetime.now(UTC):%Y%m%d-%H%M%S}-frame-{recording.moments[-1].frame_id}{SUFFIX}"
        try:
            write_recording(path, recording)
            # The new one stays whatever its name, since a device's clock may start in the past.
            others = sorted(set(self._folder.glob(f"fault-*{SUFFIX}")) - {path}, reverse=True)
            for old in others[self._settings.fault_files - 1 :]:
                old.unlink()
        except OSError as error:
            log.error("cannot save the fault recording: %s; check %s", explain(error), self._folder)
            return
        log.info("saved the %d steps before the fault in %s; `modeld replay` runs them", len(recording.moments), path)


@logging_to(logging.StreamHandler())
def main(loop: Parent) -> None:
    if isinstance(settings := loop.receive()[0], Settings):
        with closing(_Recorder(settings)) as recorder:
            log.info("recording faults in %s", settings.home / "faults")
            while (received := loop.receive())[0] is not None:
                recorder.heard(*received)
