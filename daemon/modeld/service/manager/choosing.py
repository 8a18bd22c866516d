"""Choosing a model, and clearing away those that no choice needs. It works whether or not a daemon runs."""

import secrets
from contextlib import suppress

from modeld.bus.params import Params
from modeld.core.errors import InputError
from modeld.settings import Settings
from modeld.store import keys
from modeld.store.catalogs import Catalog
from modeld.store.choice import Choice, read_choice, update_choice
from modeld.store.entry import Model
from modeld.store.store import Pruned, Store


def new_bundle(model: Model, catalog: Catalog) -> bytes:
    keys.check_drives(model)
    return keys.encode_selection(model, catalog, secrets.token_hex(8))


def activate(params: Params, bundle: bytes) -> None:
    params.put(keys.ACTIVE_BUNDLE, bundle)
    params.remove(keys.RUNNER_CACHE)  # the forks derive it again from the bundle


def select(settings: Settings, catalog: Catalog, model: Model) -> str:
    """Returns the request, which is new each time."""
    if settings.fork_manager:
        raise InputError("the fork's own manager owns the choice (`fork_manager` is set); choose the model there")
    selection = keys.parse_selection(bundle := new_bundle(model, catalog), catalog)

    def change(choice: Choice) -> Choice:
        activate(Params(settings.params_root), bundle)  # under the lock, so that a daemon's verdict comes after
        return choice.asked(selection)

    update_choice(settings.home, change)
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
