"""Throwaway processes, at the lowest priority, that end when their task is cancelled."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from modeld.core.errors import InputError, ModeldError
from modeld.engines.processes import die_with_parent
from modeld.service.manager.probe import Facts
from modeld.settings import Settings
from modeld.store.task import Task

_POLL_S = 0.05
_LIMIT_S = 3600


def read_facts(path: Path, task: Task) -> Facts:
    task.advance("verifying", "its contract")
    return Facts.model_validate_json(_run("reading it", ["modeld.service.manager.probe", str(path)], {}, task))


def compile_model(path: Path, settings: Settings, task: Task) -> None:
    """Fills the cache that a worker will start from."""
    task.advance("compiling", f"for engine {settings.engine} on device {settings.device}")
    _run("compiling it", ["modeld", "compile", str(path)], settings.engine_variables, task)


def _prepare() -> None:
    die_with_parent(signal.SIGKILL)
    os.nice(19)


def _run(doing: str, module: list[str], variables: dict[str, str], task: Task) -> bytes:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("MODELD_")}
    deadline_s = time.monotonic() + _LIMIT_S
    with subprocess.Popen(
        [sys.executable, "-P", "-m", *module],
        env={"OPENBLAS_NUM_THREADS": "1"} | inherited | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        process_group=0,  # so that its compilers can be killed with it
        preexec_fn=_prepare,
    ) as child:
        try:
            while time.monotonic() < deadline_s:
                task.pause()
                with suppress(subprocess.TimeoutExpired):
                    output, log = child.communicate(timeout=_POLL_S)
                    if child.returncode:
                        raise _failure(doing, child.returncode, log.decode(errors="replace").splitlines())
                    return output
            raise ModeldError(f"{doing} took over {_LIMIT_S // 60} minutes; try `modeld compile` to see why")
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)


def _failure(doing: str, code: int, log: list[str]) -> ModeldError:
    if errors := [line.removeprefix("error: ") for line in log if line.startswith("error: ")]:
        return (InputError if code == InputError.exit_code else ModeldError)(errors[-1])
    how = signal.strsignal(-code) if code < 0 else log[-1] if log else f"exit code {code}"
    return ModeldError(f"{doing} failed ({how}); try `modeld compile` to see why")
