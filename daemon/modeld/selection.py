"""Selects a model, and remembers which ones worked. Also checks, lists and prunes models. None of it needs a daemon.

`select` adds a `Selection` to choice.json, and writes the active bundle param. The daemon's manager sees the param,
runs `check_model`, and records in choice.json whether the model served. That file is in modeld's home, because
openpilot clears the params.
"""

import logging
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from modeld.bus.params import Params
from modeld.core.behaviour import OLD_NAMES, Behaviour, overridden
from modeld.engines.base import EngineOptions
from modeld.models.contract import Contract
from modeld.settings import Settings
from modeld.store import keys
from modeld.store.catalogs import Catalog, upgraded
from modeld.store.entry import Entry, LocalModel, Model
from modeld.store.operation import Operation, Unavailable
from modeld.store.store import Pruned, Store
from modeld.util.documents import Document, parse_json, read_limited, validated
from modeld.util.errors import DeviceError, InputError, ModeldError, NotPresent, explain
from modeld.util.files import lock, write_durably
from modeld.util.process import ChildCrashed, ChildDied, call

_HISTORY_LENGTH = 4
_NICENESS = 19
_LONGEST_COMPILE_S = 3600
_TEMPORARY_ERRORS = NotPresent, DeviceError, OSError, ChildDied, ChildCrashed
"""These may be the machine's fault, so they say nothing about the model."""

log = logging.getLogger(__name__)


class Selection(Document):
    """One request for a model. `request` is its id."""

    request: str
    model: Model
    chosen: bool = True
    """False if only one run was started with it (`--model`). `rollback` can return to it, but a restart does not."""
    served: bool = False


class Choice(Document):
    """The content of choice.json. Each change returns a new value."""

    format: Literal[1] = 1
    history: tuple[Selection, ...] = ()
    """The newest is last."""
    rejected: tuple[str, ...] = ()
    """Requests that failed. One of them may still be in the params."""

    def find(self, request: str) -> Selection | None:
        return next((selection for selection in self.history if selection.request == request), None)

    def asked(self, selection: Selection) -> "Choice":
        """Makes the selection the newest."""
        if (known := self.find(selection.request)) and known.served:  # a fork repeats a request, byte for byte
            selection = known
        history = [*(old for old in self.history if not _repeats(old, selection)), selection]
        return Choice(history=_trimmed(history), rejected=tuple(r for r in self.rejected if r != selection.request))

    def served(self, request: str) -> "Choice":
        """Marks the request as served, and drops the earlier choices that never served."""
        if not (selection := self.find(request)):
            return self
        at = self.history.index(selection)
        earlier = [old for old in self.history[:at] if old.served or not selection.chosen]
        history = [*earlier, selection.model_copy(update={"served": True}), *self.history[at + 1 :]]
        return Choice(history=_trimmed(history), rejected=self.rejected)

    def failed(self, request: str, *, reverted: bool = False, serving: str | None = None) -> "Choice":
        """Rejects the request, and drops the earlier choices that never served, except the one `serving` now.

        A model that served before stays, because its GPU may be back next time. It goes only if it was `reverted` and
        another chosen model has served.
        """
        others = any(old.served and old.chosen and old.request != request for old in self.history)
        if (selection := self.find(request)) and selection.served and not (reverted and others):
            return self
        at = self.history.index(selection) if selection and selection.chosen else 0
        earlier = (old for old in self.history[:at] if old.served or old.request == serving)
        history = (*earlier, *(old for old in self.history[at:] if old.request != request))
        return Choice(history=history, rejected=(*self.rejected, request)[-_HISTORY_LENGTH:])

    def candidates(self, selected: Selection | None) -> list[Selection]:
        """The models to start with, best first. `selected` is what the params select."""
        chosen = [selection for selection in self.history if selection.chosen]
        if selected and selected.request not in self.rejected:
            known = self.find(selected.request)
            chosen.append(selected.model_copy(update={"served": bool(known and known.served)}))
        served = _newest_first(selection for selection in chosen if selection.served)
        return [*(selection for selection in chosen[-1:] if not selection.served), *served]

    @property
    def previous(self) -> Selection | None:
        """The model that `rollback` returns to."""
        return next(iter(_newest_first(self.history)[1:]), None)

    @property
    def needed(self) -> list[Selection]:
        """The models that a restart or `rollback` may need, whether the pending request succeeds or fails."""
        served = _newest_first(selection for selection in self.history if selection.served)
        return [*_newest_first(self.history)[:2], *served[:2], *self.candidates(None)[:2]]


def _repeats(old: Selection, new: Selection) -> bool:
    return old.request == new.request or (not old.chosen and not new.chosen and old.model.key == new.model.key)


def _newest_first(selections: Iterable[Selection]) -> list[Selection]:
    """The newest selection of each model."""
    newest: dict[str, Selection] = {}
    for selection in reversed(list(selections)):
        newest.setdefault(selection.model.key, selection)
    return list(newest.values())


def _trimmed(history: list[Selection]) -> tuple[Selection, ...]:
    """Limits each kind (chosen, served) separately, so that many requests cannot push out the last that served."""
    models: defaultdict[tuple[bool, bool], Counter[str]] = defaultdict(Counter)
    kept = []
    for selection in reversed(history):
        seen = models[selection.chosen, selection.served]
        seen[selection.model.key] += 1
        if len(seen) <= _HISTORY_LENGTH and seen[selection.model.key] <= 2:  # the newer one may yet be reverted
            kept.append(selection)
    return tuple(reversed(kept))


def read_choice(home: Path) -> Choice:
    try:
        choice = validated(Choice, parse_json(read_limited(home / "choice.json")))
        history = (old.model_copy(update={"model": upgraded(old.model)}) for old in choice.history)
        return choice.model_copy(update={"history": tuple(history)})
    except (FileNotFoundError, NotADirectoryError):
        return Choice()
    except (OSError, InputError) as error:
        log.warning("ignoring %s: %s; `modeld models use` writes it anew", home / "choice.json", explain(error))
        return Choice()


def update_choice(home: Path, change: Callable[[Choice], Choice], then: Callable[[], None] = lambda: None) -> None:
    """`then` is called under the lock, after the write. If either fails, the file is put back as it was."""
    with lock(home / "store" / "locks" / "choice"):
        before = read_choice(home)
        try:
            if (after := change(before)) != before:
                write_durably(home / "choice.json", after.encode())
            then()
        except OSError:
            if read_choice(home) != before:
                write_durably(home / "choice.json", before.encode())
            raise


def parse_selection(active_bundle: bytes | None, catalog: Catalog) -> Selection:
    return Selection(request=keys.request_of(active_bundle), model=keys.parse_active_bundle(active_bundle, catalog))


def select(settings: Settings, catalog: Catalog, model: Model) -> str:
    """Makes `model` the choice, and returns a new request id. If it raises, the choice is unchanged."""
    if settings.fork_manager:
        raise InputError("the fork's own manager owns the choice (`fork_manager` is set); choose the model there")
    keys.check_drives(model)
    params, bundle = Params(settings.params_root), keys.encode_selection(model, catalog, secrets.token_hex(8))
    selection = parse_selection(bundle, catalog)
    try:
        # A daemon acts on the params at once, so they are written last.
        update_choice(settings.home, lambda choice: choice.asked(selection), then=partial(activate, params, bundle))
    except OSError as error:
        remedy = "make it writable or free some space"
        raise ModeldError(f"cannot store the choice: {explain(error)}; the model stays as it was; {remedy}") from error
    return selection.request


def activate(params: Params, bundle: bytes) -> None:
    try:
        params.put(keys.ACTIVE_BUNDLE, bundle)
    except OSError:
        if params.get(keys.ACTIVE_BUNDLE) != bundle:  # if only its last sync failed, a daemon has seen it
            raise
    with suppress(OSError):  # the choice is already made, and the manager removes this too
        params.remove(keys.RUNNER_CACHE)  # the forks derive it again from the bundle


def current_choice(settings: Settings, catalog: Catalog) -> Choice:
    """choice.json, plus any selection that was put in the params while no daemon ran."""
    choice = read_choice(settings.home)
    with suppress(InputError, OSError):
        if bundle := Params(settings.params_root).get(keys.ACTIVE_BUNDLE):
            selection = parse_selection(bundle, catalog)
            if not choice.find(selection.request) and selection.request not in choice.rejected:
                return choice.asked(selection)
    return choice


def check_model(model: Model, settings: Settings, operation: Operation, *, compile_it: bool) -> Contract:
    """Reads a local or stored model's contract, and may compile it, in a child process of the lowest priority.

    Raises `Unavailable` for a temporary failure. Any other error means that the model cannot be used.
    """
    path = model.path if isinstance(model, LocalModel) else Store(settings.home, settings.sources).folder(model)
    deadline_s = time.monotonic() + _LONGEST_COMPILE_S

    def check() -> None:
        operation.pause()
        if time.monotonic() > deadline_s:
            raise ModeldError(f"it took over {_LONGEST_COMPILE_S // 60} minutes; try `modeld compile` to see why")

    if compile_it:
        operation.advance("compiling", f"for engine {settings.engine} on device {settings.device}")
        job, work = "compile", partial(_check_in_child, path, settings.behaviour, settings.engine_options)
    else:
        operation.advance("verifying", "its contract")
        job, work = "reader", partial(_check_in_child, path, "", None)
    try:
        return call(job, work, niceness=_NICENESS, check=check)
    except _TEMPORARY_ERRORS as error:
        raise Unavailable(explain(error)) from error
    except InputError as error:
        if isinstance(model, LocalModel):
            raise
        raise InputError(f"{error} (its SHA-256 is right, so it is not downloaded again)") from error


def _check_in_child(path: Path, behaviour: str, options: EngineOptions | None) -> Contract:
    """Runs in the child. Parsing a big file would hold the manager's GIL for seconds."""
    from modeld.models.reader import read_contract

    contract = read_contract(path, behaviour=behaviour, driver=False, home=options.home if options else None)
    if options:
        from modeld.engines.factory import build

        try:
            build(contract, options)
        except ModeldError as error:
            if isinstance(error.__cause__, _TEMPORARY_ERRORS):  # a cause does not survive pickling
                raise Unavailable(str(error)) from error
            raise
    return contract


def prune(settings: Settings, catalog: Catalog) -> Pruned:
    choice = current_choice(settings, catalog)
    needed = [selection.model for selection in choice.needed]
    # A fork with no active bundle starts the default, whatever served before.
    if settings.fork_manager or not any(selection.served for selection in choice.candidates(None)):
        needed.append(catalog.default_entry)
    configured = filter(None, (settings.model, settings.fallback, settings.driver_model))
    return Store(settings.home, settings.sources).prune((model.key for model in needed), configured)


@dataclass(frozen=True)
class ListedModel:
    """One model in `modeld models list`. The field names are its JSON keys."""

    id: str
    path: str | None
    states: list[str]
    """Any of: chosen, previous, default, stored."""
    title: str = ""
    purpose: str = "driving"
    index: int | None = None
    ref: str | None = None
    version: str | None = None
    size_bytes: int | None = None
    pin: Literal["catalog", "from LFS pointer", "at first fetch"] | None = None
    """Where its hashes are from."""
    sha256: dict[str, str | None] | None = None
    behaviour: dict[str, Any] | None = None
    """Every behaviour rule. None if the rules depend on files that are not stored."""


def listing(
    catalog: Catalog, bundles: Sequence[Entry], store: Store, choice: Choice, home: Path, *, rules: bool = True
) -> list[ListedModel]:
    """Every model that the user can name. `rules` can be slow: it reads the models that have no version."""
    selections = {"chosen": next(iter(choice.candidates(None)), None), "previous": choice.previous}
    marks = {state: selection.model for state, selection in selections.items() if selection}
    marks["default"] = catalog.default_entry
    stored = store.keys()

    def describe(model: Model) -> ListedModel:
        states = [state for state, other in marks.items() if other.key == model.key]
        if not isinstance(model, Entry):
            behaviour = _rules(model, model.path, home) if rules else None
            return ListedModel(model.name, str(model.path), states, title=str(model.path), behaviour=behaviour)
        record = store.record(model.key)
        files = record.files if record else model.files
        folder = store.folder(model) if store.folder(model).name in stored else None
        by_catalog = model.pinned and not (record and record.former_ref)
        return ListedModel(
            id=model.id,
            path=str(folder) if folder else None,
            states=[*states, "stored"] if folder else states,
            title=model.title,
            purpose=model.purpose,
            index=catalog.index(model),
            ref=model.ref,
            version=str(model.behaviour.get("version", "")) or None,
            size_bytes=sum(file.size or 0 for file in files) or None,
            pin="catalog" if by_catalog else "from LFS pointer" if record else "at first fetch",
            sha256={file.name: file.sha256 for file in files},
            behaviour=_rules(model, folder, home) if rules else None,
        )

    models: dict[str, Model] = {}
    for model in (*catalog.models, *bundles, *store.entries(), *marks.values()):
        models.setdefault(store.folder(model).name if isinstance(model, Entry) else model.key, model)
    return [describe(model) for model in models.values()]


def _rules(model: Model, path: Path | None, home: Path) -> dict[str, Any] | None:
    """The rules come from the entry's version if it has one, or else from the model's files."""
    from modeld.models.reader import read_contract

    try:
        version = model.behaviour.get("version") if isinstance(model, Entry) else None
        if isinstance(model, Entry) and version and not (path and version in OLD_NAMES):  # those depend on the files
            return overridden(Behaviour(), model.behaviour).settings
        return read_contract(path, home=home).behaviour.settings if path else None
    except InputError as error:
        log.warning("cannot tell the rules of %s: %s", model.name, error)
        return None
