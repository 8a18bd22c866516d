import pytest

from modeld.store import operation
from modeld.store.catalogs import Catalogs
from modeld.store.store import Store
from tests.support.hub import Hub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(operation, "FIRST_PAUSE_S", 0.001)
    with Hub(tmp_path) as hub:
        yield hub


@pytest.fixture
def store(hub):
    return Store(hub.home, hub.settings().sources)


@pytest.fixture
def find(hub):
    return lambda name: Catalogs(hub.home, hub.settings().sources).entry(name, operation.Operation(max_failures=2))


@pytest.fixture
def pull(hub, find):
    def pull(name, *, max_failures=3, report=lambda _: None, **settings):
        store, entry = Store(hub.home, hub.settings(**settings).sources), find(name)
        store.install(entry, operation.Operation(report, max_failures))
        return store.folder(entry)

    return pull
