"""What systemd needs: the units, filled in for one installation, and the loop's sd_notify(3) messages."""

import os
import re
import socket
from collections.abc import Sequence
from contextlib import suppress
from importlib.resources import files

from modeld.util.errors import InputError, printable

_EXTENSION_US = 60_000_000
_MAX_STATUS_CHARACTERS = 500  # systemd ignores a datagram of over 4096 bytes


class Notifier:
    """Without systemd it does nothing."""

    def __init__(self) -> None:
        address = os.environ.pop("NOTIFY_SOCKET", "")  # no helper may speak for the loop
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._ready = False

    def notify(self, summary: str, *, starting: bool) -> None:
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


# The units of systemd/, filled in for one installation.


_BACK_OFF_SINCE = 254


def unit_text(command: Sequence[str], *, account: str | None, own_home: bool, systemd_version: int) -> str:
    """A system unit that runs as `account`, or without one a user unit. With `own_home`, the settings name the home."""
    if re.search(r"""["'\\]""", command[0]):
        raise InputError(f"systemd runs no program with a quote or backslash in its path; move {command[0]}")
    # Variables are expanded in the arguments, but not in the program's path.
    words = [command[0], *(word.replace("$", "$$") for word in command[1:])]
    text = (files(__package__) / "units" / ("modeld.service" if account else "modeld-user.service")).read_text()
    text = _with_value(text, "ExecStart", " ".join(map(_word, words)))
    if account:
        text = _with_value(text, "User", _account(account))
    if own_home:
        text = re.sub(r"(?m)^Environment=MODELD_HOME=.*\n", "", text)
    return text.replace("\n#Restart", "\nRestart") if systemd_version >= _BACK_OFF_SINCE else text


def _with_value(text: str, key: str, value: str) -> str:
    return re.sub(rf"(?m)^{key}=.*$", lambda _: f"{key}={value}", text)


def _account(name: str) -> str:
    if not re.fullmatch(r"\w[\w.@-]*", name, re.ASCII):
        raise InputError(f"{name!r} is not a user's name; give --run-as one such as comma")
    return name


def _word(text: str) -> str:
    """Quoted so that systemd reads it back as it is."""
    if not text.isprintable():
        raise InputError(f"{text!r} cannot be written in a unit; use a path without control characters")
    escaped = re.sub(r'["\\]', r"\\\g<0>", text).replace("%", "%%")
    return escaped if re.fullmatch(r"[\w/.=-]+", escaped) else f'"{escaped}"'
