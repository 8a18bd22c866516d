"""One model in the loop: its worker, and the pipeline and messages that fit its contract."""

import copy
import time
from collections.abc import Callable
from typing import NamedTuple, Self

from modeld.bus.outputs import Messages
from modeld.core.crew import Loaded, News, Step
from modeld.core.errors import printable
from modeld.core.inputs import World
from modeld.core.lane_change import Desire
from modeld.core.pairing import Pair
from modeld.core.pipeline import Pipeline, Result
from modeld.service import channel
from modeld.service.cameras import Cameras
from modeld.service.journal import Ended, Entry, Stepped
from modeld.service.worker_handle import Worker
from modeld.settings import Settings
from modeld.store.fault_file import Subject


class Task(NamedTuple):
    """A frame as the model that serves met it, so that a shadow's history is what it would be had it served."""

    pair: Pair
    world: World
    desire: Desire


def _subject(ready: channel.Ready) -> Subject:
    contract = ready.contract
    return Subject(
        name=printable(contract.name),
        path=",".join(str(network.path.absolute()) for network in contract.networks),
        sha256=contract.sha256,
        behaviour=str(contract.behaviour),
        engine=ready.description,
        history_steps=contract.history_steps,
    )


class Runner:
    pipeline: Pipeline
    messages: Messages
    marks_ns: tuple[int, ...]
    """When the latest step was begun, prepared, started, finished and collected."""

    def __init__(self, worker: Worker, cameras: Cameras, settings: Settings, journal: list[Entry] | None) -> None:
        self.worker, self._cameras, self._settings = worker, cameras, settings
        self.result: Result | None = None
        self._journal, self._steps = journal, 0
        self._entry: Stepped | None = None

    def attach(self) -> None:
        self.pipeline, self.result, self._steps, self._entry = self._new_pipeline(), None, 0, None
        self.worker.attach(self._cameras.streams)

    def aim(self, world: World) -> None:
        """Between frames. A warp in NumPy takes milliseconds to follow a new calibration, so it is told at once."""
        before = (warps := self.worker.mailbox.inputs.warps).tobytes()
        self.pipeline.aim(world)
        if self.worker.ready.target.engine == "onnxruntime" and warps.tobytes() != before:
            self.worker.limber(always=True)

    def begin(self, task: Task) -> None:
        begun_ns = time.monotonic_ns()
        self.pipeline.prepare(*task)
        self._skip, self.marks_ns = self.pipeline.skips(task.pair), (begun_ns, time.monotonic_ns())
        self.worker.start_step(task.pair, skip=self._skip)
        self.task = task
        if self._journal is not None:
            worker, world = self.worker, copy.copy(task.world)
            about = worker.pid, self._subject, worker.ready.contract.view, self._steps
            self._entry = Stepped(*about, task.pair, world, self._skip, worker.mailbox.inputs.values.copy())
            self._steps += 1

    def news(self, timeout_s: float) -> News | None:
        if isinstance(news := self.worker.news(timeout_s), Loaded):
            contract, with_raw = self.worker.ready.contract, self._settings.raw_predictions
            self.messages = Messages.of(contract, self._new_pipeline(), with_raw=with_raw)
            self._subject = _subject(self.worker.ready)
        return news

    def conclude(self) -> Step:
        mailbox, (pair, world, _) = self.worker.mailbox, self.task
        self.marks_ns += (*channel.REPLY.unpack(mailbox.reply), time.monotonic_ns())
        if self._journal is not None and self._entry:
            self._entry.output = None if self._skip else mailbox.output.copy()
            self._journal.append(self._entry)
            self._entry = None
        if self._skip:
            return Step.SKIPPED
        if (result := self.pipeline.conclude(pair, world, mailbox.output)) is None:
            return Step.NOT_FINITE
        self.result = result
        return Step.OVERWRITTEN if self._cameras.overwritten(pair) else Step.GOOD

    def rehearse(self, idle: Callable[[], bool]) -> None:
        """Decodes a dummy, to bring that code into the caches, for as long as there is nothing better to do."""
        if self.result and idle():
            self.pipeline.rehearse(self.task.world)
            if idle():
                self._cameras.overwritten(self.task.pair)
                next(self.messages.outputs(self.result, 0, 0.0))

    def inherit(self, other: Self) -> None:
        self.pipeline.inherit(other.pipeline)

    def close(self, fault: str = "") -> None:
        if self._journal is not None:
            self._journal += filter(None, (self._entry, Ended(self.worker.pid, fault)))
        self.worker.close()

    def _new_pipeline(self) -> Pipeline:
        contract, inputs = self.worker.ready.contract, self.worker.mailbox.inputs
        return Pipeline(contract.heads, contract.behaviour, self._settings.optics, inputs, contract.view)
