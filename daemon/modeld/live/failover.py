"""Swap and failover: which model serves, which stay warm, and when a failed one is tried again.

Each requested model has a `ModelSlot`, and each slot is in one `State`. `TRANSITIONS` lists every change of state
that can happen. `Failover` decides when each is due. Nothing here does I/O or reads a clock.
"""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto, unique
from pathlib import Path

from modeld.session import History

_FIRST_BACKOFF_S = 0.5
_MAX_BACKOFF_S, _MAX_BACKOFF_WITH_FALLBACK_S = 15.0, 120.0
MAX_FAILURES = 3
_FORGET_FAILURES_AFTER_STEPS = 12_000  # ten minutes
_ENDED_SLOTS_KEPT = 8


class Role(StrEnum):
    PRIMARY = "primary"
    CANDIDATE = "candidate"
    PREVIOUS = "previous"
    FALLBACK = "fallback"


@unique
class State(Enum):
    """Each has a role, and the phase that `modeldStatus.swaps` shows for it."""

    PREPARING = None, "preparing"  # the manager fetches, verifies and compiles it
    LOADING = Role.CANDIDATE, "loading"
    SHADOWING = Role.CANDIDATE, "shadowing"  # it steps every frame, unpublished, to fill its history
    STARTING = Role.PRIMARY, "loading"  # for the first time, or after a failure
    CATCHING_UP = Role.PRIMARY, "shadowing"  # while the fallback serves
    PROBATION = Role.PRIMARY, "probation"
    SERVING = Role.PRIMARY, "done"
    PREVIOUS = Role.PREVIOUS, "done"  # kept warm until its successor has proved itself
    PREVIOUS_DOWN = Role.PREVIOUS, "loading"
    FALLBACK_DOWN = Role.FALLBACK, "loading"
    FALLBACK_STANDBY = Role.FALLBACK, "shadowing"
    FALLBACK_SERVING = Role.FALLBACK, "done"
    RETIRED = None, "done"
    REFUSED = None, "refused"
    REVERTED = None, "reverted"
    SUPERSEDED = None, "superseded"

    def __init__(self, role: Role | None, phase: str) -> None:
        self.role, self.phase = role, phase


class Event(Enum):
    OFFERED = auto()  # its files are ready for a worker
    LOADED = auto()  # its worker is ready for frames
    FAILED = auto()  # its worker is gone, and another will be started
    PROMOTED = auto()  # it becomes the primary
    TOOK_OVER = auto()  # its outputs are published from the next frame on
    ACCEPTED = auto()  # no previous model is kept for it, or no longer
    REPLACED = auto()  # another took over, and this one stays as a reserve
    RETIRED = auto()  # another took over, and this one is not needed
    REJECTED = auto()  # it failed, and is not tried again
    REVERTED = auto()  # it failed on probation, and the previous model came back
    CANCELLED = auto()  # the manager gave it up
    SUPERSEDED = auto()  # a newer request came before it was accepted


TRANSITIONS: Mapping[State, Mapping[Event, State]] = {
    State.PREPARING: {
        Event.OFFERED: State.LOADING,
        Event.CANCELLED: State.REFUSED,
        Event.SUPERSEDED: State.SUPERSEDED,
    },
    State.LOADING: {
        Event.LOADED: State.SHADOWING,
        Event.FAILED: State.LOADING,
        Event.PROMOTED: State.STARTING,
        Event.REJECTED: State.REFUSED,
        Event.CANCELLED: State.REFUSED,
        Event.SUPERSEDED: State.SUPERSEDED,
    },
    State.SHADOWING: {
        Event.FAILED: State.LOADING,
        Event.PROMOTED: State.CATCHING_UP,
        Event.CANCELLED: State.REFUSED,
        Event.SUPERSEDED: State.SUPERSEDED,
    },
    State.STARTING: {
        Event.LOADED: State.CATCHING_UP,
        Event.FAILED: State.STARTING,
        Event.REPLACED: State.PREVIOUS_DOWN,
        Event.RETIRED: State.RETIRED,
        Event.REJECTED: State.REFUSED,
        Event.REVERTED: State.REVERTED,
        Event.SUPERSEDED: State.SUPERSEDED,
    },
    State.CATCHING_UP: {
        Event.TOOK_OVER: State.PROBATION,
        Event.FAILED: State.STARTING,
        Event.REPLACED: State.PREVIOUS,
        Event.SUPERSEDED: State.SUPERSEDED,
    },
    State.PROBATION: {
        Event.ACCEPTED: State.SERVING,
        Event.FAILED: State.STARTING,
        Event.SUPERSEDED: State.SUPERSEDED,
    },
    State.SERVING: {
        Event.FAILED: State.STARTING,
        Event.REPLACED: State.PREVIOUS,
    },
    State.PREVIOUS: {
        Event.FAILED: State.PREVIOUS_DOWN,
        Event.PROMOTED: State.CATCHING_UP,
        Event.RETIRED: State.RETIRED,
    },
    State.PREVIOUS_DOWN: {
        Event.LOADED: State.PREVIOUS,
        Event.FAILED: State.PREVIOUS_DOWN,
        Event.PROMOTED: State.STARTING,
        Event.RETIRED: State.RETIRED,
    },
    State.FALLBACK_DOWN: {
        Event.LOADED: State.FALLBACK_STANDBY,
        Event.FAILED: State.FALLBACK_DOWN,
    },
    State.FALLBACK_STANDBY: {
        Event.TOOK_OVER: State.FALLBACK_SERVING,
        Event.FAILED: State.FALLBACK_DOWN,
    },
    State.FALLBACK_SERVING: {
        Event.REPLACED: State.FALLBACK_STANDBY,
        Event.FAILED: State.FALLBACK_DOWN,
    },
}
"""A state that has no row is final."""

_SERVING_STATES = (State.PROBATION, State.SERVING, State.FALLBACK_SERVING)
FINAL_PHASES = tuple(state.phase for state in State if state not in TRANSITIONS)


class Blame(Enum):
    """What a worker's failure says about its model."""

    MODEL = auto()  # its files are unusable, so another worker would fail too
    DEVICE = auto()  # the GPU or the machine failed, which may pass
    UNKNOWN = auto()  # a crash, a missed deadline or a non-finite output


class Verdict(StrEnum):
    """What the manager has to remember about a request."""

    SERVING = "serving"  # for the first time
    PROVED = "proved"  # one worker has served a probation's worth of frames
    FAILING = "failing"  # it keeps failing before that, and is restarted because there is no other
    REFUSED = "refused"
    REVERTED = "reverted"


@dataclass(frozen=True)
class Offer:
    """A requested model whose files are ready for a worker."""

    request: str
    name: str
    path: Path
    sha256s: tuple[str, ...] = ()
    """What a stored model's files must hash to. A local model is whatever its path holds."""
    big: bool = False
    behaviour: str = ""


@dataclass(frozen=True)
class FailoverRules:
    step_deadline_s: float
    load_deadline_s: float
    probation_frames: int
    swap_while_engaged: bool


@dataclass(eq=False)
class ModelSlot:
    """One request for a model, from its start to its end. It may have several workers in turn."""

    request: str
    name: str
    state: State = State.PREPARING
    offer: Offer = field(init=False, repr=False)
    reason: str = ""
    """Why it last failed, or why it ended."""
    served: bool = False
    accepted: bool = False
    proved: bool = False

    # Of its present worker.
    history: History | None = None
    busy: bool = False
    steps: int = 0
    frames_served: int = 0

    failed_at_s: float | None = None
    failures: int = 0
    """Recent ones."""
    failures_in_a_row: int = 0
    """Since its history was last full."""
    steps_to_return: int = 0
    """How long it must last in the shadow before it may replace the fallback."""

    @property
    def warm(self) -> bool:
        return self.history is not None

    @property
    def usable(self) -> bool:
        """It has served, and if it is down, a restart may well bring it back."""
        return self.served and (self.warm or self.failures_in_a_row <= 1)

    @property
    def failing(self) -> bool:
        return self.failures >= MAX_FAILURES and not self.proved

    @property
    def phase(self) -> str:
        """Of its request. Later failures do not undo a request that was carried out."""
        if self.accepted:
            return State.SERVING.phase
        return State.REFUSED.phase if self.failing and self.state.role is Role.PRIMARY else self.state.phase

    def record_step(self) -> None:
        self.steps += 1
        if self.history and self.history.full:
            self.failures_in_a_row = 0
        if self.steps == _FORGET_FAILURES_AFTER_STEPS:
            self.failures = self.steps_to_return = 0

    def record_failure(self, reason: str, now_s: float) -> None:
        self.reason, self.failed_at_s = reason, now_s
        self.failures, self.failures_in_a_row = self.failures + 1, self.failures_in_a_row + 1
        if self.failures > 1:  # a fault that recurs then strikes in the shadow, so service does not flap
            self.steps_to_return = min(max(self.steps_to_return, 2 * self.steps), _FORGET_FAILURES_AFTER_STEPS)
        self.history, self.busy, self.steps, self.frames_served = None, False, 0, 0


class Failover:
    def __init__(self, rules: FailoverRules, fallback: Offer | None, report: Callable[[ModelSlot, Verdict], None]):
        self.rules, self._report = rules, report
        self.slots: list[ModelSlot] = []
        """The requests that are under way or in use, and the latest that ended. The newest is last."""
        self.roles: dict[Role, ModelSlot] = {}
        """The slots that need a worker."""
        self.serving: ModelSlot | None = None
        self.has_served = False
        self.driving = False
        """Whether frames are coming. Without them, no history can be filled or lost."""
        self._fallback_may_start = False
        self._ended = deque[ModelSlot]()
        if fallback:
            self.roles[Role.FALLBACK] = slot = ModelSlot(fallback.request, fallback.name, State.FALLBACK_DOWN)
            slot.offer = fallback

    # What the manager says.

    def requested(self, request: str, name: str) -> ModelSlot:
        """A new request supersedes any that has not yet become the primary. One that is known changes nothing."""
        for slot in self.pending:
            if slot.request != request:
                self._apply(slot, Event.SUPERSEDED, "a newer request came")
        return self._find(request) or self._add(request, name)

    def offered(self, offer: Offer) -> None:
        if (slot := self.requested(offer.request, offer.name)).state is State.PREPARING:
            slot.offer, slot.name = offer, offer.name
            self._apply(slot, Event.OFFERED)
            self._fill_primary()
        elif slot.failing or slot.served:  # it is the primary already, and the manager waits for an answer
            self._report(slot, Verdict.FAILING if slot.failing else Verdict.SERVING)

    def cancelled(self, request: str, name: str, reason: str) -> None:
        """It ends that request alone, and only if it is not yet the primary."""
        if Event.CANCELLED in TRANSITIONS[(slot := self._find(request) or self._add(request, name)).state]:
            self._apply(slot, Event.CANCELLED, reason)

    # What the workers do.

    def loaded(self, slot: ModelSlot, history: History) -> None:
        slot.history = history
        self._apply(slot, Event.LOADED)
        self._fill_vacancy()

    def served_frame(self, slot: ModelSlot) -> None:
        slot.frames_served += 1
        if not slot.proved and slot.frames_served >= self.rules.probation_frames and slot.state.role is Role.PRIMARY:
            slot.proved = True
            self._report(slot, Verdict.PROVED)
            if slot.state is State.PROBATION:
                self._accept(slot)

    def failed(self, slot: ModelSlot, reason: str, blame: Blame, now_s: float) -> None:
        slot.record_failure(reason, now_s)
        self._apply(slot, Event.FAILED, reason)
        previous = self.roles.get(Role.PREVIOUS)
        match slot.state.role:
            case Role.CANDIDATE if blame is not Blame.DEVICE or slot.failing:
                self._apply(slot, Event.REJECTED)
                self._report(slot, Verdict.REFUSED)
            case Role.PRIMARY if previous and previous.usable:
                self._apply(slot, Event.REVERTED)
                self._apply(previous, Event.PROMOTED)
                self._report(slot, Verdict.REVERTED)
            case Role.PRIMARY if blame is Blame.MODEL and not slot.served:
                self._apply(slot, Event.REJECTED)
                self._fill_primary()
                self._report(slot, Verdict.REFUSED)
            case Role.PRIMARY if slot.failing and slot.failures == MAX_FAILURES:
                self._report(slot, Verdict.FAILING)
        self.let_fallback_start()

    # What time brings.

    def let_fallback_start(self) -> None:
        """Until this is called, a fallback that happens to load first leaves the first frame to the primary."""
        self._fallback_may_start = True
        self._fill_vacancy()

    def update(self, *, engaged: bool) -> None:
        """Makes the changes that are due. Call it between two frames."""
        may_swap = self.rules.swap_while_engaged or not engaged
        primary, candidate = self.roles.get(Role.PRIMARY), self.roles.get(Role.CANDIDATE)
        if primary and candidate and candidate.warm and not candidate.busy:
            # A first failure is fixed by a restart, which brings no other model into an engaged drive.
            if may_swap and self.ready(candidate) if self.serving else may_swap or primary.failures_in_a_row > 1:
                self._swap(primary, candidate)
        elif primary and primary.state is State.CATCHING_UP and may_swap and self.ready(primary) and not primary.busy:
            self._serve(primary)

    # Questions.

    @property
    def pending(self) -> list[ModelSlot]:
        return [slot for slot in self.slots if Event.CANCELLED in TRANSITIONS.get(slot.state, ())]

    @property
    def latest_slots(self) -> list[ModelSlot]:
        """Newest first. A request may be made again, and then only its last slot counts."""
        newest = {slot.request: slot for slot in self.slots}
        return [slot for slot in reversed(self.slots) if newest[slot.request] is slot]

    def ready(self, slot: ModelSlot) -> bool:
        """Whether it has shadowed for long enough to take over. A request does not wait for frames while parked."""
        if slot.history is None:
            return False
        lasted = slot.steps >= slot.steps_to_return
        return lasted and slot.history.full if self.driving else lasted or not slot.accepted

    def restart_at_s(self, slot: ModelSlot) -> float:
        """While nothing serves, a quick restart matters more than the cost of a start that fails."""
        if slot.failed_at_s is None:
            return float("-inf")
        if self.serving:
            tries, longest_s = slot.failures + 1, _MAX_BACKOFF_WITH_FALLBACK_S
        else:
            tries, longest_s = slot.failures_in_a_row, _MAX_BACKOFF_S
        return slot.failed_at_s + (min(_FIRST_BACKOFF_S * 2.0 ** min(tries - 2, 16), longest_s) if tries > 1 else 0)

    def _swap(self, primary: ModelSlot, candidate: ModelSlot) -> None:
        """The last model that proved itself is kept, however many unproved ones follow it."""
        if Role.PREVIOUS not in self.roles and (primary.proved or primary.usable):
            self._apply(primary, Event.REPLACED)
        elif primary.accepted:
            self._apply(primary, Event.RETIRED)
        elif primary.failing and not primary.warm:
            self._apply(primary, Event.REJECTED)
        else:
            self._apply(primary, Event.SUPERSEDED, "a newer request took over")
        self._apply(candidate, Event.PROMOTED)
        self._serve(candidate)

    def _fill_primary(self) -> None:
        if Role.PRIMARY not in self.roles and (candidate := self.roles.get(Role.CANDIDATE)):
            self._apply(candidate, Event.PROMOTED)

    def _fill_vacancy(self) -> None:
        roles = (Role.PRIMARY, Role.FALLBACK) if self._fallback_may_start else (Role.PRIMARY,)
        warm = [slot for role in roles if (slot := self.roles.get(role)) and slot.warm]
        if warm and not self.serving:
            self._serve(max(warm, key=lambda slot: bool(slot.history and slot.history.valid)))

    def _serve(self, slot: ModelSlot) -> None:
        if self.serving:
            self._apply(self.serving, Event.REPLACED)
        if slot.history and not self.driving:
            slot.history.from_start = True
        self._apply(slot, Event.TOOK_OVER)
        self.has_served, first, slot.served = True, not slot.served, True
        if slot.state is State.PROBATION:
            if Role.PREVIOUS not in self.roles or not self.rules.probation_frames:
                self._accept(slot)
            if first:
                self._report(slot, Verdict.SERVING)

    def _accept(self, slot: ModelSlot) -> None:
        if previous := self.roles.get(Role.PREVIOUS):
            self._apply(previous, Event.RETIRED)
        self._apply(slot, Event.ACCEPTED)
        slot.accepted = True

    def _find(self, request: str) -> ModelSlot | None:
        slots = (*self.pending, self.roles.get(Role.PRIMARY))
        return next((slot for slot in slots if slot and slot.request == request), None)

    def _add(self, request: str, name: str) -> ModelSlot:
        self.slots.append(slot := ModelSlot(request, name))
        return slot

    def _apply(self, slot: ModelSlot, event: Event, reason: str = "") -> None:
        """The only place where a state changes. An event that the table lacks is a bug, and changes nothing."""
        state = TRANSITIONS[slot.state][event]
        if slot.state.role:
            del self.roles[slot.state.role]
        if state.role:
            self.roles[state.role] = slot
        slot.state, slot.reason = state, reason or slot.reason
        self.serving = next((other for other in self.roles.values() if other.state in _SERVING_STATES), None)
        if state not in TRANSITIONS:
            self._ended.append(slot)
            if len(self._ended) > _ENDED_SLOTS_KEPT:
                self.slots.remove(self._ended.popleft())
