"""The units of systemd/, filled in for one installation."""

import re
from collections.abc import Mapping, Sequence
from importlib.resources import files

from modeld.core.errors import InputError

_BACK_OFF_SINCE = 254


def unit_text(command: Sequence[str], *, account: str | None, home: str | None, systemd_version: int) -> str:
    """A system unit that runs as `account`, or without one a user unit. `home` replaces the state directory."""
    if re.search(r"""["'\\]""", command[0]):
        raise InputError(f"systemd runs no program with a quote or backslash in its path; move {command[0]}")
    # Variables are expanded in the arguments, but not in the program's path.
    words = [command[0], *(word.replace("$", "$$") for word in command[1:])]
    values = {"ExecStart=": " ".join(map(_word, words))}
    if account:
        values["User="] = _account(account)
    text = _filled((files(__name__) / ("modeld.service" if account else "modeld-user.service")).read_text(), values)
    if home:
        text = re.sub(
            r"(?m)^Environment=MODELD_HOME=.*$", lambda _: f"Environment={_word(f'MODELD_HOME={home}')}", text
        )
    return text.replace("\n#Restart", "\nRestart") if systemd_version >= _BACK_OFF_SINCE else text


def _filled(text: str, values: Mapping[str, str]) -> str:
    return re.sub(rf"(?m)^({'|'.join(values)}).*$", lambda line: line[1] + values[line[1]], text)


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
