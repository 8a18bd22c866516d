import json
from pathlib import Path

import pytest

from modeld.bus.params import Params
from modeld.cli.app import app_for
from modeld.devtools.standin import build_standin
from modeld.models.reader import read_contract
from modeld.selection import update_choice
from modeld.store import keys
from modeld.store.catalogs import Catalogs, read_catalog
from modeld.store.operation import Operation
from modeld.store.store import Store
from modeld.util.errors import InputError, ModeldError
from tests.support.fake_loop import eventually, tiny_model
from tests.support.hub import Hub, flip_bit, sha256
from tests.support.processes import Processes

FILE = "driving_supercombo.onnx"


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path) as hub:
        hub.add_model("usual", {FILE: tiny_model(0)})
        hub.add_model("watcher", {"dmonitoring_model.onnx": b"driver"}, more='purpose = "driver monitoring"')
        yield hub


@pytest.fixture
def modeld(hub):
    with Processes(hub.environment) as processes:
        yield processes


@pytest.fixture
def run(hub, monkeypatch, capsysbinary):
    """A command in this process, which spares each a second of imports. Returns its output."""
    for name, value in hub.environment.items():
        monkeypatch.setenv(name, value)

    def run(*arguments):
        app_for(arguments)(list(map(str, arguments)), standalone_mode=False)
        output = capsysbinary.readouterr().out.decode()
        return json.loads(output) if "--json" in arguments else output

    return run


def test_pull_use_rollback_prune_and_list(hub, run, modeld):
    hub.add_model("unpinned", {FILE: tiny_model(1)}, pinned=False)
    hub.add_bundle("B", {FILE: tiny_model(2)})
    pulled = json.loads(modeld("models", "pull", "unpinned", "watcher", "sp-b", "--json").output)
    assert list(pulled) == ["unpinned", "watcher", "sp-b"]
    run("models", "pull", "usual")  # this process now holds it

    first = run("models", "use", "unpinned", "--json")
    assert run("models", "use", "sp-b") == "selected sp-b\n"
    back = run("models", "rollback", "--json")
    assert back["model"] == "unpinned"
    assert (
        first["request"]
        != back["request"]
        == keys.request_of(Params(hub.settings().params_root).get(keys.ACTIVE_BUNDLE))
    )

    assert run("models", "prune", "--json")["models"] == ["watcher"]
    assert {row["id"]: (row["states"], row["pin"]) for row in run("models", "list", "--json")} == {
        "usual": (["default", "stored"], "catalog"),
        "unpinned": (["chosen", "stored"], "from LFS pointer"),
        "watcher": ([], "catalog"),
        "sp-b": (["previous", "stored"], "from LFS pointer"),
    }


@pytest.mark.parametrize("setting", ["model", "fallback", "driver_model"])
@pytest.mark.parametrize("form", ["id", "bundle", "ref", "folder", "file", "link"])
def test_prune_keeps_what_the_configuration_names(hub, run, tmp_path, setting, form):
    hub.add_model("spare", {FILE: b"spare"})
    ref, sources = hub.add_bundle("B", {FILE: b"bundle"}), hub.settings().sources
    store, catalogs = Store(hub.home, sources), Catalogs(hub.home, sources)
    spare, bundle = (catalogs.entry(name, Operation()) for name in ("spare", ref))
    for entry in (spare, bundle):
        store.install(entry, Operation())
    (tmp_path / "link.onnx").symlink_to(file := store.folder(spare) / FILE)
    names = {"id": "spare", "bundle": "sp-B", "ref": ref, "folder": file.parent, "file": file}
    (tmp_path / "my.toml").write_text(f'{setting} = "{names.get(form, tmp_path / "link.onnx")}"')
    hub.take_down()

    kept, other = (bundle, spare) if form in ("bundle", "ref") else (spare, bundle)
    assert run("models", "prune", "--json", "--config", tmp_path / "my.toml")["models"] == [other.id]
    assert store.faults(kept, Operation()) == []


def test_prune_keeps_the_last_proved_model_however_many_were_chosen_since(hub, run):
    for number in range(8):
        hub.add_model(f"m{number}", {FILE: bytes([number])})
    store, catalog = Store(hub.home, hub.settings().sources), read_catalog(hub.catalog)
    for number in range(8):
        store.install(catalog.get(f"m{number}"), Operation())
        request = run("models", "use", f"m{number}", "--json")["request"]
        if number == 0:
            update_choice(hub.home, lambda choice, proved=request: choice.served(proved))
    assert run("models", "prune", "--json")["models"] == ["m1", "m2", "m3", "m4", "m5"]


def test_list_gives_the_rules_that_each_model_runs_under(hub, run):
    stateless = build_standin("tiny", stateful=False).SerializeToString()
    hub.add_model("old", {FILE: stateless}, more='behaviour = { version = "0.10.0", lateral_smoothing = 0.2 }')
    face = {"dmonitoring_model.onnx": build_standin("tiny", layout="driver").SerializeToString()}
    hub.add_model("face", face, more='purpose = "driver monitoring"\nbehaviour = { version = "0.10.1" }')
    hub.add_model("wrong", {FILE: b"x"}, more='behaviour = { version = "1.0" }')
    hub.add_bundle("B", {FILE: tiny_model(0)})
    before = {row["id"]: row["behaviour"] for row in run("models", "list", "--json")}
    assert before["usual"] is before["wrong"] is None  # the first has no version, so its files decide
    assert (before["old"]["lateral_smoothing"], before["old"]["action_delay"]) == (0.2, 0.05)

    folders = run("models", "pull", "usual", "old", "face", "sp-b", "--json")
    after = {row["id"]: row["behaviour"] for row in run("models", "list", "--json")}
    for name, folder in folders.items():
        assert after[name] == read_contract(Path(folder), driver=name == "face").behaviour.settings
        assert before[name] in (None, after[name])


def test_list_resolves_an_old_version_name_by_the_stored_files(hub, run):
    stateless = build_standin("tiny", stateful=False).SerializeToString()
    hub.add_model("old", {FILE: stateless}, more='behaviour = { version = "2025-07" }')
    run("models", "pull", "old", "--json")
    (row,) = (row for row in run("models", "list", "--json") if row["id"] == "old")
    assert row["behaviour"]["version"] == "0.10.1"  # it has a desire_pulse input


def test_list_works_without_the_network_and_on_an_ascii_terminal(hub, modeld):
    hub.add_model("other", {FILE: b"x"}, more='title = "Café"')
    hub.take_down()
    listed = modeld("models", "list", PYTHONIOENCODING="ascii")
    assert listed.output.endswith("Caf\\xe9\n")
    assert listed.output.splitlines()[1].split()[:3] == ["usual", "10000", "default"]
    assert "503" in listed.warnings[0]


def test_a_bad_choice_is_refused_and_changes_nothing(hub, run, modeld):
    with pytest.raises(InputError, match="is for driver monitoring"):
        run("models", "use", "watcher")
    with pytest.raises(InputError, match=r"catalog\.toml"):
        run("models", "use", hub.catalog)
    with pytest.raises(ModeldError, match="no earlier model"):
        run("models", "rollback")
    assert "fork's own manager" in modeld.refuses("models", "use", "usual", MODELD_FORK_MANAGER=1)
    assert not hub.settings().params_root.exists()


def test_a_pull_resumes_after_kill_9(hub, run, modeld):
    hub.faults["first"], data = ["stall"], tiny_model(0)
    pull = modeld.start("models", "pull", "usual").expect(f"fetching {FILE}")
    eventually(lambda: hub.partial(data).stat().st_size == len(data) // 2)
    pull.popen.kill()
    run("models", "pull", "usual")
    assert hub.blob(data).read_bytes() == data
    assert [span for _, _, span in hub.requests] == [None, f"bytes={len(data) // 2}-"]


def test_verify_repairs_damage_and_only_reports_a_mismatch(hub, run, modeld):
    hub.add_model("mismatch", {FILE: b"not a model"})
    run("models", "pull", "watcher", "mismatch")
    flip_bit(hub.blob(b"driver"))
    hub.requests.clear()
    mismatch, watcher = json.loads(modeld.start("models", "verify", "--json").wait(1).output)
    assert watcher == {"id": "watcher", "state": "repaired", "detail": "dmonitoring_model.onnx has the wrong SHA-256"}
    assert mismatch["state"] == "failed"
    assert "not downloaded again" in mismatch["detail"]
    assert [name for _, name, _ in hub.requests] == [sha256(b"driver")]


@pytest.mark.long
def test_verify_compiles_with_the_engine_settings(hub, run):
    run("models", "pull", "usual")
    assert run("models", "verify", "--compile", "--engine", "tinygrad") == "usual: sound\n"
    assert list((hub.home / "cache").glob("*/receipt.json"))


def test_params_get_put_and_rm(run, modeld, tmp_path):
    (tmp_path / "value").write_bytes(b"\xff\x00")
    run("params", "put", "CameraOffset", "-0.1")
    run("params", "put", "CarParams", "--file", tmp_path / "value")
    assert run("params", "get", "CameraOffset") == "-0.1"
    assert run("params", "get", "CarParams", "--json") == {"key": "CarParams", "base64": "/wA="}
    run("params", "rm", "CameraOffset")
    assert "CameraOffset is not set" in modeld.refuses("params", "get", "CameraOffset", code=1)
