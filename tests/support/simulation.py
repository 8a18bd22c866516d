"""The real failover rules, worker pool and latency tracker, around a fake clock and fake worker processes."""

import errno
import math
from collections import deque
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from modeld.core.behaviour import STEP_NS, STEP_S
from modeld.core.inputs import StepInputs
from modeld.core.pairing import Frame
from modeld.core.timing import Cause, LatencyTracker
from modeld.live.failover import Blame, Failover, FailoverRules, Offer, Role, State
from modeld.live.pool import Fault, Finished, Loaded, WorkerPool
from modeld.session import Session

RULES = FailoverRules(step_deadline_s=0.1, load_deadline_s=1, probation_frames=10, swap_while_engaged=False)
_FINITE, _NOT_FINITE = np.zeros(1, np.float32), np.full(1, np.nan, np.float32)


@dataclass(eq=False)
class Model:
    name: str
    history: int = 5
    load_s: float = 0.2
    step_s: float = 0.002
    sound: bool = True
    """Whether its files would pass their check now."""
    lasts: float = math.inf
    """The steps after which each of its workers crashes."""
    device_errors: int = 0
    """How many of its next workers meet a GPU error while loading."""

    @property
    def offer(self):
        return Offer(self.name, self.name, Path(self.name))


class FakeSession(Session):
    """Frames are their ids, and an output says only whether it is valid."""

    desire = inherited = None

    def inherit(self, other):
        self.inherited = other

    def _prepare(self):
        self.skipped, self.executor.skip_next = self.executor.skip_next, False

    def _decode(self, raw, sound, overwritten):
        return SimpleNamespace(valid=sound)


class FakeProcess:
    inputs = StepInputs()

    def __init__(self, simulation, model):
        self.simulation, self.model, self.frames, self.steps = simulation, model, [], 0
        self.verified, self.killed, self.poisoned, self.hung, self.skip_next = model.sound, False, False, False, False
        report = Loaded(0.002) if model.sound else Fault("its hash is wrong", Blame.MODEL, ValueError())
        if model.device_errors:
            model.device_errors -= 1
            report = Fault("the GPU failed", Blame.DEVICE, ValueError())
        self.pending = simulation.now_s + model.load_s, report

    def open_session(self, *, mid_drive):
        self.session = FakeSession(SimpleNamespace(history_steps=self.model.history), self, mid_drive=mid_drive)
        return self.session

    def reset(self):
        self.frames = []
        self._work(0.03)

    def submit(self, frame_id, *, skip):
        self.frames.append(frame_id)
        self.steps += 1
        self._work(self.model.step_s)
        if self.steps > self.model.lasts:
            self.crash()

    def collect(self):
        return _NOT_FINITE if self.poisoned else _FINITE

    def poll(self, timeout_s):
        assert not self.killed
        if self.due_s > self.simulation.now_s + timeout_s:
            self.simulation.now_s += timeout_s and timeout_s + 1e-6
            return None
        (at_s, report), self.pending = self.pending, None
        self.simulation.now_s = max(self.simulation.now_s, at_s)
        return report

    def kill(self, fault=""):
        self.killed = True

    def crash(self, fault=Fault("it crashed")):  # noqa: B008
        self.pending, self.hung = (self.simulation.now_s, fault), False

    @property
    def due_s(self):
        return self.pending[0] if self.pending and not self.hung else math.inf

    def _work(self, seconds):
        assert not self.killed
        assert not self.pending or isinstance(self.pending[1], Fault), "it was given two things at once"
        self.pending = self.pending or (self.simulation.now_s + seconds, Finished())


@dataclass
class Published:
    frame_id: int
    process: FakeProcess
    valid: bool


class Simulation:
    """It does what the loop does, and checks the invariants at each frame and between frames."""

    def __init__(self, primary, fallback=None, **rules):
        self.now_s, self.engaged, self.exhausted, self.frame_id = 0.0, False, False, 0
        self.processes, self.outcomes, self.published, self.faults, self.overwritten = [], [], [], [], set()
        self.models = {fallback.name: fallback} if fallback else {}
        self.slots, self.last_proved = {}, None
        rules = replace(RULES, **rules)
        self.failover = Failover(rules, fallback and fallback.offer, self._report)
        self.pool = WorkerPool(
            self.failover,
            self._start,
            self._overwritten,
            lambda: self.now_s,
            lambda _, fault: self.faults.append(fault),
        )
        self.tracker, self._heard, self._drive, self._last = LatencyTracker(STEP_NS), deque(maxlen=100), [], None
        self.offer(primary)

    def request(self, model):
        self.models[model.name] = model
        self.slots[model.name] = self.failover.requested(model.name, model.name)

    def offer(self, model):
        self.request(model)
        self.failover.offered(model.offer)
        return self

    def slot(self, role):
        return self.failover.roles.get(Role(role))

    def phase(self, name):
        return self.slots[name].phase

    @property
    def alive(self):
        return [worker.process for worker in self.pool.workers.values()]

    def process(self, model):
        return next(process for process in self.alive if process.model is model)

    def names(self, since=0):
        """Of the models that served, in turn."""
        names = [frame.process.model.name for frame in self.published[since:]]
        return [name for at, name in enumerate(names) if not at or names[at - 1] != name]

    def restart_camera(self):
        self._drive, self._last = [], None
        self.pool.new_drive()
        self.tracker.new_drive(two_cameras=True)

    def idle(self, seconds):
        until_s = self.now_s + seconds
        while self.now_s < until_s:
            self._update_until(min(self.now_s + 0.5, until_s))  # as often as the loop looks for a camera
        self.frame_id = int(self.now_s / STEP_S)
        return self

    def run(self, frames):
        last_id = self.frame_id + frames
        while self.frame_id < last_id:
            self._update_until((self.frame_id + 1) * STEP_S)
            newest = max(self.frame_id + 1, int(self.now_s / STEP_S))
            self._heard += (
                Frame(0, None, n, 0, 0, 0, int(self.now_s * 1e9)) for n in range(self.frame_id + 1, newest + 1)
            )
            self.frame_id = newest
            self._step()
        return self

    def _start(self, slot):
        if self.exhausted:
            raise OSError(errno.EMFILE, "Too many open files")
        self.processes.append(FakeProcess(self, self.models[slot.name]))
        return self.processes[-1]

    def _overwritten(self, frame_id):
        return frame_id in self.overwritten

    def _report(self, slot, outcome):
        self.outcomes.append((slot.name, outcome))
        if outcome == "proved":
            self.last_proved = slot

    def _update_until(self, until_s):
        failover = self.failover
        while True:
            before = failover.serving
            self.pool.update(engaged=self.engaged)
            if failover.serving is not before and not failover.driving:
                self._drive = []  # for a model that takes over while parked, the drive starts with the next frame
            if before and before.warm and before is not failover.serving:
                assert not self.engaged or failover.rules.swap_while_engaged, "it swapped while engaged"
                assert failover.serving.history.valid, "a sound model gave way to one with less history"
                assert not self.pool.serving.backlog, "one that lagged took over"
            if self.last_proved and failover.rules.probation_frames:
                assert self.last_proved.state.role, "the last model that proved itself was dropped"
            if (due_s := min([self.pool.due_s + 1e-6, *(process.due_s for process in self.alive)])) > until_s:
                self.now_s = max(self.now_s, until_s)
                return
            self.now_s = max(self.now_s, due_s)

    def _step(self):
        began_ns, at_ns = int(self.now_s * 1e9), self.frame_id * STEP_NS
        frame, warm = Frame(0, None, self.frame_id, at_ns, at_ns, 0, began_ns), self._could_serve()
        self._drive.append(self.frame_id)
        if worker := self.pool.step(self.frame_id, None, lambda: None):
            self._check(worker)
            marks = [began_ns] * 4 + [int(self.now_s * 1e9)] * 4
            self.tracker.record(frame, self._heard, marks, None, overwritten=False)
        else:
            assert all(process.killed for process in warm), "a warm model stood by while the frame was dropped"
            self.tracker.unpublished(frame, self._heard, Cause.WORKER)
            self.tracker.held_up(Cause.WORKER, int(self.now_s * 1e9) - began_ns)
        self.pool.step_shadows()

    def _could_serve(self):
        slots = (self.slot("primary"), self.slot("fallback")) if self.failover.has_served else ()
        return [self.pool.workers[slot].process for slot in slots if slot and slot.warm]

    def _check(self, worker):
        process, valid = worker.process, bool(worker.output and worker.output.valid)
        assert process.verified
        assert not process.killed
        assert not process.poisoned
        assert worker.slot.state in (State.PROBATION, State.SERVING, State.FALLBACK_SERVING)
        assert process.frames[-1] == self.frame_id
        if valid and self.published and self.published[0].process is not process:
            had, needed = process.frames[-process.model.history - 1 :], self._drive[-process.model.history - 1 :]
            assert had[-len(needed) :] == needed or self._was_parked_before(process.frames[0]), "its history has a hole"
        if self._last and self._last is not process:
            assert process.session.inherited, "the smoothing was lost"
        self._last = process
        self.published.append(Published(self.frame_id, process, valid))

    def _was_parked_before(self, frame_id):
        return frame_id - max((other for other in self._drive if other < frame_id), default=-math.inf) >= 5 / STEP_S - 1
