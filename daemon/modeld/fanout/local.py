"""Workers on this machine. A thread pool shares out the tasks, and each of its threads has a process do them.

A `ProcessPoolExecutor` would lose every worker when one dies, and could not tell whose task was the cause.
"""

import logging
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, cast

from modeld.engines.processes import core_count
from modeld.fanout.base import Host, Lost, Make, Result, Task, after_death, checked
from modeld.util.process import become_child, ending

log = logging.getLogger(__name__)


class _Died(Exception):
    pass


class _Process:
    """A new interpreter, because a GPU's driver does not survive a fork."""

    def __init__(self) -> None:
        self._pipe, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), str(os.getpid())]
            # In a group of its own, Ctrl-C cannot reach it before it is ready to ignore that.
            self._popen = subprocess.Popen(command, stdout=2, pass_fds=[theirs.fileno()], process_group=0)

    def call(self, method: str, *arguments: object) -> Any:
        try:
            self._pipe.send((method, arguments))
            answer = self._pipe.recv()
        except (EOFError, OSError):
            raise _Died(ending(self._popen.wait())) from None
        return checked(answer)

    def kill(self) -> None:
        self._popen.kill()
        self._popen.wait()


class LocalPool:
    device = "auto"

    def __init__(self, jobs: int) -> None:
        self._jobs = jobs

    def run(
        self, make: Make[Task, Result], tasks: Sequence[Task], name: Callable[[Task], str], *, on_gpu: bool
    ) -> Generator[tuple[Task, Result | Lost], None, None]:
        jobs, own, started = min(self._jobs, len(tasks)), threading.local(), list[_Process]()
        starting, stopping = threading.Lock(), threading.Event()

        def process() -> _Process:
            if not hasattr(own, "process"):
                with starting:
                    if stopping.is_set():
                        raise _Died
                    started.append(new := _Process())
                own.process = new
                new.call("start", make, max(1, core_count() // jobs))
            return cast(_Process, own.process)

        def do(task: Task) -> tuple[Task, Result | Lost]:
            attempt, lost = 0, None
            while not lost:
                try:
                    return task, process().call("work", task)
                except _Died as death:
                    if stopping.is_set():
                        raise
                    del own.process
                    lost = after_death(name(task), attempt := attempt + 1, str(death))
            return task, lost

        log.info("starting %d workers", jobs)
        threads = ThreadPoolExecutor(jobs)
        try:
            for future in as_completed([threads.submit(do, task) for task in tasks]):
                yield future.result()
        finally:
            with starting:
                stopping.set()
            for each in started:
                each.kill()
            threads.shutdown(cancel_futures=True)


def _serve(descriptor: str, parent: str) -> None:
    become_child("modeld.job", int(parent))
    host, pipe = Host(), Connection(int(descriptor))
    with suppress(EOFError, ConnectionError):
        while True:
            method, arguments = pipe.recv()
            pipe.send(getattr(host, method)(*arguments))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
