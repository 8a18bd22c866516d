"""One model in the loop: its worker, and the pipeline and messages that fit its contract."""

import time
from typing import NamedTuple, Self

from modeld.bus.outputs import Messages
from modeld.core.crew import Loaded, News, Step
from modeld.core.inputs import World
from modeld.core.lane_change import Desire
from modeld.core.pairing import Pair
from modeld.core.pipeline import Pipeline, Result
from modeld.service import channel
from modeld.service.cameras import Cameras
from modeld.service.worker_handle import Worker
from modeld.settings import Settings


class Task(NamedTuple):
    """A frame as the model that serves met it, so that a shadow's history is what it would be had it served."""

    pair: Pair
    world: World
    desire: Desire


class Runner:
    pipeline: Pipeline
    messages: Messages
    marks_ns: tuple[int, ...]
    """When the latest step was begun, prepared, started, finished and collected."""

    def __init__(self, worker: Worker, cameras: Cameras, settings: Settings) -> None:
        self.worker, self._cameras, self._settings = worker, cameras, settings
        self.result: Result | None = None

    def attach(self) -> None:
        self.pipeline, self.result = self._new_pipeline(), None
        self.worker.attach(self._cameras.streams)

    def begin(self, task: Task) -> None:
        begun_ns = time.monotonic_ns()
        self.pipeline.prepare(*task)
        self._skip, self.marks_ns = self.pipeline.skips(task.pair), (begun_ns, time.monotonic_ns())
        self.worker.start_step(task.pair, skip=self._skip)
        self.task = task

    def news(self, timeout_s: float) -> News | None:
        if isinstance(news := self.worker.news(timeout_s), Loaded):
            contract, with_raw = self.worker.ready.contract, self._settings.raw_predictions
            self.messages = Messages.of(contract, self._new_pipeline(), with_raw=with_raw)
        return news

    def conclude(self) -> Step:
        mailbox, (pair, world, _) = self.worker.mailbox, self.task
        self.marks_ns += (*channel.REPLY.unpack(mailbox.reply), time.monotonic_ns())
        if self._skip:
            return Step.SKIPPED
        if (result := self.pipeline.conclude(pair, world, mailbox.output)) is None:
            return Step.NOT_FINITE
        self.result = result
        return Step.OVERWRITTEN if self._cameras.overwritten(pair) else Step.GOOD

    def rehearse(self) -> None:
        """Decodes a dummy while the worker is busy: after 50 ms, that code has left the caches."""
        if self.result:
            self.pipeline.rehearse(self.task.world)
            self._cameras.overwritten(self.result.pair)
            next(self.messages.outputs(self.result, 0, 0.0))

    def inherit(self, other: Self) -> None:
        self.pipeline.inherit(other.pipeline)

    def close(self) -> None:
        self.worker.close()

    def _new_pipeline(self) -> Pipeline:
        contract, inputs = self.worker.ready.contract, self.worker.mailbox.inputs
        return Pipeline(contract.heads, contract.behaviour, self._settings.optics, inputs, contract.view)
