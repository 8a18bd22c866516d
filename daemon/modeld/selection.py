"""Choosing a model, trying it out, and pruning those that no choice needs. All of it works without a daemon."""

import secrets
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from modeld.bus.params import Params
from modeld.engines.base import EngineOptions
from modeld.models.contract import Contract
from modeld.settings import Settings
from modeld.store import keys
from modeld.store.catalogs import Catalog
from modeld.store.choice import Choice, read_choice, update_choice
from modeld.store.entry import Local, Model
from modeld.store.store import Pruned, Store
from modeld.store.task import Task, Unavailable, explain
from modeld.util.errors import Absent, DeviceError, InputError, ModeldError
from modeld.util.process import ChildCrashed, ChildDied, call

_NICENESS = 19
_LONGEST_COMPILE_S = 3600
_PASSING_FAULTS = Absent, DeviceError, OSError, ChildDied, ChildCrashed
"""They may be the machine's, and prove nothing about a model."""


def activate(params: Params, bundle: bytes) -> None:
    try:
        params.put(keys.ACTIVE_BUNDLE, bundle)
    except OSError:
        if params.get(keys.ACTIVE_BUNDLE) != bundle:  # if only its last sync failed, a daemon has seen it
            raise
    with suppress(OSError):  # the choice is made by now, and the manager removes this too
        params.remove(keys.RUNNER_CACHE)  # the forks derive it again from the bundle


def select(settings: Settings, catalog: Catalog, model: Model) -> str:
    """Returns the request, which is new each time. If it raises, the choice is as it was."""
    if settings.fork_manager:
        raise InputError("the fork's own manager owns the choice (`fork_manager` is set); choose the model there")
    keys.check_drives(model)
    params, bundle = Params(settings.params_root), keys.encode_selection(model, catalog, secrets.token_hex(8))
    selection = keys.parse_selection(bundle, catalog)
    try:
        # A daemon acts on the params at once, so they are written last.
        update_choice(settings.home, lambda choice: choice.asked(selection), then=partial(activate, params, bundle))
    except OSError as error:
        remedy = "make it writable or free some space"
        raise ModeldError(f"cannot store the choice: {explain(error)}; the model stays as it was; {remedy}") from error
    return selection.request


def current_choice(settings: Settings, catalog: Catalog) -> Choice:
    """With a selection that was put in the params while no daemon ran."""
    choice = read_choice(settings.home)
    with suppress(InputError, OSError):
        if bundle := Params(settings.params_root).get(keys.ACTIVE_BUNDLE):
            selection = keys.parse_selection(bundle, catalog)
            if not choice.find(selection.request) and selection.request not in choice.rejected:
                return choice.asked(selection)
    return choice


def prune(settings: Settings, catalog: Catalog) -> Pruned:
    choice = current_choice(settings, catalog)
    needed = [selection.model for selection in choice.needed]
    # A fork with no active bundle starts the default, whatever served before.
    if settings.fork_manager or not any(selection.served for selection in choice.candidates(None)):
        needed.append(catalog.default_entry)
    configured = filter(None, (settings.model, settings.fallback, settings.driver_model))
    return Store(settings.home, settings.sources).prune((model.key for model in needed), configured)


def try_out(model: Model, settings: Settings, task: Task, *, compile_it: bool) -> Contract:
    """Reads a local or stored model's contract, and may compile it, in a process of the lowest priority.

    Raises `Unavailable` for a fault that may pass. Any other error shows that the model is unfit.
    """
    path = model.path if isinstance(model, Local) else Store(settings.home, settings.sources).folder(model)
    deadline_s = time.monotonic() + _LONGEST_COMPILE_S

    def check() -> None:
        task.pause()
        if time.monotonic() > deadline_s:
            raise ModeldError(f"it took over {_LONGEST_COMPILE_S // 60} minutes; try `modeld compile` to see why")

    if compile_it:
        task.advance("compiling", f"for engine {settings.engine} on device {settings.device}")
        job, work = "compile", partial(_try_out, path, settings.behaviour, settings.engine_options)
    else:
        task.advance("verifying", "its contract")
        job, work = "reader", partial(_try_out, path, "", None)
    try:
        return call(job, work, niceness=_NICENESS, check=check)
    except _PASSING_FAULTS as error:
        raise Unavailable(explain(error)) from error
    except InputError as error:
        if isinstance(model, Local):
            raise
        raise InputError(f"{error} (its SHA-256 is right, so it is not downloaded again)") from error


def _try_out(path: Path, behaviour: str, options: EngineOptions | None) -> Contract:
    """Runs in the child. Parsing a big file would hold the manager's GIL for seconds."""
    from modeld.models.reader import read_contract

    contract = read_contract(path, behaviour=behaviour, driver=False, home=options.home if options else None)
    if options:
        from modeld.engines.factory import build

        try:
            build(contract, options)
        except ModeldError as error:
            if isinstance(error.__cause__, _PASSING_FAULTS):  # a cause does not survive pickling
                raise Unavailable(str(error)) from error
            raise
    return contract
