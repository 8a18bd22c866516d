"""`models use` ends, and its exit code tells the truth."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from modeld.bus.params import Params
from modeld.bus.sockets import Sockets
from modeld.cli import models as models_command
from modeld.cli.app import app_for
from modeld.selection import current_choice
from modeld.store import keys
from modeld.store.catalogs import read_catalog
from modeld.util.errors import ModeldError
from modeld_msgs import schema
from tests.support.fake_loop import eventually
from tests.support.hub import Hub


@pytest.fixture
def hub(tmp_path, bus, monkeypatch):
    with Hub(tmp_path) as hub:
        for name in ("usual", "other"):
            hub.add_model(name, {"driving_supercombo.onnx": name.encode()})
        for name, value in (hub.environment | {"MODELD_BUS": bus.address}).items():
            monkeypatch.setenv(name, value)
        yield hub


def models(*arguments):
    app_for(["models"])(["models", *arguments], standalone_mode=False)


def active(hub):
    return Params(hub.settings().params_root).get(keys.ACTIVE_BUNDLE)


@pytest.mark.parametrize("command", [("use", "usual"), ("rollback",)])
@pytest.mark.parametrize("full", ["choice.json", keys.ACTIVE_BUNDLE])
def test_a_choice_that_cannot_be_stored_changes_nothing(hub, monkeypatch, command, full):
    def replace(source, target, real=os.replace):
        if str(target).endswith(full):
            raise OSError(errno.ENOSPC, "No space left on device", target)
        real(source, target)

    models("use", "usual"), models("use", "other")
    before = active(hub), current_choice(hub.settings(), read_catalog(hub.catalog))
    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises((ModeldError, OSError), match="No space left") as raised:
        models(*command)
    assert (active(hub), current_choice(hub.settings(), read_catalog(hub.catalog))) == before
    assert "the model stays as it was" in str(raised.value)


@pytest.mark.parametrize(
    ("state", "phase", "error"),
    [
        ("serving", "done", None),
        ("waitingForCamera", "probation", None),
        ("serving", "refused", "was refused: why"),
        ("serving", "reverted", "was reverted: why"),
        ("serving", "superseded", "was superseded: why"),
        ("starting", "superseded", None),  # while it stays chosen, for an older model to start first
        ("serving", "replaced unseen", "was superseded: a newer request came"),
        ("serving", "unseen", "has not taken up the request"),
        ("serving", "stopped", "no daemon answers"),
    ],
)
def test_wait_follows_every_ending(hub, bus, monkeypatch, state, phase, error):
    monkeypatch.setattr(models_command, "_PARKED_S", 0.1)
    monkeypatch.setattr(models_command, "_SILENCE_S", 0.2 if phase == "stopped" else 60)
    monkeypatch.setattr(models_command, "_UNNOTICED_S", 0.2 if phase == "unseen" else 3)
    with Sockets(bus) as sockets, ThreadPoolExecutor(1) as thread:
        publisher, command = sockets.publisher("modeldStatus"), thread.submit(models, "use", "other", "--wait")
        eventually(lambda: active(hub))
        request, sent = keys.request_of(active(hub)), 0
        if phase == "replaced unseen" or (phase == "superseded" and error):
            Params(hub.settings().params_root).put(keys.ACTIVE_BUNDLE, b'{"ref": "usual"}')
        while not wait([command], 0.02).done:
            taken_up = state == "starting" and (sent := sent + 1) > 50
            swap = {"request": request, "phase": "done" if taken_up else phase, "detail": "why"}
            if phase != "stopped":
                status = {"state": state, "swaps": [] if "unseen" in phase else [swap]}
                publisher.send(schema().Event.new_message(modeldStatus=status).to_bytes())
    assert error in str(command.exception()) if error else command.exception() is None
