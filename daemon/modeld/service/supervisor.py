"""Joins the manager, which says what should run, to the crew, which runs it."""

import logging
import time
from collections import deque
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from modeld.bus.sockets import Poller
from modeld.core.crew import Crew, Fault
from modeld.core.errors import InputError
from modeld.core.roster import Role, Roster, Seat, Verdict
from modeld.engines.devices import check_device
from modeld.models.contract import BIG_PREFIX
from modeld.models.locate import is_stored, model_files
from modeld.service import channel
from modeld.service.cameras import Cameras
from modeld.service.journal import Entry
from modeld.service.logs import repeats
from modeld.service.manager.protocol import (
    LoadFailed,
    Notice,
    Offer,
    Outcome,
    Progress,
    Refusal,
    Serving,
    Start,
    ToManager,
    starting_request,
)
from modeld.service.runner import Runner
from modeld.service.scheduling import favour_worker
from modeld.service.swaps import FINAL, Swap, Swaps
from modeld.service.worker_handle import Workers
from modeld.settings import Settings
from modeld.store.entry import Local
from modeld.store.names import local_path
from modeld.util.process import Child, RestartingChild

_COMPILER_NICENESS = 10
_UNTOLD = 64
_MANAGER_STOP_S = 1.0  # to clear its flags in the params

log = logging.getLogger(__name__)


def _named(name: str, request: str, behaviour: str = "") -> Offer:
    """A model that a setting names. If it is a catalog's, its worker fetches it."""
    if not (path := local_path(name)):
        return Offer(request, name, Path(name), behaviour=behaviour)
    big = False
    with suppress(InputError, OSError):  # its worker will say so
        big = model_files([path])[0].name.startswith(BIG_PREFIX)
    return Offer(request, Local(path=path.absolute()).name, path, (), big, behaviour)


def _check(settings: Settings) -> None:
    """Mistakes that would otherwise show only once the fallback was needed."""
    if not settings.manager and not settings.model:
        raise InputError("no model is chosen, and with `manager = false` none can be; pass --model")
    if settings.fallback:
        check_device(settings.fallback_options)
        for file in model_files([path]) if (path := local_path(settings.fallback)) else ():
            if not is_stored(file):
                raise InputError(f"the fallback {file} does not exist; check --fallback")
    elif settings.fallback_device or settings.fallback_engine:
        raise InputError("the fallback has a device or an engine but no model; pass --fallback")


class Supervisor:
    def __init__(
        self, settings: Settings, cameras: Cameras, poller: Poller, interrupt: int, spare: Child | None
    ) -> None:
        _check(settings)
        self._settings, self._cameras, self._workers = settings, cameras, Workers(interrupt, spare)
        fallback = _named(settings.fallback, "fallback") if settings.fallback else None
        self.roster = Roster(settings.rules, fallback, self._concluded)
        self.crew = Crew(self.roster, self._hire, time.monotonic, self._failed)
        self.swaps = Swaps()
        self.journal: list[Entry] | None = [] if settings.fault_seconds else None
        self._starting = starting_request(settings.model) if settings.model else None
        self._serving: Runner | None = None
        self._announced: set[Runner] = set()
        self._assumptions: set[str] = set()
        self._bigs: Serving | None = None
        self._untold: deque[ToManager] = deque(maxlen=_UNTOLD)
        if settings.model and self._starting and (local_path(settings.model) or not settings.manager):
            self.roster.offer(_named(settings.model, self._starting, settings.behaviour))
        self.manager: RestartingChild | None = None
        self.tend(engaged=False)  # the first worker should not wait for the manager's start
        if settings.manager:
            start = Start(settings, None)
            process = partial(Child, "modeld.service.manager.__main__:main", "modeld.manager", niceness=10)
            self.manager = RestartingChild("the model manager", process, lambda: self._start(start), poller)

    def fileno(self) -> int:
        """Readable when `tend` has news from a worker."""
        return self._workers.news.fileno()

    def heard(self, message: object) -> None:
        """From the manager."""
        match message:
            case Progress(request, name, phase, detail, fraction):
                self._supersede(request)
                if not self._seated(request):
                    self._note(Swap(request, name, phase, detail, -1 if fraction is None else fraction))
            case Offer(request):
                self._supersede(request)
                if not self._seated(request):
                    self.roster.offer(message)
            case Refusal(request, name, reason):
                if request == self._starting and not (self.roster.fallback or self.roster.has_served):
                    raise InputError(reason)
                if self.roster.candidate and self.roster.candidate.model.request == request:
                    self.roster.withdraw()
                log.error("not using %s: %s", name, reason, extra=repeats(reason))
                self.swaps.note(Swap(request, name, "refused", reason))
            case Notice(text):
                log.warning("%s", text, extra=repeats(text))

    def tend(self, *, engaged: bool, chestnut_present: bool = False) -> None:
        self.crew.tend(engaged=engaged)
        self._workers.check()
        roster = self.roster
        for seat, member in self.crew.members.items():
            if seat.warm and member.runner not in self._announced:
                self._announce(member.runner, roster.seats[seat])
        if roster.serving and (runner := self.crew.members[roster.serving].runner) is not self._serving:
            self._changed_to(roster.serving, runner)
        if self._settings.spare_worker and all(seat.warm for seat in roster.seats) and roster.serving:
            self._workers.keep_spare()
        for incoming in (roster.primary, roster.candidate):
            if incoming and not incoming.served:
                self._note(self._on_its_way(incoming, engaged=engaged))
        if roster.primary and roster.previous:
            offer, share = roster.primary.model, roster.primary.frames_served / roster.rules.probation_frames
            self._note(Swap(offer.request, offer.name, "probation", f"{roster.previous.model.name} stays warm", share))
        self._tell(chestnut_present)

    def close(self) -> None:
        self.crew.close()
        if self.manager:
            self.manager.close(_MANAGER_STOP_S)
        self._workers.close()

    def _start(self, start: Start) -> Start:
        primary, self._bigs = self.roster.primary, None
        return replace(start, serving=primary.model if primary else None)

    def _hire(self, offer: Offer, role: Role) -> Runner:
        settings = self._settings
        options = settings.fallback_options if role is Role.FALLBACK else settings.engine_options
        if len(self.roster.seats) > 1:  # another model may be serving
            options = replace(options, niceness=_COMPILER_NICENESS)
        job = channel.Load(offer.path, offer.sha256s, offer.behaviour, options, settings.sources)
        return Runner(self._workers.hire(job), self._cameras, settings, self.journal)

    def _seated(self, request: str) -> bool:
        """A manager that has been restarted offers again what was pending."""
        return any(seat and seat.model.request == request for seat in (self.roster.primary, self.roster.candidate))

    def _supersede(self, request: str) -> None:
        roster = self.roster
        if roster.candidate and roster.candidate.model.request != request:
            roster.withdraw()
        for swap in list(self.swaps):
            if swap.phase not in FINAL and swap.request != request and not self._seated(swap.request):
                self._note(Swap(swap.request, swap.name, "superseded", "a newer request came"))

    def _on_its_way(self, seat: Seat[Offer], *, engaged: bool) -> Swap:
        request, name, member = seat.model.request, seat.model.name, self.crew.members.get(seat)
        if self.roster.failing(seat) and not seat.warm:
            return Swap(request, name, "refused", "its worker keeps failing, and is still being restarted")
        if not member or not seat.warm:
            return Swap(request, name, "loading", member.phase if member else "its worker is to be restarted")
        if not self.roster.proven(seat) or not engaged or self.roster.rules.swap_while_engaged:
            return Swap(request, name, "shadowing", "filling its history", min(seat.frames / (seat.needed or 1), 1))
        return Swap(request, name, "waiting", "for latActive and longActive to be false")

    def _note(self, swap: Swap) -> None:
        before = next((old for old in self.swaps if old.request == swap.request), None)
        # The first model's worker speaks for itself.
        if (not before or before.phase != swap.phase) and (self.roster.has_served or swap.phase == "fetching"):
            log.info("%s: %s (%s)", swap.name, swap.phase, swap.detail, extra=repeats(swap.request + swap.phase))
        self.swaps.note(swap)

    def _announce(self, runner: Runner, role: Role) -> None:
        self._announced = {member.runner for member in self.crew.members.values()} & self._announced | {runner}
        favour_worker(runner.worker.pid, self._settings, serving=False)
        contract, description = runner.worker.ready.contract, runner.worker.ready.description
        if contract.toy:
            log.warning("%s is %s: its outputs must never control a vehicle", contract.name, contract.toy)
        if (assumption := contract.assumption()) and assumption not in self._assumptions:
            self._assumptions.add(assumption)
            log.info("%s", assumption)
        ready = "ready:" if role is Role.PRIMARY else f"the {role} is warm:"
        log.info("%s %s (%s family) with %s", ready, contract.name, contract.family, description)

    def _changed_to(self, seat: Seat[Offer], runner: Runner) -> None:
        if self._serving or seat is self.roster.fallback:
            which = "the fallback, " if seat is self.roster.fallback else ""
            until = "" if seat.valid else "; its outputs are marked invalid until its history is full"
            log.info("now serving %s%s%s", which, seat.model.name, until)
        for member in self.crew.members.values():
            if member.seat.warm:
                favour_worker(member.runner.worker.pid, self._settings, serving=member.runner is runner)
        self._serving = runner

    def _failed(self, seat: Seat[Offer], role: Role, fault: Fault) -> None:
        roster, offer = self.roster, seat.model
        # With no model to go on with, and none that the manager could try instead, a wrong start ends the daemon.
        hopeless = offer.request == self._starting or not fault.for_good
        if fault.error and hopeless and not (roster.has_served or roster.fallback):
            raise fault.error
        log.error("the %s model, %s, failed: %s", role, offer.name, fault.reason)
        if fault.for_good and seat.served and role is not Role.FALLBACK:
            self._untold.append(LoadFailed(offer, fault.reason))

    def _concluded(self, offer: Offer, verdict: Verdict, reason: str) -> None:
        if verdict in FINAL:
            self.swaps.note(Swap(offer.request, offer.name, verdict, reason))
        if verdict != "done" and verdict != "superseded":
            primary = self.roster.primary
            self._untold.append(Outcome(offer, verdict, reason, primary.model if primary and primary.served else None))

    def _tell(self, chestnut_present: bool) -> None:
        """What a manager that is down cannot hear is kept for the next."""
        roster, members = self.roster, self.crew.members
        big = bool(roster.serving and members[roster.serving].runner.worker.ready.contract.big)
        coming = (seat for seat in (roster.primary, roster.candidate) if seat in members and seat is not roster.serving)
        if (bigs := Serving(big, any(seat and seat.model.big for seat in coming), chestnut_present)) != self._bigs:
            self._bigs = bigs
            self._untold.append(bigs)
        while self._untold and self.manager and self.manager.send(self._untold[0]):
            self._untold.popleft()
