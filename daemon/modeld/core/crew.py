"""Keeps a worker in each of the roster's seats, gives each its frames, and holds each to its deadlines.

Only the model that serves is waited for. The others get each frame after it is published, and may lag a little.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

from modeld.core.causes import Cause
from modeld.core.roster import Model, Role, Roster, Seat

_MAX_BACKLOG = 4
_MAX_LAPSES = 3
_HEAD_START_S = 5.0  # enough to load a primary from the cache, but not to fetch or compile it
_SLOW_DEVICE_MARGIN = 5
_ATTACH_S = 3.0  # registering a camera's memory with a GPU takes far longer than a step


class Loading(NamedTuple):
    phase: str


class Loaded(NamedTuple):
    history_frames: int
    step_s: float


class Finished:
    """The worker has done what it was last given."""


class Fault(NamedTuple):
    reason: str
    error: Exception | None = None
    """What the worker raised, if it knew what was wrong."""
    for_good: bool = False


News = Loading | Loaded | Finished | Fault


class Step(Enum):
    GOOD = auto()
    SKIPPED = auto()
    OVERWRITTEN = auto()
    NOT_FINITE = auto()


class Runner(Protocol):
    """One worker, and the filters around its model. Only `news` waits."""

    def attach(self) -> None:
        """Starts to take up the present cameras, with an empty history."""

    def begin(self, task: Any) -> None: ...

    def news(self, timeout_s: float) -> News | None: ...

    def conclude(self) -> Step: ...

    def inherit(self, other: Self) -> None:
        """Carries on the smoothing and the lane change of the one that served before."""

    def close(self, fault: str = "") -> None: ...


AnyRunner = TypeVar("AnyRunner", bound=Runner)


class _Doing(Enum):
    LOADING = "in loading"
    ATTACHING = "in taking up the cameras"
    STEPPING = "in a step"


@dataclass(eq=False)
class Member(Generic[Model, AnyRunner]):
    seat: Seat[Model]
    runner: AnyRunner
    phase: str = "starting"
    doing: _Doing | None = None
    since_s: float = 0.0
    allowed_s: float = 0.0
    step_deadline_s: float = 0.0
    must_attach: bool = True
    backlog: deque[object] = field(default_factory=deque)
    lapses: int = 0
    lapsed: bool = False
    """The step under way comes before a hole in its history."""
    last_step: Step | None = None
    valid: bool = False
    """Whether it had all the history that it should when it began the frame that it last served."""


class Crew(Generic[Model, AnyRunner]):
    def __init__(
        self,
        roster: Roster[Model],
        hire: Callable[[Model, Role], AnyRunner],
        clock: Callable[[], float],
        report: Callable[[Seat[Model], Role, Fault], None],
    ) -> None:
        self.roster, self._hire, self._clock, self._report = roster, hire, clock, report
        self.members: dict[Seat[Model], Member[Model, AnyRunner]] = {}
        self.lead: AnyRunner | None = None
        """The last to have served a frame of this drive."""
        self.failures = 0
        self._patient_until_s = clock() + _HEAD_START_S

    @property
    def busy_with(self) -> Cause:
        """What the work between frames is mostly for."""
        if self.roster.candidate or self.roster.previous:
            return Cause.SWAP
        return Cause.PUBLISH if all(seat.warm for seat in self.roster.seats) else Cause.WORKER

    @property
    def swapping(self) -> bool:
        """Whether a swap is taking the machine's time just now."""
        seats = self.roster.candidate, self.roster.previous
        return any(seat and seat.behind for seat in seats)

    def new_drive(self) -> None:
        self.roster.new_drive()
        self.lead = None
        for member in self.members.values():
            member.must_attach = True
            member.backlog.clear()
            self._feed(member)

    def serve(self, task: object, meanwhile: Callable[[], None]) -> Member[Model, AnyRunner] | None:
        """Who stepped the frame, if anyone could. If one fails on it, the next in line gets the same frame."""
        roster = self.roster
        roster.frame_arrived()
        while seat := roster.serving:
            if not self._await(member := self.members[seat]):
                continue
            runner = member.runner
            if self.lead and self.lead is not runner:
                runner.inherit(self.lead)
            self.lead, member.valid = runner, seat.valid
            self._begin(member, task)
            meanwhile()
            if self._await(member):
                roster.frame_served()
                return member
        return None

    def shadow(self, task: object) -> None:
        """Gives the frame that `serve` was just given to all the others."""
        for member in list(self.members.values()):
            if member.seat.warm and member.seat is not self.roster.serving:
                if len(member.backlog) == _MAX_BACKLOG and not self._lapse(member):
                    continue
                member.backlog.append(task)
                self._feed(member)

    def tend(self, *, engaged: bool) -> None:
        """Between frames: on news from any worker, and at `due_s`."""
        for member in list(self.members.values()):
            self._hear(member, 0)
        if self._clock() >= self._patient_until_s:
            self.roster.lose_patience()
        self.roster.settle(engaged=engaged)
        seats = self.roster.seats
        for seat in self.members.keys() - seats.keys():
            self.members.pop(seat).runner.close()
        for seat, role in seats.items():
            if seat not in self.members and self._clock() >= self.roster.restart_at_s(seat):
                self._seat(seat, role)

    @property
    def due_s(self) -> float:
        deadlines = [member.since_s + member.allowed_s for member in self.members.values() if member.doing]
        restarts = [self.roster.restart_at_s(seat) for seat in self.roster.seats if seat not in self.members]
        return min(deadlines + restarts, default=float("inf"))

    def close(self) -> None:
        while self.members:
            self.members.popitem()[1].runner.close()

    def _seat(self, seat: Seat[Model], role: Role) -> None:
        try:
            self.members[seat] = Member(seat, self._hire(seat.model, role))
        except OSError as error:
            self._blame(seat, Fault(f"its worker could not be started: {error.strerror}", error))
        else:
            self._expect(self.members[seat], _Doing.LOADING, self.roster.rules.load_deadline_s)

    def _await(self, member: Member[Model, AnyRunner]) -> bool:
        """Until it has nothing left to do. False if it failed instead."""
        while member.doing:
            self._hear(member, max(0.0, member.since_s + member.allowed_s - self._clock()))
        return member.seat.warm

    def _hear(self, member: Member[Model, AnyRunner], timeout_s: float) -> None:
        # Read first: if this process is stalled after looking, the worker is not to blame.
        overdue = member.doing and not timeout_s and self._clock() >= member.since_s + member.allowed_s
        rules = self.roster.rules
        match member.runner.news(timeout_s):
            case Finished():
                self._finished(member)
            case Loading(phase):
                member.phase = phase
                self._expect(member, _Doing.LOADING, rules.load_deadline_s)
            case Loaded(history_frames, step_s):
                member.phase, member.doing = "ready", None
                member.step_deadline_s = max(rules.step_deadline_s, _SLOW_DEVICE_MARGIN * step_s)
                self._feed(member)
                self.roster.loaded(member.seat, history_frames)
            case Fault() as fault:
                self._fail(member, fault)
            case None if overdue and member.doing:
                self._fail(member, Fault(f"its worker hung {member.doing.value} for {member.allowed_s:.3g} s"))

    def _finished(self, member: Member[Model, AnyRunner]) -> None:
        seat, stepped = member.seat, member.doing is _Doing.STEPPING and not member.must_attach
        member.doing = None
        if stepped:
            step = member.last_step = member.runner.conclude()
            if step is Step.NOT_FINITE:
                self._fail(member, Fault("it gave a non-finite output"))
                return
            if step is Step.OVERWRITTEN and seat is not self.roster.serving:
                seat.missed()
            elif step is not Step.SKIPPED and not member.lapsed:
                seat.stepped()
            member.lapses *= not seat.full
        member.lapsed = False
        self._feed(member)

    def _lapse(self, member: Member[Model, AnyRunner]) -> bool:
        """It is so far behind that the camera may reuse its frames, so its history starts again. False if it failed."""
        member.backlog.clear()
        member.seat.missed()
        member.lapsed = True
        member.lapses += member.doing is _Doing.STEPPING
        if member.lapses >= _MAX_LAPSES:
            self._fail(member, Fault("it cannot keep up with the camera beside the model that serves"))
        return member.seat.warm

    def _feed(self, member: Member[Model, AnyRunner]) -> None:
        if member.doing:
            return
        member.seat.behind = False
        if member.must_attach:
            member.must_attach = False
            member.runner.attach()
            self._expect(member, _Doing.ATTACHING, _ATTACH_S + member.step_deadline_s)
        elif member.backlog:
            self._begin(member, member.backlog.popleft())

    def _begin(self, member: Member[Model, AnyRunner], task: object) -> None:
        member.runner.begin(task)
        self._expect(member, _Doing.STEPPING, member.step_deadline_s)

    def _expect(self, member: Member[Model, AnyRunner], doing: _Doing, allowed_s: float) -> None:
        member.doing, member.since_s, member.allowed_s, member.seat.behind = doing, self._clock(), allowed_s, True

    def _fail(self, member: Member[Model, AnyRunner], fault: Fault) -> None:
        seat = member.seat
        self.members.pop(seat).runner.close(fault.reason)
        member.doing, seat.behind = None, False
        self._blame(seat, fault)

    def _blame(self, seat: Seat[Model], fault: Fault) -> None:
        if role := self.roster.seats.get(seat):
            self.failures += fault.error is None
            self._report(seat, role, fault)
        self.roster.failed(seat, fault.reason, self._clock(), for_good=fault.for_good)
