import json
import os

import pytest

from modeld.core.behaviour import VERSIONS
from modeld.models.model_files import SAMPLE
from modeld.selection import parse_selection
from modeld.store import keys
from modeld.store.catalogs import Catalogs, read_catalog
from modeld.store.entry import Entry, LocalModel, parse_bundles
from modeld.store.sources import Sources, local_path
from modeld.util.errors import InputError, ModeldError
from modeld_msgs import schema
from tests.support.data import reference
from tests.support.hub import sha256

BUILT_IN = read_catalog(Sources.catalog)
REF = "ab" * 20


@pytest.fixture(autouse=True)
def model(hub):
    hub.add_model("one", {"supercombo.onnx": b"one"})


def test_the_built_in_catalog_pins_each_model_and_gives_a_release_its_own_rules():
    assert BUILT_IN.default_entry.id == "0.11.1"
    for entry in BUILT_IN.models:
        release, version = entry.id.removeprefix("dm-"), entry.behaviour["version"]
        assert entry.pinned
        assert version == release if release.startswith("0.") else version in VERSIONS
        assert entry.big == entry.id.startswith("big-")
    assert BUILT_IN.get("cd210-merged").behaviour == {"version": "0.11.1"}


def test_the_first_releases_models_keep_their_names_and_indexes():
    names = [key.rpartition("-")[0] for key in BUILT_IN.former_keys[:19]]
    assert [entry.id for entry in BUILT_IN.models[:19]] == names


def test_bundles_of_any_selector_version_are_read_and_keep_it(hub, find):
    for selector in (12, 20, 21):
        entry = find(hub.add_bundle(f"v{selector}", {}, minimum_selector_version=str(selector)))
        assert json.loads(keys.encode_selection(entry, BUILT_IN, ""))["minimumSelectorVersion"] == selector


def test_the_built_in_catalog_agrees_with_the_reference():
    for model in json.loads(reference("data/official-models.json").read_text())["models"]:
        entry = BUILT_IN.get(model["id"])
        for ours, theirs in zip(entry.files, model["files"], strict=True):
            assert (ours.name, ours.sha256, ours.size) == (theirs["file"], theirs["sha256"], theirs["size"])
            pointer = Sources.repositories[0].format(ref=entry.ref, path=f"{entry.folder}/{ours.name}")
            assert theirs.get("pointer_url", pointer) == pointer


def test_sunnypilots_real_catalog_is_read_whole():
    bundles, problems = parse_bundles(reference("data/sunnypilot-catalog.json").read_bytes())
    assert (len(bundles), problems) == (6, [])
    assert (Entry.of_bundle(bundles[0]).id, bundles[0].behaviour["longitudinal_smoothing"]) == ("sp-lav2", 0.3)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("supercombo.onnx", "../supercombo.onnx", "models.0.files.0.name should match"),
        ('id = "one"', 'id = "../one"', "models.0.id should match"),
        ("selfdrive/", "../", "models.0.folder should match"),
        ("sha256 =", "sha265 =", "sha265"),
        ("format = 1", "format = 2", "format should be 1"),
        ('default = "one"', 'default = "two"', "default should be the id"),
        ("format = 1", "format = ", "line 1"),
        ("format = 1", "#" * 9_000_000, "limit of 8 MiB"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_in_a_catalog_is_named(hub, old, new, message):
    hub.catalog.write_text(hub.catalog.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        read_catalog(hub.catalog)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_catalogs_from_a_windows_editor(hub, tmp_path, encoding):
    hub.add_bundle("B", {})
    bundles = json.dumps(json.loads(hub.documents["/catalog/models.json"]), indent=2)
    (tmp_path / "bundles.json").write_text(bundles, "utf-16", newline="\r\n")
    hub.catalog.write_text(hub.catalog.read_text(), encoding, newline="\r\n")
    catalogs = Catalogs(hub.home, hub.settings(bundle_catalog=str(tmp_path / "bundles.json")).sources)
    assert [entry.id for entry in (*catalogs.official.models, *catalogs.bundles())] == ["one", "sp-b"]


def test_a_hash_may_be_written_in_capitals(hub):
    before, digest = read_catalog(hub.catalog), sha256(b"one")
    hub.catalog.write_text(hub.catalog.read_text().replace(digest, digest.upper()))
    assert read_catalog(hub.catalog) == before


def test_a_bad_bundle_does_not_cost_the_others(hub, find, caplog):
    hub.add_bundle("path", {}, ref="../../main")
    hub.add_bundle("nan", {}, overrides={"lat": "nan"})
    ref = hub.add_bundle("Good", {}, unknown_key=1)
    assert find(2) == find("SP-good") == find(ref)
    assert "skipping 2 " in caplog.text


def test_the_catalog_is_kept_for_an_hour_and_longer_if_no_other_comes(hub, find):
    hub.add_bundle("first", {})
    assert find(0) == find(0)
    assert len(hub.requests) == 1
    hub.add_bundle("newer", {})
    assert find("sp-newer").bundle.index == 1
    os.utime(next((hub.home / "store" / "catalogs").iterdir()), (0, 0))
    hub.documents["/catalog/models.json"] = b"{ torn"
    assert find(0).id == "sp-first"
    assert len(hub.requests) == 3


def test_only_a_bundles_name_calls_for_the_network(hub, find):
    hub.take_down()
    assert find("ONE") == find("default") == find(10_000)
    with pytest.raises(InputError, match="did you mean one"):
        find("onne")
    assert not hub.requests
    with pytest.raises(ModeldError, match="503"):
        find("sp-any")


def test_a_path_that_exists_wins_over_an_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert (local_path("0.11.1"), local_path("sample")) == (None, SAMPLE)
    (tmp_path / "0.11.1").mkdir()
    assert [str(local_path(name)) for name in ("0.11.1", "absent.onnx", "a/b")] == ["0.11.1", "absent.onnx", "a/b"]


def test_a_selection_comes_back_from_the_params_as_it_went_in(hub, find, tmp_path):
    bundle = find(hub.add_bundle("B", {}, is_big=True, generation="12"))
    for model in (bundle, BUILT_IN.get("0.9.7"), LocalModel(path=tmp_path / os.fsdecode(b"caf\xe9 \n.onnx"))):
        first, second = (keys.encode_selection(model, BUILT_IN, nonce) for nonce in "12")
        assert parse_selection(first, BUILT_IN).model == model
        assert parse_selection(first, BUILT_IN).request == keys.request_of(first) != keys.request_of(second)


def test_a_forks_selection_in_json_or_as_early_builds_stored_it():
    fields = {"ref": REF, "internalName": "KV", "generation": 12, "overrides": [{"key": "lat", "value": ".1"}]}
    early = schema("manager").ModelManagerSP.ModelBundle.new_message(**fields).to_bytes()
    for data in (json.dumps(fields).encode(), early):
        model = parse_selection(data, BUILT_IN).model
        assert (model.id, model.ref, model.behaviour["lateral_smoothing"]) == ("sp-kv", REF, 0.1)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\xff\x00rubbish", "not JSON"),
        (b"[" * 100_000, "not JSON"),
        (bytes(7), "neither JSON nor"),
        (b"[]", "should be an object"),
        (b"{}", "ref is missing"),
        (b'{"ref": "../x"}', "neither a commit nor"),
        (b'{"ref": "dm-0.9.7"}', "is for driver monitoring"),
        (b'{"ref": "0.9.7", "index": -1}', "index should be"),
        (b'{"ref": "0.9.7", "overrides": [{"key": "long", "value": "slow"}]}', "long should be a time"),
        (b'{"modeld": {"format": 2}}', "format should be 1"),
        (b'{"modeld": {"local": {"path": "relative"}}}', "absolute path"),
        (b" " * 2_000_000, "limit of 1 MiB"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_rubbish_for_a_selection_is_named(data, message):
    with pytest.raises(InputError, match=message):
        parse_selection(data, BUILT_IN)
