"""A helper process that the loop starts, listens to, and starts again if it dies. The loop never waits for one."""

import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import zmq

from modeld.core.errors import InputError, ModeldError
from modeld.engines.processes import become_child, ending
from modeld.service import channel, early
from modeld.service.logs import logging_to
from modeld.service.scheduling import unpinned

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 60.0

log = logging.getLogger(__name__)


def spawn(module: str, descriptors: Sequence[int]) -> subprocess.Popen[bytes]:
    with unpinned():
        return early.adopt(module, descriptors) or early.start(module, descriptors)


def kill(process: subprocess.Popen[bytes]) -> None:
    """It works whatever state the process is in."""
    if process.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def as_child(title: str) -> Iterator[socket.socket]:
    """The child's side: its socket to the loop. An error becomes a log line and the exit code."""
    parent, control = map(int, sys.argv[1:3])
    become_child(title, parent)
    with socket.socket(fileno=control) as loop, logging_to(logging.StreamHandler()):
        try:
            yield loop
        except ModeldError as error:
            log.error("%s", error)
            sys.exit(error.exit_code)


class Child:
    _restart_s: float | None

    def __init__(self, name: str, module: str, greeting: Callable[[], channel.Message], poller: zmq.Poller) -> None:
        self._name, self._module, self._greeting, self._poller = name, module, greeting, poller
        self._pause_s = _FIRST_PAUSE_S
        self._start()

    def fileno(self) -> int:
        return self._control.fileno()

    def receive(self) -> channel.Message | None:
        """Call it when `fileno` is readable. None if that was because the child has ended."""
        if (message := channel.receive(self._control)[0]) is None:
            self._poller.unregister(self.fileno())
            self._control.close()
        return message

    def send(self, message: channel.Message, descriptors: Sequence[int] = ()) -> bool:
        """False if it has no room, or has ended; the next will be greeted."""
        with suppress(OSError):
            channel.send(self._control, message, descriptors)
            return True
        return False

    def tend(self) -> None:
        """Call it now and then."""
        if self.fileno() >= 0 or (code := self._process.poll()) is None:
            return
        now_s = time.monotonic()
        if self._restart_s is None and code == InputError.exit_code:
            log.error("going on without %s; correct that, and start again", self._name)
            self._restart_s = float("inf")
        elif self._restart_s is None:
            if now_s - self._started_s > _LONGEST_PAUSE_S:
                self._pause_s = _FIRST_PAUSE_S
            log.error("%s %s; starting it again in %.0f s", self._name, ending(code), self._pause_s)
            self._restart_s, self._pause_s = now_s + self._pause_s, min(2 * self._pause_s, _LONGEST_PAUSE_S)
        elif now_s >= self._restart_s:
            try:
                self._start()
            except OSError as error:
                log.error("cannot start %s: %s; trying again in %.0f s", self._name, error.strerror, self._pause_s)
                self._restart_s = now_s + self._pause_s

    def close(self, grace_s: float = 0) -> None:
        self._control.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(grace_s)
        kill(self._process)
        self._process.wait()

    def _start(self) -> None:
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with ours, theirs:
            self._process = spawn(self._module, [theirs.fileno()])
            self._control = socket.socket(fileno=ours.detach())
        self._started_s = time.monotonic()
        self._restart_s = None
        self._control.setblocking(False)
        self._poller.register(self.fileno(), zmq.POLLIN)
        self.send(self._greeting())
