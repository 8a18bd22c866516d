import pytest

from modeld.store import task
from modeld.store.catalogs import Catalogs
from modeld.store.store import Store
from tests.support.hub import Hub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(task, "FIRST_PAUSE_S", 0.001)
    with Hub(tmp_path) as hub:
        yield hub


@pytest.fixture
def store(hub):
    return Store(hub.home, hub.settings().sources)


@pytest.fixture
def find(hub):
    return lambda name: Catalogs(hub.home, hub.settings().sources).entry(name, task.Task(patience=2))


@pytest.fixture
def pull(hub, find):
    def pull(name, *, patience=3, report=lambda _: None, **settings):
        store, entry = Store(hub.home, hub.settings(**settings).sources), find(name)
        store.install(entry, task.Task(report, patience))
        return store.folder(entry)

    return pull
