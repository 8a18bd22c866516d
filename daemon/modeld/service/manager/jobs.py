"""Slow things run in threads, and report to the one thread that decides. That one waits for nothing else."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from modeld.core.errors import ModeldError, first_line
from modeld.store.task import Result, Step, Task, explain

_REPORT_EVERY_S = 0.25


def _reason(error: Exception) -> str:
    expected = isinstance(error, ModeldError | OSError)
    return explain(error) if expected else f"an unexpected {type(error).__name__}: {first_line(error)}"


class Jobs:
    def __init__(self) -> None:
        self._calls = queue.SimpleQueue[Callable[[], object]]()
        self._writer = ThreadPoolExecutor(1)

    def post(self, call: Callable[[], object]) -> None:
        """From any thread."""
        self._calls.put(call)

    def serve(self, timeout_s: float) -> None:
        """Makes the next call that was posted."""
        try:
            call = self._calls.get(timeout=max(timeout_s, 0))
        except queue.Empty:
            return
        call()

    def start(
        self,
        work: Callable[[Task], Result],
        done: Callable[[Result], object],
        failed: Callable[[str], object],
        stepped: Callable[[Step], object] = lambda _: None,
    ) -> Task:
        """Once the task is cancelled, none of the three is called."""
        reported, reported_s = Step("fetching", ""), 0.0

        def answer(call: Callable[[], object]) -> None:
            self.post(lambda: task.cancelled or call())

        def report(step: Step) -> None:
            nonlocal reported, reported_s
            news = (step.phase, step.detail, step.failures) != (reported.phase, reported.detail, reported.failures)
            if news or time.monotonic() - reported_s >= _REPORT_EVERY_S:
                reported, reported_s = step, time.monotonic()
                answer(partial(stepped, step))

        def run() -> None:
            try:
                answer(partial(done, work(task)))
            except Exception as error:  # whatever it was, its request needs an answer
                answer(partial(failed, _reason(error)))

        task = Task(report)
        threading.Thread(target=run, daemon=True).start()
        return task

    def write(self, change: Callable[[], object], failed: Callable[[str], object]) -> None:
        """Changes reach the disk in the order given."""

        def run() -> None:
            try:
                change()
            except Exception as error:
                self.post(partial(failed, _reason(error)))

        self._writer.submit(run)

    def close(self) -> None:
        self._writer.shutdown()
