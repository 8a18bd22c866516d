"""The real roster, crew and ledger, around a fake clock and fake workers."""

import errno
import math
from collections import deque
from dataclasses import dataclass

from modeld.core.behaviour import STEP_NS, STEP_S
from modeld.core.causes import Cause, Ledger
from modeld.core.crew import Crew, Fault, Finished, Loaded, Step
from modeld.core.pairing import Frame
from modeld.core.roster import Roster, Rules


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


class FakeRunner:
    def __init__(self, world, model):
        self.world, self.model, self.frames, self.steps = world, model, [], 0
        self.verified, self.closed, self.poisoned, self.hung, self.inherited = model.sound, False, False, False, None
        self.next_step = Step.GOOD
        unfit = Fault("its hash is wrong", ValueError(), for_good=True)
        self.pending = world.now_s + model.load_s, Loaded(model.history, 0.002) if model.sound else unfit

    def attach(self):
        self.frames = []
        self._work(0.03)

    def begin(self, frame_id):
        self.frames.append(frame_id)
        self.steps += 1
        self._work(self.model.step_s)
        if self.steps > self.model.lasts:
            self.crash()

    def _work(self, seconds):
        assert not self.closed
        assert not self.pending or isinstance(self.pending[1], Fault), "it was given two things at once"
        self.pending = self.pending or (self.world.now_s + seconds, Finished())

    def crash(self):
        self.pending, self.hung = (self.world.now_s, Fault("it crashed")), False

    @property
    def due_s(self):
        return self.pending[0] if self.pending and not self.hung else math.inf

    def news(self, timeout_s):
        assert not self.closed
        if self.due_s > self.world.now_s + timeout_s:
            self.world.now_s += timeout_s and timeout_s + 1e-6
            return None
        (at_s, news), self.pending = self.pending, None
        self.world.now_s = max(self.world.now_s, at_s)
        return news

    def conclude(self):
        step, self.next_step = self.next_step, Step.GOOD
        return Step.NOT_FINITE if self.poisoned else step

    def inherit(self, other):
        self.inherited = other

    def close(self, fault=""):
        self.closed = True


@dataclass
class Published:
    frame_id: int
    runner: FakeRunner
    valid: bool


class Simulation:
    """It does what the loop does, and checks the invariants at each frame."""

    def __init__(self, primary, fallback=None, **rules):
        self.now_s, self.engaged, self.exhausted, self.frame_id = 0.0, False, False, 0
        self.runners, self.verdicts, self.published, self.faults = [], [], [], []
        self.roster = Roster(Rules(**{"probation_frames": 10, "load_deadline_s": 1} | rules), fallback, self._told)
        self.crew = Crew(self.roster, self._hire, lambda: self.now_s, lambda *report: self.faults.append(report))
        self.ledger, self._heard, self._drive, self._last = Ledger(STEP_NS), deque(maxlen=100), [], None
        self.roster.offer(primary)

    @property
    def alive(self):
        return [member.runner for member in self.crew.members.values()]

    def runner(self, model):
        return next(runner for runner in self.alive if runner.model is model)

    def names(self, since=0):
        """Of the models that served, in turn."""
        names = [frame.runner.model.name for frame in self.published[since:]]
        return [name for at, name in enumerate(names) if not at or names[at - 1] != name]

    def restart_camera(self):
        self._drive, self._last = [], None
        self.crew.new_drive()
        self.ledger.new_drive()

    def idle(self, seconds):
        self._tend_until(self.now_s + seconds)
        self.frame_id = int(self.now_s / STEP_S)
        return self

    def run(self, frames):
        last_id = self.frame_id + frames
        while self.frame_id < last_id:
            self._tend_until((self.frame_id + 1) * STEP_S)
            newest = max(self.frame_id + 1, int(self.now_s / STEP_S))
            self._heard += (
                Frame(0, None, n, 0, 0, 0, int(self.now_s * 1e9)) for n in range(self.frame_id + 1, newest + 1)
            )
            self.frame_id = newest
            self._step()
        return self

    def _hire(self, model, _):
        if self.exhausted:
            raise OSError(errno.EMFILE, "Too many open files")
        self.runners.append(FakeRunner(self, model))
        return self.runners[-1]

    def _told(self, model, verdict, _):
        self.verdicts.append((model.name, verdict))

    def _tend_until(self, until_s):
        while True:
            before = self.roster.serving
            self.crew.tend(engaged=self.engaged)
            if before and before.warm and before is not self.roster.serving:
                assert not self.engaged or self.roster.rules.swap_while_engaged, "it swapped while engaged"
                assert self.roster.serving.valid, "a sound model gave way to one with less history"
                assert not self.crew.members[self.roster.serving].backlog, "one that lagged took over"
            if (due_s := min([self.crew.due_s + 1e-6, *(runner.due_s for runner in self.alive)])) > until_s:
                self.now_s = max(self.now_s, until_s)
                return
            self.now_s = max(self.now_s, due_s)

    def _step(self):
        began_ns, at_ns = int(self.now_s * 1e9), self.frame_id * STEP_NS
        frame, warm = Frame(0, None, self.frame_id, at_ns, at_ns, 0, began_ns), self._could_serve()
        self._drive.append(self.frame_id)
        if member := self.crew.serve(self.frame_id, lambda: None):
            self._check(member.runner, member.valid)
            marks = [began_ns] * 4 + [int(self.now_s * 1e9)] * 4
            self.ledger.account(frame, self._heard, marks, None, overwritten=False)
        else:
            assert all(runner.closed for runner in warm), "a warm model stood by while the frame was dropped"
            self.ledger.unpublished(frame, self._heard, Cause.WORKER)
            self.ledger.held_up(Cause.WORKER, int(self.now_s * 1e9) - began_ns)
        self.crew.shadow(self.frame_id)

    def _could_serve(self):
        seats = self.roster.primary, self.roster.fallback
        return [self.crew.members[seat].runner for seat in seats if seat and seat.warm and self.roster.has_served]

    def _check(self, runner, valid):
        assert runner.verified
        assert not runner.closed
        assert not runner.poisoned
        assert {(runner.model.name, "refused"), (runner.model.name, "reverted")}.isdisjoint(self.verdicts)
        assert runner.frames[-1] == self.frame_id
        if valid and self.published and self.published[0].runner is not runner:
            needed = runner.model.history + 1
            assert runner.frames[-needed:] == self._drive[-needed:], "its history has a hole"
        if self._last and self._last is not runner:
            assert runner.inherited, "the smoothing was lost"
        self._last = runner
        self.published.append(Published(self.frame_id, runner, valid))
