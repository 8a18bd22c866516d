"""A home that the first release wrote, before the catalog's pins and rules were corrected."""

import errno
import shutil
import tomllib
from pathlib import Path

import pytest

from modeld.selection import listing, read_choice
from modeld.store import store as store_module
from modeld.store.catalogs import Catalogs, read_catalog
from modeld.store.operation import Operation
from modeld.store.sources import Sources, fetched
from modeld.store.store import Store

OLD_HOME = Path(__file__).parents[1] / "stored" / "home-before-pins"
SPLIT = {"driving_vision.onnx": b"vision", "driving_policy.onnx": b"policy"}
MERGED = {"driving_supercombo.onnx": b"merged"}
STORED = {
    "0.10.1": (SPLIT, "0.10.1"),
    "dm-0.9.7": ({"dmonitoring_model.onnx": b"driver"}, "0.9.7"),
    "sp-both": (MERGED, "sunnypilot"),
    "sp-split": (SPLIT, "sunnypilot"),
}


@pytest.fixture
def sources(hub):
    shutil.copytree(OLD_HOME, hub.home, symlinks=True)
    hub.take_down()
    return hub.settings(catalog=Sources.catalog).sources


@pytest.fixture
def pull(hub, sources):
    def pull(name, *, update=False):
        with fetched(name, hub.home, sources, Operation(max_failures=1), update=update) as folder:
            return folder

    return pull


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.onnx")}


def version(folder):
    (sidecar,) = folder.glob("*.toml")
    return tomllib.loads(sidecar.read_text())["version"]


@pytest.mark.parametrize("name", STORED)
def test_a_stored_model_opens_offline_by_name_and_by_its_old_path_with_todays_rules(hub, pull, name):
    (old_folder,) = (hub.home / "store" / "models").glob(f"{name}-*")
    for folder in (pull(name), pull(name, update=True), old_folder):
        assert (contents(folder), version(folder)) == STORED[name]


def test_files_that_are_the_catalogs_own_need_no_pull(hub, monkeypatch, caplog):
    """The usual case, with a small catalog in the built-in one's place."""
    shutil.copytree(OLD_HOME, hub.home, symlinks=True)
    hub.add_model("0.10.1", SPLIT, more='behaviour = { version = "0.10.1" }')
    keys = read_catalog(Sources.catalog).former_keys
    built_in = read_catalog(hub.catalog).model_copy(update={"former_keys": keys})
    monkeypatch.setattr("modeld.store.catalogs._built_in", lambda: built_in)
    store = Store(hub.home, hub.settings().sources)
    assert store.faults(built_in.default_entry, Operation()) == []
    assert store.install(built_in.default_entry, Operation()).former_ref is None
    assert (hub.requests, caplog.text) == ([], "")


def test_the_choice_follows_and_each_model_is_listed_once(hub, sources):
    store, catalog, choice = Store(hub.home, sources), read_catalog(sources.catalog), read_choice(hub.home)
    assert choice.candidates(None)[0].model == catalog.get("0.10.1")
    assert [store.faults(entry, Operation()) for entry in store.entries()] == [[]] * 4
    rows = [row for row in listing(catalog, [], store, choice, hub.home) if row.path or row.id in STORED]
    assert sorted((row.id, row.states, row.pin) for row in rows) == [
        ("0.10.1", ["chosen", "stored"], "from LFS pointer"),
        ("dm-0.9.7", ["stored"], "from LFS pointer"),
        ("sp-both", ["stored"], "from LFS pointer"),
        ("sp-split", ["previous", "stored"], "from LFS pointer"),
    ]


def test_pull_replaces_a_merged_file_with_the_split_ones_unless_it_is_in_use(hub, sources, pull, caplog):
    hub.always = {}
    hub.add_bundle("Both", SPLIT | MERGED, generation="12")
    with fetched("sp-both", hub.home, sources, Operation(max_failures=1)):
        assert "`modeld models pull sp-both`" in caplog.text
        assert contents(pull("sp-both", update=True)) == MERGED
    assert contents(pull("sp-both", update=True)) == SPLIT
    caplog.clear()
    assert contents(pull("sp-both")) == SPLIT
    assert not caplog.text


def test_pruning_keeps_an_old_path_that_is_configured_and_forgets_the_old_files_of_the_rest(hub, sources):
    (kept,) = (hub.home / "store" / "models").glob("dm-*")
    store, entry = Store(hub.home, sources), read_catalog(sources.catalog).get("0.10.1")
    assert store.prune([], [str(kept)]).models == ["0.10.1", "sp-both", "sp-split"]
    assert contents(kept) == STORED["dm-0.9.7"][0]
    assert sorted(kept.parent.iterdir()) == sorted([kept, kept.resolve()])
    assert store.record(entry.key) is None


def test_a_home_that_cannot_be_written_still_opens(hub, sources, pull, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(store_module, "lock", refuse)
    for name, (files, _) in STORED.items():
        assert contents(pull(name)) == files


def test_a_users_copy_of_the_old_catalog_keeps_its_models(hub, sources):
    hub.catalog.write_text("""
        format = 1
        default = "0.10.1"
        [[models]]
        id = "0.10.1"
        ref = "720392c9a5b986981fdbed1bb8c47a6c5573a50e"
        folder = "selfdrive/modeld/models"
        behaviour = { version = "2025-07" }
        files = [{ name = "driving_vision.onnx" }, { name = "driving_policy.onnx" }]
    """)
    own = hub.settings().sources
    assert Store(hub.home, own).faults(Catalogs(hub.home, own).entry("0.10.1", Operation()), Operation()) == []
