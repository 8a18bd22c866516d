import pytest

from tests.support.stage import Consumer, Handshaking


@pytest.fixture
def sockets(bus):
    with Handshaking(bus) as opened:
        yield opened


@pytest.fixture
def start(modeld, standin, sockets):
    def start_daemon(*flags, model=None, device="cpu", **environment):
        daemon = modeld.start("run", "--model", model or standin(), "--device", device, *flags, **environment)
        return daemon.expect("ready: "), Consumer(sockets)

    return start_daemon
