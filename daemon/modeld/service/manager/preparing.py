"""From a selection to an offer."""

from modeld.core.errors import InputError, ModeldError
from modeld.service.manager.children import compile_model, read_facts
from modeld.service.manager.probe import Facts
from modeld.service.manager.protocol import Offer
from modeld.settings import Settings
from modeld.store.choice import Selection
from modeld.store.entry import Local
from modeld.store.store import Record, Store
from modeld.store.task import Task


def prepare(selection: Selection, settings: Settings, store: Store, task: Task, *, compiled: bool) -> Offer:
    model = selection.model
    if isinstance(model, Local):
        path, facts = model.path, read_facts(model.path, task)
    else:
        path, facts = store.folder(model), stored_facts(store.install(model, task), store, task)
    if compiled:
        compile_model(path, settings, task)
    return Offer(selection.request, model.name, path, facts.sha256s, facts.big)


def stored_facts(record: Record, store: Store, task: Task) -> Facts:
    try:
        facts = read_facts(store.folder(record.entry), task)
    except InputError as error:
        raise InputError(f"{error} (its SHA-256 is right, so it is not downloaded again)") from error
    if not record.hashes.issuperset(facts.sha256s):
        raise ModeldError(f"{record.entry.id} changed while it was read; run `modeld models verify`")
    return facts
