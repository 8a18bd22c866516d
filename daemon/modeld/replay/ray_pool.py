"""Workers as Ray actors. Ray places them, and its `ActorPool` shares out the tasks."""

import logging
import math
import os
import socket
import tempfile
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.actor_pool import ActorPool

from modeld.replay.pool import (
    ATTEMPTS,
    Abandoned,
    AnyResult,
    AnyTask,
    TaskRunner,
    WorkerFactory,
    retry_or_abandon,
    unwrap,
)
from modeld.util.errors import InputError, ModeldError, first_line

_WAIT_LOG_INTERVAL_S = 30

log = logging.getLogger(__name__)


def gpu_share(gpus: int, workers: int) -> float:
    """Ray packs fractions onto one GPU and never across two, so each is one over a whole number."""
    return math.floor(1e4 / math.ceil(workers / gpus)) / 1e4  # Ray counts in ten-thousandths


class RayPool:
    def __init__(self, jobs: int | None, folder: Path) -> None:
        """Every worker must be able to see `folder`."""
        self._jobs, self._folder = jobs, folder
        resources = ray.cluster_resources()
        self._cpus, self._gpus = (int(resources.get(kind, 0)) for kind in ("CPU", "GPU"))
        self.device = "cuda" if self._gpus else "cpu"

    def run(
        self,
        make: WorkerFactory[AnyTask, AnyResult],
        tasks: Sequence[AnyTask],
        name: Callable[[AnyTask], str],
        *,
        on_gpu: bool,
    ) -> Generator[tuple[AnyTask, AnyResult | Abandoned], None, None]:
        if not self._cpus or (on_gpu and not self._gpus):
            kind, remedy = ("GPU", ", or use --device cpu") if self._cpus else ("CPU", "")
            raise InputError(f"the Ray cluster has no {kind}; add a node with one{remedy}")
        count = min(self._jobs or (self._gpus if on_gpu else self._cpus), len(tasks))
        share = gpu_share(self._gpus, count) if on_gpu else 0
        workers = "1 worker on Ray," if count == 1 else f"{count} workers on Ray, each"
        log.info("starting %s with a CPU%s", workers, f" and {share:g} GPU" if share else "")
        self._folder.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.NamedTemporaryFile(prefix=".shared-", dir=self._folder) as marker,
            closing(_Actors(partial(_on_node, Path(marker.name), make), share)) as actors,
        ):
            for _ in range(count):
                actors.add()
            for number, task in enumerate(tasks):
                actors.submit(number, task)
            deaths = Counter[int]()
            while actors.unfinished:
                number, answer = actors.next_answer()
                if isinstance(answer, RayError):
                    deaths[number] += 1
                    if not (answer := retry_or_abandon(name(tasks[number]), deaths[number], _cause(answer))):
                        actors.submit(number, tasks[number])
                        continue
                yield tasks[number], unwrap(answer)


class _Actors:
    """An actor joins the pool only once it is ready.

    With Ray's own restarts, the task of an actor whose node is gone would wait for that node, while others stood idle.
    """

    def __init__(self, make: WorkerFactory[Any, Any], gpus: float) -> None:
        self._make, self._pool = make, ActorPool([])
        self._class: Any = ray.remote(num_cpus=1, num_gpus=gpus)(TaskRunner)
        self._live: list[Any] = []
        self._starting: dict[Any, Any] = {}
        self._running: dict[Any, tuple[int, object, Any]] = {}
        self._failed_starts = self.unfinished = 0

    def add(self) -> None:
        self._live.append(actor := self._class.remote())
        self._starting[actor.start.remote(self._make, 1)] = actor

    def submit(self, number: int, task: object) -> None:
        def send(actor: Any, task: object) -> Any:
            self._running[future := actor.work.remote(task)] = number, task, actor
            return future

        self.unfinished += 1
        self._pool.submit(send, task)

    def next_answer(self) -> tuple[int, Any]:
        """A task's number, with its result or with the error from its actor's death."""
        while True:
            future = self._next_future()
            if future in self._starting:
                self._on_started(self._starting.pop(future), _answer(future))
                continue
            (number, task, actor), answer = self._running.pop(future), _answer(future)
            self.unfinished -= 1
            with suppress(RayError):
                self._pool.get_next_unordered()  # which gives a free actor the next task
            if not isinstance(answer, RayError):
                return number, answer
            if actor in self._live:
                self._replace(actor)
                return number, answer
            # The pool used an actor that had already died, so this attempt does not count against the task.
            self.submit(number, task)

    def _replace(self, actor: Any) -> None:
        ray.kill(actor)  # it may only have been out of reach
        self._live.remove(actor)
        self.add()

    def close(self) -> None:
        for actor in self._live:
            ray.kill(actor)

    def _next_future(self) -> Any:
        while not (ready := ray.wait([*self._starting, *self._running], timeout=_WAIT_LOG_INTERVAL_S)[0]):
            if not self._running:
                log.info("no worker is ready yet: Ray has no room for one, or it is compiling")
        return ready[0]

    def _on_started(self, actor: Any, answer: Any) -> None:
        if not isinstance(answer, RayError):
            unwrap(answer)
            self._failed_starts = 0
            self._pool.push(actor)
            return
        self._failed_starts += 1
        if self._failed_starts >= ATTEMPTS + len(self._starting) and not self._running:
            reason = f"no worker starts on the Ray cluster: the last {_cause(answer)}"
            raise ModeldError(f"{reason}; each node needs the same modeld, and memory for the model")
        self._replace(actor)


def _answer(future: Any) -> Any:
    try:
        return ray.get(future)
    except RayError as error:
        return error


def _cause(error: RayError) -> str:
    if isinstance(error, RayTaskError):
        return f"failed with {first_line(error.cause)}"
    return f"died ({first_line(error).rstrip('.')})"


def _on_node(marker: Path, make: WorkerFactory[AnyTask, AnyResult], cores: int) -> Callable[[AnyTask], AnyResult]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # as the command does; an actor does not inherit it
    if not marker.exists():
        raise InputError(f"{socket.gethostname()} does not share {marker.parent}; choose an --out that all nodes see")
    return make(cores)
