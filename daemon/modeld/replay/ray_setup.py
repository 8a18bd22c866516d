"""Joins a Ray cluster, or starts one that keeps to this machine."""

import logging
import os
import secrets
import site
import socket
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from modeld.util.errors import InputError, ModeldError, first_line

_CONNECT_TIMEOUT_S = 5
_OBJECT_STORE_BYTES = 80 << 20  # about Ray's least; results travel as files
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": ""}
"""Given an address, a head node would still report that it is not to report."""


def private_variables(folder: Path) -> dict[str, str]:
    """For a Ray that listens on loopback alone, and contacts nobody.

    Even with usage statistics off, a head node asks the cloud providers' metadata services where it runs, unless it
    finds a cluster's description in its home. So it gets `folder` for a home, with an empty one.
    """
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    home = {"HOME": str(folder), "PYTHONUSERBASE": site.getuserbase()}
    return _QUIET | home | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@contextmanager
def connected(address: str) -> Iterator[None]:
    if not find_spec("ray"):
        raise InputError("--ray needs the `ray` extra; run `pip install '.[ray]'` in the checkout, or use --jobs alone")
    options: dict[str, Any] = {}
    with ExitStack() as stack:
        if address == "local":
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True))
            token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}  # other users can reach loopback
            stack.enter_context(_variables(private_variables(Path(folder)) | token))
            options = {"include_dashboard": False, "object_store_memory": _OBJECT_STORE_BYTES, "_temp_dir": folder}
        else:
            _check_reachable(address)
            stack.enter_context(_variables(_QUIET))
        import ray  # only now, because it reads its variables when it is imported

        # It prints pages about each dead worker, which would spoil --json. Its error gives the cause too.
        stack.enter_context(redirect_stdout(stack.enter_context(Path(os.devnull).open("w"))))
        stack.callback(ray.shutdown)
        try:
            ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False, **options)
        except Exception as error:  # its errors share no base class
            if address == "local":
                raise ModeldError(f"cannot start Ray: {first_line(error)}; --jobs alone needs none") from error
            raise InputError(f"cannot join the Ray cluster at {address}: {first_line(error)}") from error
        yield


def _check_reachable(address: str) -> None:
    """Ray would try for minutes."""
    if address == "auto":
        return
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not parts.hostname or not parts.port:
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), _CONNECT_TIMEOUT_S).close()
    except ValueError:
        raise InputError(f"--ray cannot be {address!r}; write local, auto, or the head node's HOST:PORT") from None
    except OSError as error:
        reason = f"no Ray cluster answers at {address} ({error.strerror or error})"
        raise InputError(f"{reason}; start one with `ray start --head`, or use --ray local") from error


@contextmanager
def _variables(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)
