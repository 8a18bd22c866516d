"""What every pool of workers does, and the pool whose workers are processes on this machine."""

import logging
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar, cast

from modeld.util.errors import InputError, ModeldError, first_line
from modeld.util.memory import core_count
from modeld.util.process import become_child, ending

ATTEMPTS = 3
"""If so many workers die on one task, the task is the cause."""

Task = TypeVar("Task")
Result = TypeVar("Result")
WorkerFactory = Callable[[int], Callable[[Task], Result]]
"""Called once in each worker, with its share of the cores. It, the tasks and the results are pickled."""

log = logging.getLogger(__name__)


class Abandoned(NamedTuple):
    reason: str


class Pool(Protocol):
    @property
    def device(self) -> str:
        """What `--device auto` means for its workers."""

    def run(
        self, make: WorkerFactory[Task, Result], tasks: Sequence[Task], name: Callable[[Task], str], *, on_gpu: bool
    ) -> Generator[tuple[Task, Result | Abandoned], None, None]:
        """Yields tasks as they finish. A worker's error ends the run. If a worker dies, its task is tried again."""


def retry_or_abandon(name: str, attempt: int, cause: str) -> Abandoned | None:
    """None if the task is to be tried again."""
    if attempt >= ATTEMPTS:
        return Abandoned(f"{ATTEMPTS} workers died over it, and the last {cause}")
    log.warning("the worker on %s %s; trying again", name, cause)
    return None


class TaskRunner:
    """Runs in the worker. It returns errors, as types that can be pickled, for `unwrap` to raise."""

    def __init__(self) -> None:
        logging.getLogger("modeld").addHandler(logging.NullHandler())  # warnings are sent back in the results

    def start(self, make: WorkerFactory[Any, Any], cores: int) -> Exception | None:
        try:
            self._work = make(cores)
        except Exception as error:
            return _picklable(error)
        return None

    def work(self, task: Any) -> Any:
        try:
            return self._work(task)
        except Exception as error:
            return _picklable(error)


def unwrap(answer: Any) -> Any:
    if isinstance(answer, Exception):
        raise answer
    return answer


def _picklable(error: Exception) -> Exception:
    if isinstance(error, OSError):
        return OSError(error.errno, error.strerror or str(error), error.filename)
    if isinstance(error, ModeldError):
        return (InputError if isinstance(error, InputError) else ModeldError)(str(error))
    return ModeldError(f"a worker failed with {type(error).__name__}: {first_line(error)}")


class _Died(Exception):
    pass


class _Process:
    """It starts a new interpreter, because a GPU's driver does not survive a fork."""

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
        return unwrap(answer)

    def kill(self) -> None:
        self._popen.kill()
        self._popen.wait()


class LocalPool:
    """A thread pool shares out the tasks, and each thread sends them to its own process.

    A `ProcessPoolExecutor` would lose every worker when one dies, and could not tell which task was the cause.
    """

    device = "auto"

    def __init__(self, jobs: int) -> None:
        self._jobs = jobs

    def run(
        self, make: WorkerFactory[Task, Result], tasks: Sequence[Task], name: Callable[[Task], str], *, on_gpu: bool
    ) -> Generator[tuple[Task, Result | Abandoned], None, None]:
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

        def do(task: Task) -> tuple[Task, Result | Abandoned]:
            attempt, abandoned = 0, None
            while not abandoned:
                try:
                    return task, process().call("work", task)
                except _Died as death:
                    if stopping.is_set():
                        raise
                    del own.process
                    abandoned = retry_or_abandon(name(task), attempt := attempt + 1, str(death))
            return task, abandoned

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


@contextmanager
def limited_cores(count: int | None) -> Iterator[None]:
    """Inside it, the process sees only `count` cores, so a library does not start a thread for each real one.

    Afterwards every thread may run on any core.
    """
    cores = os.sched_getaffinity(0)
    if count is None or count >= len(cores):
        yield
        return
    ring = sorted(cores) * 2
    first = os.getpid() % len(cores)  # so that workers which start together do not all load on the same ones
    os.sched_setaffinity(0, ring[first : first + count])
    try:
        yield
    finally:
        for thread in Path("/proc/self/task").iterdir():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), cores)


def _serve(descriptor: str, parent: str) -> None:
    become_child("modeld.job", int(parent))
    host, pipe = TaskRunner(), Connection(int(descriptor))
    with suppress(EOFError, ConnectionError):
        while True:
            method, arguments = pipe.recv()
            pipe.send(getattr(host, method)(*arguments))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
