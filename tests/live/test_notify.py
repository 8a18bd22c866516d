import os
import socket
from contextlib import closing

import pytest

from modeld.live.systemd import Notifier


@pytest.fixture(params=["path", "abstract"])
def systemd(request, bus, monkeypatch):
    path = f"{bus.folder}/notify"
    monkeypatch.setenv("NOTIFY_SOCKET", path if request.param == "path" else f"@{path}")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as listener:
        listener.bind(path if request.param == "path" else f"\0{path}")
        yield listener


def test_the_timeout_is_extended_until_ready_and_never_after(systemd):
    with closing(Notifier()) as notifier:
        assert "NOTIFY_SOCKET" not in os.environ
        notifier.notify("compiling a\nREADY=1", starting=True)
        notifier.notify("serving", starting=False)
        notifier.notify("é" * 5000, starting=True)
    assert [systemd.recv(4096).decode().split("\n") for _ in range(4)] == [
        ["EXTEND_TIMEOUT_USEC=60000000", "WATCHDOG=1", r"STATUS=compiling a\nREADY=1"],
        ["READY=1", "WATCHDOG=1", "STATUS=serving"],
        ["READY=1", "WATCHDOG=1", "STATUS=" + "é" * 500],
        ["STOPPING=1"],
    ]


def test_a_listener_that_does_not_read_holds_nothing_up_and_still_hears_ready(systemd):
    with closing(Notifier()) as notifier:
        for _ in range(5000):
            notifier.notify("compiling", starting=True)
        notifier.notify("lost", starting=False)
        with pytest.raises(BlockingIOError):
            while True:
                assert b"READY" not in systemd.recv(4096)
        notifier.notify("serving", starting=False)
        assert systemd.recv(4096).startswith(b"READY=1")
        systemd.close()
        notifier.notify("to nobody", starting=False)
