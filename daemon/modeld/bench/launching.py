"""Starts contenders, each on a bus of its own."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from modeld.bench.driver import Driver
from modeld.bench.lineup import CHECKOUT, MODELD, Entrant
from modeld.bench.scene import LAYOUT
from modeld.bench.stepper import Stepper
from modeld.core.trial import Step, trial_steps
from modeld.models.contract import Contract
from modeld.service.private import private_daemon
from modeld.settings import Settings
from modeld_msgs import Bus

_STEPS_WITH_FULL_HISTORY = 4
_LAST_WORDS_S = 1
_BETWEEN_TURNS = "camera has stopped"


class Launcher:
    def __init__(self, settings: Settings, model: Path, contract: Contract) -> None:
        self._settings, self._model, self._contract = settings, model, contract
        self._trial_steps = contract.history_steps + _STEPS_WITH_FULL_HISTORY

    def loop(self, entrant: Entrant, stack: ExitStack) -> Driver:
        return Driver(stack, *self._start(entrant, stack, entrant.loop), self._trial_steps)

    def step(self, entrant: Entrant, stack: ExitStack) -> Stepper:
        def launch(command: Sequence[str], descriptors: Sequence[int]) -> subprocess.Popen[bytes]:
            return self._start(entrant, stack, command, descriptors)[0]

        return Stepper(stack, launch, entrant.step, self._drive, self._contract.heads)

    def start_s(self) -> float:
        """From starting `modeld run` until a subscriber has its first `modelV2`."""
        with ExitStack() as stack:
            started_s, driver = time.monotonic(), self.loop(MODELD, stack)
            while not driver.ready():
                pass
            return time.monotonic() - started_s

    @cached_property
    def _drive(self) -> list[Step]:
        return list(trial_steps(self._contract.view, [(LAYOUT.width, LAYOUT.height)], self._trial_steps))

    def _start(
        self, entrant: Entrant, stack: ExitStack, command: Sequence[str], descriptors: Sequence[int] = ()
    ) -> tuple[subprocess.Popen[bytes], Bus]:
        variables = {"MODELD_MANAGER": "true", "MODELD_SPARE_WORKER": "true"}
        if entrant.ours:
            variables["MODELD_HOME"] = str(self._borrowed_home(entrant, stack))
        if entrant.kernels:
            variables["MODELD_KERNELS"] = entrant.kernels
        if entrant.in_checkout:
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, (str(CHECKOUT), os.environ.get("PYTHONPATH"))))
        reading, writing = os.pipe()
        (relay := threading.Thread(target=_relay, args=(reading, entrant.name), daemon=True)).start()
        stack.callback(relay.join, _LAST_WORDS_S)
        with os.fdopen(writing, "wb"):
            started = private_daemon(self._settings, self._model, command, writing, variables, descriptors)
            return stack.enter_context(started)

    def _borrowed_home(self, entrant: Entrant, stack: ExitStack) -> Path:
        """With the user's builds and search results, but no store or choice for the manager to touch."""
        home, real = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="modeld-"))), self._settings.home
        cache = real / "cache" / (entrant.kernels or "")  # other kernels must not displace the usual build
        cache.mkdir(parents=True, exist_ok=True)
        (home / "cache").symlink_to(cache)
        (home / "tuned").symlink_to(real / "tuned")
        return home


def _relay(descriptor: int, name: str) -> None:
    """Passes on a contender's log under its name, but for what every daemon says while it waits for its turn."""
    with os.fdopen(descriptor, errors="replace") as lines:
        for line in lines:
            if _BETWEEN_TURNS not in line:
                sys.stderr.write(f"[{name}] {line}")
