"""Checks and repairs the whole store."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal

from modeld.core.errors import ModeldError
from modeld.service.manager.choosing import current_choice
from modeld.service.manager.preparing import try_out
from modeld.settings import Settings
from modeld.store.catalogs import Catalogs
from modeld.store.entry import Entry
from modeld.store.store import Store
from modeld.store.task import Task


@dataclass(frozen=True)
class Finding:
    id: str
    state: Literal["sound", "repaired", "failed"]
    detail: str = ""


def verify_store(
    settings: Settings, new_task: Callable[[], AbstractContextManager[Task]], *, rebuild: bool
) -> list[Finding]:
    store, catalogs = Store(settings.home, settings.sources), Catalogs(settings.home, settings.sources)
    served = [selection.model for selection in current_choice(settings, catalogs.official).needed if selection.served]
    # The catalogs and the choice can name a model whose record is lost, and the choice one whose folder is.
    known = [*store.entries(), *catalogs.known_bundles(), *catalogs.official.models, *served]
    entries = {model.key: model for model in known if isinstance(model, Entry)}
    findings = []
    for key in sorted({*store.keys(), *(model.key for model in served if isinstance(model, Entry))}):
        if key not in entries:
            findings.append(Finding(key, "failed", "its record is lost; `modeld models prune` removes it"))
            continue
        with new_task() as task, store.hold(entries[key]):
            findings.append(_verify(entries[key], settings, store, task, rebuild=rebuild))
    return findings


def _verify(entry: Entry, settings: Settings, store: Store, task: Task, *, rebuild: bool) -> Finding:
    faults = store.faults(entry, task)
    try:
        if faults or not store.record(entry.key):
            store.install(entry, task)
        if rebuild or entry.purpose == "driving":
            try_out(entry, settings, store, task, compiled=rebuild)
    except ModeldError as error:
        return Finding(entry.id, "failed", "; ".join([*faults, str(error)]))
    return Finding(entry.id, "repaired" if faults else "sound", "; ".join(faults))
