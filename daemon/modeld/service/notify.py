"""What the loop tells systemd, by the protocol of sd_notify(3). It never waits for the listener."""

import os
import socket
from contextlib import suppress

from modeld.core.errors import printable

_EXTENSION_US = 60_000_000
_MAX_STATUS_CHARACTERS = 500  # systemd ignores a datagram of over 4096 bytes


class Notifier:
    """Without systemd it does nothing."""

    def __init__(self) -> None:
        address = os.environ.pop("NOTIFY_SOCKET", "")  # no helper may speak for the loop
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._ready = False

    def tell(self, summary: str, *, starting: bool) -> None:
        """Call it from the loop, every second. Each datagram says everything, so that any can be lost."""
        if self._address:
            self._ready |= not starting
            progress = "READY=1" if self._ready else f"EXTEND_TIMEOUT_USEC={_EXTENSION_US}"
            self._send(f"{progress}\nWATCHDOG=1\nSTATUS={printable(summary)[:_MAX_STATUS_CHARACTERS]}")

    def close(self) -> None:
        if self._address:
            self._send("STOPPING=1")  # the last status line stays, since it may say why
        self._socket.close()

    def _send(self, text: str) -> None:
        with suppress(OSError):
            self._socket.sendto(text.encode(), self._address)
