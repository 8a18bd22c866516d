"""Starts a daemon on a temporary bus, so that it cannot disturb a live one."""

import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from modeld.settings import Settings
from modeld.util.process import start_module
from modeld_msgs import Bus

_STOP_S = 10
_STEP_DEADLINE_S = 20  # a slow step is to be measured, not cut short


@contextmanager
def private_daemon(
    settings: Settings,
    model: Path,
    command: Sequence[str] = ("modeld", "run"),
    log: int | None = None,
    variables: Mapping[str, str] | None = None,
    descriptors: Sequence[int] = (),
) -> Iterator[tuple[subprocess.Popen[bytes], Bus]]:
    """It gets only the engine's settings and `variables`. `command` is a module and its arguments."""
    with tempfile.TemporaryDirectory(prefix="modeld-") as folder:
        bus = Bus(f"ipc://{folder}")
        ours = {"model": model, "bus": bus.address, "params_root": folder, "manager": False}
        ours |= {"step_deadline": _STEP_DEADLINE_S, "spare_worker": False}
        environment = {name: value for name, value in os.environ.items() if not name.startswith("MODELD_")}
        environment |= {f"MODELD_{key.upper()}": str(value) for key, value in ours.items()} | settings.engine_variables
        daemon = start_module(command, environment | dict(variables or {}), output=log, inherit=descriptors)
        try:
            yield daemon, bus
        finally:
            daemon.terminate()
            try:
                daemon.wait(_STOP_S)
            except subprocess.TimeoutExpired:
                daemon.kill()
                daemon.wait()
