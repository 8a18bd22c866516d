"""From a selection to an offer."""

from modeld.core.errors import InputError
from modeld.service.manager.children import compile_model, read_facts
from modeld.service.manager.protocol import Offer
from modeld.settings import Settings
from modeld.store.choice import Selection
from modeld.store.entry import Entry, Local
from modeld.store.store import Store
from modeld.store.task import Task


def prepare(selection: Selection, settings: Settings, store: Store, task: Task, *, compiled: bool) -> Offer:
    # The behaviour in the settings describes the model in the settings, if there is one.
    model, behaviour = selection.model, "" if settings.model and selection.chosen else settings.behaviour
    settings = settings.model_copy(update={"behaviour": behaviour})
    if isinstance(model, Local):
        facts = read_facts(model.path, task)
        if compiled:
            compile_model(model.path, settings, task)
        return Offer(selection.request, model.name, model.path, (), facts.big, behaviour)
    record = store.install(model, task)
    if compiled or not selection.served:  # a start does not wait to read again the very bytes that served before
        try_out(model, settings, store, task, compiled=compiled)
    sha256s = tuple(str(file.sha256) for file in record.files)
    return Offer(selection.request, model.name, store.folder(model), sha256s, model.big, behaviour)


def try_out(verified: Entry, settings: Settings, store: Store, task: Task, *, compiled: bool) -> None:
    """Reads its contract, which compiling also does."""
    try:
        if compiled:
            compile_model(store.folder(verified), settings, task)
        else:
            read_facts(store.folder(verified), task)
    except InputError as error:
        raise InputError(f"{error} (its SHA-256 is right, so it is not downloaded again)") from error
