import logging
import os
import pwd
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Option

from modeld.cli import options
from modeld.settings import Settings, load_settings
from modeld.util.errors import InputError, ModeldError, printable
from modeld.util.files import replacing, user_path

_NEW_CONFIG = "# modeld's settings. config/default.toml in its source describes them all.\nformat = 1\n"
_HOME_LINE = 'home = "/var/lib/modeld"'
"""The unit's state directory. In the file, it leads every command that is given --config to the service's store."""

log = logging.getLogger(__name__)


def install_service(
    user: Annotated[bool, Option("--user", help="A unit for your own `systemctl --user`.")] = False,
    root: Annotated[Path, Option(metavar="DIR", help="Write under this folder, as for an image.")] = Path("/"),
    run_as: Annotated[
        str | None, Option(metavar="NAME", help="The system unit's user. The default is the params store's owner.")
    ] = None,
    config: options.Config = None,
) -> None:
    """Write a systemd unit that runs this installation, and a configuration file if there is none."""
    import platformdirs

    from modeld.live.systemd import unit_text

    if user and run_as:
        raise InputError("a user unit runs as you; leave out --run-as or --user")
    folder = platformdirs.user_config_path() if user else Path("/etc")
    config = user_path(config or folder / "modeld.toml").absolute()
    config_file = _under(root, config)
    unit_file = _under(root, folder / "systemd" / ("user" if user else "system") / "modeld.service")

    # Without this shell's variables, which the service will not have.
    settings = load_settings({}, {}, config_file if config_file.exists() else None)
    if not (user or root != Path("/") or _exists(run_as)):
        raise InputError(f"there is no user {run_as}; create it with `useradd --system --create-home`, or name another")
    if run_as == "root":
        log.warning("the service will run as root, which it does not need; --run-as names another user")
    own_home = user or "home" in settings.model_fields_set or not config_file.exists()
    text = unit_text(
        [sys.executable, "-P", "-m", "modeld", "run", "--config", str(config)],
        account=None if user else run_as or _params_owner(settings, root),
        own_home=own_home,
        systemd_version=_systemd_version() if root == Path("/") else 0,
    )
    _write(unit_file, text)
    if not config_file.exists():
        _write(config_file, _NEW_CONFIG if user else f"{_NEW_CONFIG}{_HOME_LINE}\n")
    if not own_home:
        log.warning("add %s to %s, so that other commands find the service's store", _HOME_LINE, config)
    systemctl = "systemctl --user" if user else "systemctl"
    log.info("start it with: %s daemon-reload && %s enable --now modeld", systemctl, systemctl)


def _under(root: Path, path: Path) -> Path:
    return user_path(root) / path.relative_to(path.anchor)


def _exists(account: str | None) -> bool:
    return account is None or any(entry.pw_name == account for entry in pwd.getpwall())


def _params_owner(settings: Settings, root: Path) -> str:
    """Where there is no store yet, whoever ran sudo will own it."""
    owner = os.environ.get("SUDO_USER") or "root"
    with suppress(OSError, KeyError):
        owner = _under(root, settings.params_root).owner()
    if owner == "root":
        raise InputError("cannot tell which unprivileged user should run modeld; name one with --run-as")
    return owner


def _systemd_version() -> int:
    with suppress(OSError):
        if found := re.match(rb"systemd (\d+)", subprocess.run(["systemctl", "--version"], capture_output=True).stdout):
            return int(found[1])
    return 0


def _write(path: Path, text: str) -> None:
    try:
        with replacing(path) as staged:
            staged.write_text(text, encoding="utf-8")
            staged.chmod(0o644)  # whatever root's umask, the service's user has to read it
    except PermissionError as error:
        raise ModeldError(f"cannot write {path}: {error.strerror}; use sudo, or --user") from error
    print(printable(f"wrote {path}"))
