"""Takes one selection at a time as far as an offer, and remembers what became of it."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

from modeld.core.errors import printable
from modeld.service.manager.announcer import Announcer
from modeld.service.manager.desk import Desk
from modeld.service.manager.preparing import prepare
from modeld.service.manager.protocol import LoadFailed, Offer, Outcome, Progress
from modeld.service.manager.upkeep import Upkeep
from modeld.store.choice import Choice, Selection
from modeld.store.entry import Entry, Local
from modeld.store.task import Step, Task

_KNOWN = 64
"""How many selections the loop may still speak of."""


@dataclass
class _Pending:
    selection: Selection
    prepared: Callable[[bool], None] | None
    task: Task = field(init=False)


class Selector:
    def __init__(self, desk: Desk, announcer: Announcer, upkeep: Upkeep, choice: Choice) -> None:
        self._desk, self._announcer, self._upkeep = desk, announcer, upkeep
        self._pending: _Pending | None = None
        self._served: list[Selection] = []
        """The model that serves, then the one before it, which may have to take back over."""
        self._known = {selection.request: selection for selection in choice.history if selection.chosen}
        self._held: dict[str, ExitStack] = {}
        self.backups: list[Selection] = []
        """What to try, in order, for as long as nothing serves."""
        self.later: Selection | None = None
        """What to take up once something does."""

    @property
    def idle(self) -> bool:
        return self._pending is None

    @property
    def in_use(self) -> list[Entry]:
        return [selection.model for selection in self._served if isinstance(selection.model, Entry)]

    def resume(self, serving: Offer) -> Selection:
        """The loop had it before this process started."""
        if not (selection := self._selection(serving)).chosen:
            self._remember(selection)
        self._adopt(selection)
        return selection

    def select(self, selection: Selection, prepared: Callable[[bool], None] | None = None) -> None:
        """With `prepared`, it is only a download until that has been told of success."""
        self.later = None
        if self._pending and self._pending.selection.request == selection.request:
            return
        if self._served and self._served[0].request == selection.request:
            self.cancel("the selection went back to the model that serves")
            self._remember(selection)
            self._adopt(selection)
        else:
            self._begin(selection, prepared)

    def cancel(self, reason: str) -> None:
        if pending := self._end("failed"):
            self._desk.refuse(pending.selection.request, pending.selection.model.name, reason)

    def proceed(self) -> None:
        """After each event: takes up what was waiting, and lets go of models that are no longer needed."""
        if self.idle and not self._served and self.backups:
            self._begin(self.backups[0])
        elif self.idle and self.later:
            self.select(self.later)
        self._hold()

    def concluded(self, outcome: Outcome) -> None:
        request, selection = outcome.offer.request, self._selection(outcome.offer)
        if outcome.kind == "failing" and (selection.served or not selection.chosen):
            return  # it has worked before, or was named: the fault may be the device's, and pass
        if self._pending and self._pending.selection.request == request:
            self._end("downloaded" if outcome.kind == "serving" else "failed")
        if outcome.kind in ("serving", "proved"):
            self._desk.remember(lambda choice: choice if choice.find(request) else choice.asked(selection))
            self._adopt(selection, proved=outcome.kind == "proved")
            return
        self._reject(request, reverted=outcome.kind == "reverted")
        if outcome.kind != "refused" or not outcome.serving:
            self._served = [old for old in self._served if old.request != request]
        if outcome.serving and outcome.kind != "failing":
            self._adopt(self._selection(outcome.serving))
        if isinstance(selection.model, Entry):
            self._upkeep.suspect(selection.model)

    def load_failed(self, failure: LoadFailed) -> None:
        if isinstance(model := self._selection(failure.offer).model, Entry):
            self._desk.online = True
            self._upkeep.suspect(model)
        else:
            self._desk.notice(
                f"{model.path} is used in place, so it cannot be fetched again; restore it or choose another"
            )

    def _begin(self, selection: Selection, prepared: Callable[[bool], None] | None = None) -> None:
        desk = self._desk
        self._end("failed")
        self._pending = pending = _Pending(selection, prepared)
        self._known = dict([*self._known.items(), (selection.request, selection)][-_KNOWN:])
        self._hold()
        self._announcer.begin(selection.model)
        desk.online |= isinstance(selection.model, Entry)
        if not prepared:
            self._remember(selection)
        self._stepped(pending, Step("verifying", "its files"))
        # A starting model has nothing to disturb, and its worker compiles it sooner.
        work = partial(prepare, selection, desk.settings, desk.store, compiled=selection not in self.backups)
        pending.task = desk.jobs.start(
            work, partial(self._offer, pending), partial(self._failed, pending), partial(self._stepped, pending)
        )

    def _stepped(self, pending: _Pending, step: Step) -> None:
        selection = pending.selection
        self._desk.send(
            Progress(selection.request, selection.model.name, step.phase, printable(step.detail), step.fraction)
        )
        self._announcer.advance(step)
        if step.failures and not self._served and not pending.prepared:
            others = [backup for backup in self.backups if backup.request != selection.request]
            if others and others[0].served:
                self._desk.notice(f"{selection.model.name} is not here yet; starting with {others[0].model.name}")
                self.backups, self.later = others, self.later or selection
                self._end("failed")

    def _offer(self, pending: _Pending, offer: Offer) -> None:
        prepared, pending.prepared = pending.prepared, None
        if prepared:
            prepared(True)
            self._remember(pending.selection)
        if isinstance(pending.selection.model, Entry):
            self._upkeep.forgive(pending.selection.model)
        self._announcer.show("downloaded", last=False)
        self._desk.send(offer)

    def _failed(self, pending: _Pending, reason: str) -> None:
        if not pending.prepared:
            self._reject(pending.selection.request)
        self.cancel(reason)

    def _end(self, status: str) -> _Pending | None:
        pending, self._pending = self._pending, None
        if pending:
            pending.task.cancel()
            self._announcer.show(status, last=True)
            if pending.prepared:
                pending.prepared(False)
        return pending

    def _adopt(self, selection: Selection, *, proved: bool = False) -> None:
        """A choice counts as having served only once it is proved: one that is swapped in while parked may not work."""
        self._served = [selection, *(old for old in self._served if old.request != selection.request)][:2]
        self._announcer.active = selection.model
        self._desk.online |= isinstance(selection.model, Entry)
        if proved or not selection.chosen:
            self.backups = []
            self._desk.remember(lambda choice: choice.served(selection.request))

    def _remember(self, selection: Selection) -> None:
        self._desk.remember(lambda choice: choice.asked(selection))

    def _reject(self, request: str, *, reverted: bool = False) -> None:
        self.backups = [backup for backup in self.backups if backup.request != request]
        self._desk.remember(lambda choice: choice.failed(request, reverted=reverted))

    def _selection(self, offer: Offer) -> Selection:
        known = self._known | {selection.request: selection for selection in self._served}
        if offer.request in known:
            return known[offer.request]
        record = self._desk.store.record(offer.path.name)
        model = record.entry if record else Local(path=offer.path.absolute())
        return Selection(request=offer.request, model=model, chosen=False)

    def _hold(self) -> None:
        pending = self._pending.selection.model if self._pending else None
        wanted = {entry.key: entry for entry in (*self.in_use, pending) if isinstance(entry, Entry)}
        for key in self._held.keys() - wanted.keys():
            self._held.pop(key).close()
        for key in wanted.keys() - self._held.keys():
            self._held[key] = self._desk.store.hold(wanted[key])
