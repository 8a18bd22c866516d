import json
from functools import partial

import pytest

from modeld.bus.params import Params
from modeld.store import keys
from tests.support.fake_loop import eventually, tiny_model
from tests.support.hub import Hub, flip_bit, sha256
from tests.support.processes import Processes

FILE = "driving_supercombo.onnx"


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path) as hub:
        hub.add_model("usual", {FILE: tiny_model(0)})
        yield hub


@pytest.fixture
def modeld(hub):
    with Processes(hub.environment) as processes:
        yield processes


def report(modeld, *arguments):
    return json.loads(modeld("models", *arguments, "--json").output)


def test_pull_use_rollback_prune_and_list(hub, modeld):
    hub.add_model("unpinned", {FILE: tiny_model(1)}, pinned=False)
    hub.add_model("watcher", {"dmonitoring_model.onnx": b"driver"}, more='purpose = "driver monitoring"')
    hub.add_bundle("B", {FILE: tiny_model(2)})
    assert list(report(modeld, "pull", "unpinned", "watcher", "sp-b")) == ["unpinned", "watcher", "sp-b"]

    first = report(modeld, "use", "unpinned")
    assert modeld("models", "use", "sp-b").output == "selected sp-b\n"
    back = report(modeld, "rollback")
    assert back["model"] == "unpinned"
    assert (
        first["request"]
        != back["request"]
        == keys.request_of(Params(hub.settings().params_root).get(keys.ACTIVE_BUNDLE))
    )

    assert report(modeld, "prune")["models"] == ["watcher"]
    assert {row["id"]: (row["states"], row["pin"]) for row in report(modeld, "list")} == {
        "usual": (["default"], "catalog"),
        "unpinned": (["chosen", "stored"], "from LFS pointer"),
        "watcher": ([], "catalog"),
        "sp-b": (["previous", "stored"], "from LFS pointer"),
    }


def test_list_works_without_the_network(hub, modeld):
    hub.take_down()
    listed = modeld("models", "list")
    assert listed.output.splitlines()[1].split()[:3] == ["usual", "10000", "default"]
    assert "503" in listed.warnings[0]


def test_a_bad_choice_is_refused_and_changes_nothing(hub, modeld):
    hub.add_model("watcher", {"dmonitoring_model.onnx": b"driver"}, more='purpose = "driver monitoring"')
    refusal = partial(modeld.refuses, "models")
    assert "is for driver monitoring" in refusal("use", "watcher")
    assert "catalog.toml" in refusal("use", hub.catalog)
    assert "fork's own manager" in refusal("use", "usual", MODELD_FORK_MANAGER=1)
    assert "no earlier model" in refusal("rollback", code=1)
    assert not hub.settings().params_root.exists()


def test_a_pull_resumes_after_kill_9(hub, modeld):
    hub.faults["first"], data = ["stall"], tiny_model(0)
    pull = modeld.start("models", "pull", "usual").expect(f"fetching {FILE}")
    eventually(lambda: hub.partial(data).stat().st_size == len(data) // 2)
    pull.popen.kill()
    modeld("models", "pull", "usual")
    assert hub.blob(data).read_bytes() == data
    assert [span for _, _, span in hub.requests] == [None, f"bytes={len(data) // 2}-"]


def test_verify_repairs_damage_compiles_and_only_reports_a_mismatch(hub, modeld):
    hub.add_model("mismatch", {FILE: b"not a model"})
    modeld("models", "pull", "usual", "mismatch")
    flip_bit(hub.blob(tiny_model(0)))
    hub.requests.clear()
    mismatch, usual = json.loads(modeld.start("models", "verify", "--compile", "--json").wait(1).output)
    assert usual == {"id": "usual", "state": "repaired", "detail": f"{FILE} has the wrong SHA-256"}
    assert mismatch["state"] == "failed"
    assert "not downloaded again" in mismatch["detail"]
    assert [name for _, name, _ in hub.requests] == [sha256(tiny_model(0))]


def test_verify_compiles_with_the_engine_settings(hub, modeld):
    modeld("models", "pull", "usual")
    failed = modeld.start("models", "verify", "--compile", "--engine", "onnxruntime", "--device", "cuda").wait(1)
    assert failed.output.startswith("usual: failed")
    assert "onnxruntime" in failed.output


def test_params_get_put_and_rm(hub, modeld, tmp_path):
    (tmp_path / "value").write_bytes(b"\xff\x00")
    modeld("params", "put", "CameraOffset", "-0.1")
    modeld("params", "put", "CarParams", "--file", tmp_path / "value")
    assert modeld("params", "get", "CameraOffset").output == "-0.1"
    assert json.loads(modeld("params", "get", "CarParams", "--json").output) == {"key": "CarParams", "base64": "/wA="}
    modeld("params", "rm", "CameraOffset")
    assert "CameraOffset is not set" in modeld.refuses("params", "get", "CameraOffset", code=1)
