import contextlib

import pytest

from modeld.devtools.standin import save_standin
from tests.support.drive import Drive
from tests.support.hub import Hub
from tests.support.stage import Consumer, Handshaking


@pytest.fixture
def sockets(bus):
    with Handshaking(bus) as opened:
        yield opened


@pytest.fixture
def start(modeld, standin, sockets, long):
    def start_daemon(*flags, model=None, device="cpu", **environment):
        environment = {"MODELD_MANAGER": long} | environment  # here it would only idle; `drive` has one
        daemon = modeld.start("run", "--model", model or standin(), "--device", device, *flags, **environment)
        return daemon.expect("ready: "), Consumer(sockets)

    return start_daemon


@pytest.fixture
def hub(tmp_path, bus):
    """Also keeps the daemon to a home and params of its own."""
    with Hub(tmp_path) as hub:
        hub.environment["MODELD_BUS"] = bus.address
        yield hub


@pytest.fixture
def drive(modeld, sockets, hub):
    def begin(*flags, paced=False, layouts=None, **settings):
        if not hub.catalog.exists():
            hub.add_model("usual", {"driving_supercombo.onnx": b"never fetched"})
        variables = {f"MODELD_{key.upper()}": str(value) for key, value in ({"probation": 0.5} | settings).items()}
        options = {"paced": paced} | ({"layouts": layouts} if layouts else {})
        return stack.enter_context(Drive(modeld, sockets, hub.environment | variables, *flags, **options))

    with contextlib.ExitStack() as stack:
        yield begin


@pytest.fixture
def brief(tmp_path):
    """Makes tiny models whose history is a quarter of the usual."""

    def make(name, seed=0):
        save_standin("tiny", path := tmp_path / f"{name}.onnx", stateful=False, seed=seed)
        path.with_suffix(".behaviour.toml").write_text("frame_skip = 1")
        return path

    return make
