"""The rules of swap and failover: which model serves, which are kept warm, and when a failed one is tried again."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Generic, Literal, TypeVar

Model = TypeVar("Model")
Verdict = Literal["serving", "proved", "failing", "done", "refused", "reverted", "superseded"]
"""
- serving: it has its first turn.
- proved: it has served a probation's worth of frames.
- failing: it keeps failing before that, and is still being restarted.
- The others end a request. Reverted is a failure on probation, and refused an earlier one.
"""

_FIRST_PAUSE_S = 0.5
_LONGEST_PAUSE_S, _LONGEST_COVERED_PAUSE_S = 15.0, 120.0
_FAILING_AFTER = 3
_FORGIVEN_AFTER_STEPS = 12_000  # ten minutes


class Role(StrEnum):
    PRIMARY = "primary"
    CANDIDATE = "candidate"
    PREVIOUS = "previous"
    FALLBACK = "fallback"


@dataclass(frozen=True)
class Rules:
    step_deadline_s: float = 0.1
    load_deadline_s: float = 60.0
    probation_frames: int = 200
    swap_while_engaged: bool = False


@dataclass(eq=False)
class Seat(Generic[Model]):
    """A model's record, which outlasts its workers."""

    model: Model
    needed: int | None = None
    """How many frames fill its history. None until its worker is ready."""
    frames: int = 0
    """How many are in it, with none left out."""
    from_the_start: bool = False
    """It has had every frame of this drive, so no model could have more history."""
    behind: bool = False
    """Its worker has yet to finish what it was given."""
    served: bool = False
    frames_served: int = 0

    steps: int = 0
    """Of its present worker."""
    failed_at_s: float | None = None
    failures: int = 0
    """Recent ones."""
    stumbles: int = 0
    """Failures since its history was last full."""
    owed: int = 0
    """The steps that it must survive before it may displace the fallback."""

    @property
    def warm(self) -> bool:
        return self.needed is not None

    @property
    def full(self) -> bool:
        return self.needed is not None and self.frames >= self.needed

    @property
    def valid(self) -> bool:
        return self.full or self.from_the_start

    @property
    def dependable(self) -> bool:
        """It has served, and if it is down, a restart may yet bring it back."""
        return self.served and (self.warm or self.stumbles <= 1)

    def stepped(self) -> None:
        self.frames, self.steps = self.frames + 1, self.steps + 1
        if self.full:
            self.stumbles = 0
        if self.steps == _FORGIVEN_AFTER_STEPS:
            self.failures = self.owed = 0

    def missed(self) -> None:
        self.frames, self.from_the_start = 0, False

    def fell(self, now_s: float) -> None:
        self.failed_at_s, self.failures, self.stumbles = now_s, self.failures + 1, self.stumbles + 1
        if self.failures > 1:  # so a fault that recurs strikes in the shadow, and service does not flap
            self.owed = min(max(self.owed, 2 * self.steps), _FORGIVEN_AFTER_STEPS)
        self.needed, self.steps = None, 0
        self.missed()


class Roster(Generic[Model]):
    def __init__(self, rules: Rules, fallback: Model | None, tell: Callable[[Model, Verdict, str], None]) -> None:
        """`tell` hears what became of each offer, and why."""
        self.rules, self._tell = rules, tell
        self.primary: Seat[Model] | None = None
        self.candidate: Seat[Model] | None = None
        self.previous: Seat[Model] | None = None
        self.fallback = None if fallback is None else Seat(fallback)
        self.serving: Seat[Model] | None = None
        """The primary or the fallback."""
        self.has_served = False
        self._driving = False
        self._patient = True

    @property
    def seats(self) -> dict[Seat[Model], Role]:
        seats = self.primary, self.candidate, self.previous, self.fallback
        return {seat: role for seat, role in zip(seats, Role, strict=True) if seat}

    def offer(self, model: Model) -> None:
        """It replaces any candidate."""
        if self.primary:
            self.candidate = Seat(model)
        else:
            self.primary = Seat(model)

    def withdraw(self) -> None:
        self.candidate = None

    def lose_patience(self) -> None:
        """Until then, a fallback that happens to load sooner leaves the first turn to the primary."""
        self._patient = False
        self._fill_vacancy()

    def new_drive(self) -> None:
        """The camera has come, gone or restarted, and every history is emptied."""
        self._driving = False
        for seat in self.seats:
            seat.frames, seat.from_the_start = 0, seat.warm

    def frame_arrived(self) -> None:
        self._driving = True

    def frame_served(self) -> None:
        if seat := self.serving:
            seat.frames_served += 1
            if seat is self.primary and seat.frames_served == self._frames_to_prove:
                self._tell(seat.model, "proved", "")

    def loaded(self, seat: Seat[Model], needed: int) -> None:
        seat.needed, seat.from_the_start = needed, not self._driving or not self.has_served
        self._fill_vacancy()

    def failed(self, seat: Seat[Model], reason: str, now_s: float, *, for_good: bool) -> None:
        """`for_good` says that the model itself was found unfit, so that another worker would fare no better."""
        seat.fell(now_s)
        if seat is self.serving:
            self.serving = None
        if seat is self.candidate:
            self.candidate = None
            self._tell(seat.model, "refused", reason)
        elif seat is self.primary and self.previous and self.previous.dependable:
            self.primary, self.previous = self.previous, None
            self._tell(seat.model, "reverted", reason)
        elif seat is self.primary and for_good and not seat.served:
            self.primary, self.candidate = self.candidate, None
            self._tell(seat.model, "refused", reason)
        elif seat is self.primary and self.failing(seat) and seat.failures == _FAILING_AFTER:
            self._tell(seat.model, "failing", reason)
        self.lose_patience()

    def failing(self, seat: Seat[Model]) -> bool:
        return seat.failures >= _FAILING_AFTER and seat.frames_served < self._frames_to_prove

    def restart_at_s(self, seat: Seat[Model]) -> float:
        """With nothing serving, haste matters more than the cost of a futile start."""
        if seat.failed_at_s is None:
            return float("-inf")
        tries, longest_s = (
            (seat.failures + 1, _LONGEST_COVERED_PAUSE_S) if self.serving else (seat.stumbles, _LONGEST_PAUSE_S)
        )
        return seat.failed_at_s + (min(_FIRST_PAUSE_S * 2.0 ** min(tries - 2, 16), longest_s) if tries > 1 else 0)

    def proven(self, seat: Seat[Model]) -> bool:
        """Whether it has shadowed enough. Before a drive's first frame there is no history to lose."""
        return seat.warm and seat.steps >= seat.owed and (seat.full or not self._driving)

    def settle(self, *, engaged: bool) -> None:
        """Between two frames: makes the changes that are due."""
        calm, primary, candidate = self.rules.swap_while_engaged or not engaged, self.primary, self.candidate
        if primary and candidate and candidate.warm and not candidate.behind:
            # A first failure is mended by a restart, which brings no other model into an engaged drive.
            if calm and self.proven(candidate) if self.serving else calm or primary.stumbles > 1:
                self._promote(candidate, primary)
        elif primary and primary is not self.serving and calm and self.proven(primary) and not primary.behind:
            self._serve(primary)
        if self.primary and self.primary.frames_served >= self.rules.probation_frames:
            self._end_probation()

    @property
    def _frames_to_prove(self) -> int:
        return max(self.rules.probation_frames, 1)

    def _promote(self, candidate: Seat[Model], primary: Seat[Model]) -> None:
        self._end_probation()
        self.primary, self.candidate, self.previous = candidate, None, primary if primary.dependable else None
        if not primary.served:
            self._tell(primary.model, "superseded", "a newer request was ready first")
        self._serve(candidate)

    def _fill_vacancy(self) -> None:
        seats = self.primary, None if self._patient else self.fallback
        if not self.serving and (warm := [seat for seat in seats if seat and seat.warm]):
            self._serve(max(warm, key=lambda seat: seat.valid))

    def _serve(self, seat: Seat[Model]) -> None:
        self.serving, self.has_served, first = seat, True, not seat.served
        seat.served = True
        if first and seat is self.primary:
            self._tell(seat.model, "serving", "")
            if not self.previous:
                self._tell(seat.model, "done", "")

    def _end_probation(self) -> None:
        if self.primary and self.previous:
            self.previous = None
            self._tell(self.primary.model, "done", "")
