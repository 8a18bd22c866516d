"""Takes a request for a model from the params to its outcome, one request at a time.

1. `modeld models use` writes the active bundle, and `on_params` sees it.
2. `_begin` runs `_prepare` in a thread: download, verify, compile. The loop is sent `Progress` meanwhile.
3. The loop is sent an `Offer`, or a `Refusal`. It loads the model, shadows it, and swaps to it.
4. `on_outcome` records the result in choice.json. If no model is left, `update` offers the last one that was proved.
"""

import time
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Literal

from modeld.live.failover import Offer
from modeld.live.manager.jobs import Context, reason_of
from modeld.live.manager.protocol import LoadFailed, Outcome, Progress, Serving, Start, starting_request
from modeld.live.manager.repair import Repairer
from modeld.selection import Selection, check_model, parse_selection, read_choice
from modeld.store import keys
from modeld.store.entry import Entry, LocalModel, Model
from modeld.store.operation import Operation, OperationStatus, Unavailable
from modeld.util.errors import printable

_KNOWN = 64
"""How many past requests the loop may still report on."""
_TRIES = 4
"""For a compile that fails with a temporary fault."""

Stage = Literal["begun", "prepared", "served", "failed"]


@dataclass(eq=False)
class Request:
    selection: Selection
    on_downloaded: Callable[[bool], None] | None = None
    """Set for a fork's download request, which becomes the choice only once it is prepared."""
    needed_now: bool = False
    """No model serves, so its worker compiles it, which is quicker."""
    operation: Operation | None = None
    offered: bool = False


class Manager:
    def __init__(self, context: Context, start: Start) -> None:
        self._context, self._repairer = context, Repairer(context)
        self.pending: Request | None = None
        """Being prepared, or offered and not yet serving."""
        self.serving: Selection | None = None
        self.own_bundle: bytes | None = None
        """An active bundle that this process wrote, and that is therefore no new request."""
        self.on_progress: Callable[[Model, Stage | OperationStatus], None] = lambda *_: None
        self._alternatives: list[Selection] = []
        """What to try, in order, whenever no model serves."""
        self._postponed: Selection | None = None
        """What to request once a model serves."""
        self._withdrawn: dict[str, Selection] = {}
        """A request that was cancelled to stay with a selection. It may take over before the loop hears of that."""
        self._unanswered = dict(start.pending)
        """Requests that an earlier manager process left unfinished."""
        self._known: dict[str, Selection] = {}
        self._in_use: list[Selection] = []
        self._held: dict[str, ExitStack] = {}

    # Starting

    def start(self, start: Start) -> None:
        """Decides what to serve first. After a restart of this process, the loop may already have a model."""
        context, choice, selected = self._context, read_choice(self._context.settings.home), self._selected()
        named = starting_request(context.settings.model) if context.settings.model else None
        latest, default = choice.candidates(selected), parse_selection(None, context.catalog)
        self._known = {old.request: old for old in (*latest, *choice.history) if old.chosen}
        candidates = list(latest)
        if not any(candidate.served or candidate.request == default.request for candidate in candidates):
            candidates.append(default)
        # A selection that was made since the daemon started replaces `settings.model`.
        is_new = start.since_ns <= context.values[keys.ACTIVE_BUNDLE].written_ns <= time.time_ns()
        is_new = is_new and selected is not None and selected.request not in choice.rejected
        proved = [old for old in reversed(choice.history) if old.served and (old.chosen or old.request == named)]

        if start.serving and start.serving.request in choice.rejected:  # it keeps failing
            self._alternatives, self._postponed = proved or candidates, latest[0] if is_new else None
        elif start.serving:
            self._unanswered.pop(start.serving.request, None)
            if not (serving := self._selection_of(start.serving)).chosen:
                self._record(serving, proved=True)
            self._now_serving(serving)
            if serving.chosen or is_new:
                self._postponed = next(iter(latest), None)
            self._alternatives = (proved or candidates[1:]) if serving.chosen else [serving]
        elif context.settings.model:
            self._find_named(context.settings.model, then=candidates[0] if is_new else None)
        else:
            self._alternatives = candidates
            self._record(candidates[0])
        if self._postponed and self._postponed.request in start.failed:
            self._postponed = None

    def _find_named(self, name: str, then: Selection | None) -> None:
        """`settings.model` is a catalog's id, and the catalog may have to be fetched."""
        context, request = self._context, starting_request(name)

        def find(operation: Operation) -> Model:
            keys.check_drives(model := context.catalogs.find(name, operation))
            return model

        def found(model: Model) -> None:
            self._alternatives, self._postponed = [Selection(request=request, model=model, chosen=False)], then

        def progressed(step: OperationStatus) -> None:
            context.send(Progress(request, name, step.phase, printable(step.detail), None, step.failures > 0))

        self._unanswered.pop(request, None)
        context.look_up(keys.ACTIVE_BUNDLE, find, found, partial(context.refuse, request, name), progressed)

    # 1. A request comes

    def on_params(self, changed: Collection[str]) -> None:
        context, bundle = self._context, self._context.values[keys.ACTIVE_BUNDLE]
        if keys.ACTIVE_BUNDLE not in changed and not (keys.RUNNER_CACHE in changed and self._default_is_asked_for):
            return
        if bundle.data and bundle.data == self.own_bundle:
            self.own_bundle = None
        elif selection := self._selected():
            for key in list(context.lookups):  # each is an older request
                context.cancel_lookup(key)
                if key != keys.ACTIVE_BUNDLE:
                    context.remove_param(key, holding=context.values[key].data)
            self.request(Request(selection))
            if bundle.data and not context.settings.fork_manager:
                context.remove_param(keys.RUNNER_CACHE)
        elif bundle.unset:
            context.notice(f"{keys.ACTIVE_BUNDLE} was removed; the choice stays until `modeld models use` changes it")

    @property
    def _default_is_asked_for(self) -> bool:
        """openpilot deletes keys that it does not know, so a missing bundle alone does not select the default."""
        values, ours = self._context.values, not self._context.settings.fork_manager
        return ours and values[keys.ACTIVE_BUNDLE].unset and values[keys.RUNNER_CACHE].data == keys.STOCK_RUNNER

    def _selected(self) -> Selection | None:
        """What the params select, if anything."""
        context = self._context
        if context.values[keys.ACTIVE_BUNDLE].unset and not (
            context.settings.fork_manager or self._default_is_asked_for
        ):
            return None
        selection = context.parse_param(keys.ACTIVE_BUNDLE, lambda data: parse_selection(data, context.catalog))
        if selection:
            self._repairer.selected = selection.model
        return selection

    def request(self, request: Request) -> None:
        """It replaces the one that is pending."""
        self._postponed, wanted = None, request.selection.request
        if self.pending and self.pending.selection.request == wanted:
            return
        request.selection = self._known.get(wanted, request.selection)  # it may have been proved
        if not request.on_downloaded:
            self._record(request.selection)
        if self.serving and self.serving.request == wanted:
            if self.pending:
                self._withdrawn = {self.pending.selection.request: request.selection}
            self.cancel("the selection went back to the model that serves")
        else:
            self._begin(request)

    def cancel(self, reason: str) -> None:
        if request := self._end("failed"):
            self._context.refuse(request.selection.request, request.selection.model.name, reason)

    # 2. It is prepared

    def _begin(self, request: Request) -> None:
        self._end("failed")
        self.pending, self._withdrawn, selection = request, {}, request.selection
        self._unanswered.pop(selection.request, None)
        self._known = dict([*self._known.items(), (selection.request, selection)][-_KNOWN:])
        self._context.online |= isinstance(selection.model, Entry)
        self._hold_files()
        self.on_progress(selection.model, "begun")
        self._progressed(request, OperationStatus("verifying", "its files"))
        # With nothing else to run, giving up would leave the daemon without a model for good.
        tries = None if request.needed_now and len(self._alternatives) == 1 else _TRIES
        request.operation = self._context.jobs.start(
            partial(self._prepare, selection, tries, compile_it=not request.needed_now),
            partial(self._offer, request),
            partial(self._refuse, request),
            partial(self._progressed, request),
        )

    def _prepare(self, selection: Selection, tries: int | None, operation: Operation, *, compile_it: bool) -> Offer:
        """Runs in a thread of its own."""
        settings, store, model = self._context.settings, self._context.store, selection.model
        if settings.model and selection.chosen:  # then the `behaviour` setting describes `settings.model`
            settings = settings.model_copy(update={"behaviour": ""})

        def check() -> bool:
            attempt = partial(check_model, model, settings, operation, compile_it=compile_it)
            return operation.retrying(attempt, "compiling" if compile_it else "verifying", tries).big

        if isinstance(model, LocalModel):
            return Offer(selection.request, model.name, model.path, (), check(), settings.behaviour)
        sha256s = tuple(str(file.sha256) for file in store.install(model, operation).files)
        if compile_it or not selection.served:  # a start does not wait to read again the bytes that served before
            check()
        return Offer(selection.request, model.name, store.folder(model), sha256s, model.big, settings.behaviour)

    def _progressed(self, request: Request, step: OperationStatus) -> None:
        context, selection, name = self._context, request.selection, request.selection.model.name
        detail = printable(step.detail)
        context.send(Progress(selection.request, name, step.phase, detail, step.fraction, step.failures > 0))
        self.on_progress(selection.model, step)
        if step.failures and not self.serving and not request.on_downloaded:
            others = [other for other in self._alternatives if other.model.key != selection.model.key]
            if others and others[0].served:
                context.notice(f"{name} is not here yet; starting with {others[0].model.name}")
                self._alternatives, self._postponed = others, self._postponed or selection
                self._end("failed")

    # 3. It is offered or refused

    def _offer(self, request: Request, offer: Offer) -> None:
        on_downloaded, request.on_downloaded = request.on_downloaded, None
        if on_downloaded:
            on_downloaded(True)
            self._record(request.selection)
        self._repairer.fetched(request.selection.model)
        self.on_progress(request.selection.model, "prepared")
        self._context.send(offer)
        request.offered = True

    def _refuse(self, request: Request, error: Exception) -> None:
        reason, failed = reason_of(error), request.selection.request
        self._drop_alternative(failed)
        if not request.on_downloaded:
            if isinstance(error, Unavailable | OSError):  # the fault is the machine's, and says nothing of the model
                reason += " (it stays chosen, and is tried again at the next start)"
            else:
                self._reject(failed)
        self.cancel(reason)

    def _end(self, stage: Stage) -> Request | None:
        request, self.pending = self.pending, None
        if request:
            if request.operation:
                request.operation.cancel()
            self.on_progress(request.selection.model, stage)
            if request.on_downloaded:
                request.on_downloaded(False)
        return request

    # 4. The loop reports what became of it

    def on_outcome(self, outcome: Outcome) -> None:
        selection, request = self._selection_of(outcome.offer), outcome.offer.request
        well = outcome.kind in ("serving", "proved")
        if outcome.kind == "failing" and (selection.served or not selection.chosen):
            return  # it was proved before, or the settings name it, so the fault may be the device's
        if self.pending and self.pending.selection.request == request:
            if well or self.pending.offered:
                self._end("served" if well else "failed")
            else:  # this is about an earlier offer, and the loop has taken our progress for a new request
                self.cancel(outcome.reason)
        if well:
            # A model that took over while no frames came may not work, so only "proved" makes it one to return to.
            self._record(selection, proved=outcome.kind == "proved" or not selection.chosen, is_new=False)
            self._now_serving(self._selection_of(outcome.serving or outcome.offer))
            self._postponed = self._withdrawn.pop(request, self._postponed)
            return
        self._drop_alternative(request)
        if outcome.serving and outcome.serving.request != request:
            self._now_serving(self._selection_of(outcome.serving))
        elif self.serving and self.serving.request == request:
            self.serving = None
        self._reject(request, reverted=outcome.kind == "reverted")
        if isinstance(selection.model, Entry):
            self._repairer.check(selection.model)

    def on_serving(self, serving: Serving) -> None:
        self._in_use = [self._selection_of(offer) for offer in serving.in_use]

    def on_load_failed(self, failure: LoadFailed) -> None:
        if isinstance(model := self._selection_of(failure.offer).model, Entry):
            self._context.online = True
            self._repairer.check(model)
        else:
            remedy = "restore it or choose another"
            self._context.notice(f"{model.path} is used in place, so it cannot be fetched again; {remedy}")

    def _now_serving(self, selection: Selection) -> None:
        self.serving = selection
        self._context.online |= isinstance(selection.model, Entry)

    def _record(self, selection: Selection, *, proved: bool = False, is_new: bool = True) -> None:
        """In choice.json. Unless it `is_new`, it keeps its place behind any newer request."""
        request, update_choice = selection.request, self._context.update_choice
        update_choice(lambda choice: choice.asked(selection) if is_new or not choice.find(request) else choice)
        if proved:
            update_choice(lambda choice: choice.served(request))
            self._known[request] = selection = selection.model_copy(update={"served": True})
            older = [old for old in self._alternatives if old.served and old.model.key != selection.model.key]
            self._alternatives = [selection, *older]

    def _reject(self, request: str, *, reverted: bool = False) -> None:
        serving = self.serving.request if self.serving else None
        self._context.update_choice(lambda choice: choice.failed(request, reverted=reverted, serving=serving))

    def _drop_alternative(self, request: str) -> None:
        self._alternatives = [other for other in self._alternatives if other.request != request]

    def _selection_of(self, offer: Offer) -> Selection:
        for selection in (self._known.get(offer.request), self.serving, *self._alternatives):
            if selection and selection.request == offer.request:
                return selection
        record = self._context.store.record(offer.path.name)
        model = record.entry if record else LocalModel(path=offer.path.absolute())
        return Selection(request=offer.request, model=model, chosen=False)

    # Between events

    def update(self) -> None:
        """Call it after each event."""
        if not self.pending and not self.serving and self._alternatives:
            self._record(self._alternatives[0], is_new=False)
            self._begin(Request(self._alternatives[0], needed_now=True))
        elif not self.pending and self._postponed:
            self.request(Request(self._postponed))
        self._hold_files()

    def refuse_unanswered(self) -> None:
        """Ends what an earlier manager process left pending, and this one has found no reason to resume."""
        for request in self._unanswered.keys() - {self._postponed.request if self._postponed else ""}:
            reason = "it was cancelled or replaced while the manager restarted"
            self._context.refuse(request, self._unanswered.pop(request), reason)

    def tick(self) -> None:
        """Call it about every second."""
        self._repairer.tick(self._loaded)

    @property
    def _loaded(self) -> list[Entry]:
        selections = *self._in_use, self.serving
        return [selection.model for selection in selections if selection and isinstance(selection.model, Entry)]

    def _hold_files(self) -> None:
        """Keeps `modeld models prune` from removing what is loaded or pending."""
        pending = self.pending.selection.model if self.pending else None
        wanted = {entry.key: entry for entry in (*self._loaded, pending) if isinstance(entry, Entry)}
        for key in self._held.keys() - wanted.keys():
            self._held.pop(key).close()
        for key in wanted.keys() - self._held.keys():
            self._held[key] = self._context.store.hold(wanted[key])
