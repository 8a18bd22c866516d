"""The units of systemd/, filled in for one installation."""

import re
from collections.abc import Sequence
from importlib.resources import files

from modeld.core.errors import InputError

_BACK_OFF_SINCE = 254


def unit_text(command: Sequence[str], *, account: str | None, own_home: bool, systemd_version: int) -> str:
    """A system unit that runs as `account`, or without one a user unit. With `own_home`, the settings name the home."""
    if re.search(r"""["'\\]""", command[0]):
        raise InputError(f"systemd runs no program with a quote or backslash in its path; move {command[0]}")
    # Variables are expanded in the arguments, but not in the program's path.
    words = [command[0], *(word.replace("$", "$$") for word in command[1:])]
    text = (files(__name__) / ("modeld.service" if account else "modeld-user.service")).read_text()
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
