"""From the name that a user gave a model to its files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from modeld.store.names import local_path
from modeld.store.sources import Sources
from modeld.store.task import Task


@contextmanager
def fetched(name: str, home: Path, sources: Sources, task: Task, *, update: bool = False) -> Iterator[Path]:
    """A catalog's model is verified, fetched if need be, and kept from pruning for as long as this lasts."""
    if path := local_path(name):
        yield path
        return

    from modeld.store.catalogs import Catalogs
    from modeld.store.store import Store

    store, entry = Store(home, sources), Catalogs(home, sources).entry(name, task)
    if update:
        store.update(entry, task)
    with store.hold(entry):
        store.install(entry, task)
        yield store.folder(entry)
