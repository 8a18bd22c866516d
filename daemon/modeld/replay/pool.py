"""Pools of workers: their interface, a pool of local processes, and the connection that `ray_pool` needs."""

import logging
import os
import secrets
import site
import socket
import tempfile
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar, cast
from urllib.parse import urlsplit

from modeld.util.errors import InputError, ModeldError, first_line
from modeld.util.memory import core_count
from modeld.util.process import Child, Parent

ATTEMPTS = 3
"""If so many workers die on one task, the task is the cause."""
_CONNECT_TIMEOUT_S = 5
_OBJECT_STORE_BYTES = 80 << 20  # about Ray's least; results travel as files
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": ""}
"""Given an address, a head node would still report that it is not to report."""

AnyTask = TypeVar("AnyTask")
AnyResult = TypeVar("AnyResult")
WorkerFactory = Callable[[int], Callable[[AnyTask], AnyResult]]
"""Called once in each worker, with its share of the cores. It, the tasks and the results are pickled."""

log = logging.getLogger(__name__)


class Abandoned(NamedTuple):
    reason: str


class Pool(Protocol):
    @property
    def device(self) -> str:
        """What `--device auto` means for its workers."""

    def run(
        self,
        make: WorkerFactory[AnyTask, AnyResult],
        tasks: Sequence[AnyTask],
        name: Callable[[AnyTask], str],
        *,
        on_gpu: bool,
    ) -> Generator[tuple[AnyTask, AnyResult | Abandoned], None, None]:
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


class _JobProcess:
    """It starts a new interpreter, because a GPU's driver does not survive a fork."""

    def __init__(self) -> None:
        self.child = Child(f"{__name__}:_serve", "modeld.job")

    def call(self, method: str, *arguments: object) -> Any:
        self.child.send((method, arguments))
        self.child.wait()
        if (answer := self.child.receive()[0]) is None:
            self.child.close()
            raise _Died(self.child.ending)
        return unwrap(answer[0])


class LocalPool:
    """A thread pool shares out the tasks, and each thread sends them to its own process.

    A `ProcessPoolExecutor` would lose every worker when one dies, and could not tell which task was the cause.
    """

    device = "auto"

    def __init__(self, jobs: int) -> None:
        self._jobs = jobs

    def run(
        self,
        make: WorkerFactory[AnyTask, AnyResult],
        tasks: Sequence[AnyTask],
        name: Callable[[AnyTask], str],
        *,
        on_gpu: bool,
    ) -> Generator[tuple[AnyTask, AnyResult | Abandoned], None, None]:
        jobs, own, started = min(self._jobs, len(tasks)), threading.local(), list[_JobProcess]()
        starting, stopping = threading.Lock(), threading.Event()

        def process() -> _JobProcess:
            if not hasattr(own, "process"):
                with starting:
                    if stopping.is_set():
                        raise _Died
                    started.append(new := _JobProcess())
                own.process = new
                new.call("start", make, max(1, core_count() // jobs))
            return cast(_JobProcess, own.process)

        def do(task: AnyTask) -> tuple[AnyTask, AnyResult | Abandoned]:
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

        log.info("starting %d worker%s", jobs, "s" * (jobs != 1))
        threads = ThreadPoolExecutor(jobs)
        try:
            for future in as_completed([threads.submit(do, task) for task in tasks]):
                yield future.result()
        finally:
            with starting:
                stopping.set()
            for each in started:
                each.child.hang_up()
            threads.shutdown(cancel_futures=True)
            for each in started:
                each.child.close()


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


def private_variables(folder: Path) -> dict[str, str]:
    """For a Ray that listens on loopback alone, and contacts nobody.

    Even with usage statistics off, a head node asks the cloud providers' metadata services where it runs, unless it
    finds a cluster's description in its home. So it gets `folder` for a home, with an empty one.
    """
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    home = {"HOME": str(folder), "PYTHONUSERBASE": site.getuserbase()}
    return _QUIET | home | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@contextmanager
def ray_connection(address: str) -> Iterator[None]:
    """Joins a Ray cluster. The address `local` starts one that is private to this machine."""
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


def _serve(parent: Parent) -> None:
    runner = TaskRunner()
    while request := parent.receive()[0]:
        method, arguments = request
        parent.send([getattr(runner, method)(*arguments)])
