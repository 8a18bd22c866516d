"""Slow work: how it reports, is cancelled, and tries again."""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from modeld.util.errors import ModeldError, explain

FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.5, 30.0

Phase = Literal["fetching", "verifying", "compiling"]
Result = TypeVar("Result")


class Cancelled(Exception):
    pass


class Unavailable(ModeldError):
    """A failure that may pass: the network, a busy server, a full disk."""


@dataclass(frozen=True)
class OperationStatus:
    phase: Phase
    subject: str
    done: int = 0
    total: int | None = None
    error: str = ""
    """The last one. It stays until the work succeeds."""
    failures: int = 0
    """How many rounds in a row have failed without getting further."""
    retry_in_s: int | None = None

    @property
    def fraction(self) -> float | None:
        return min(self.done / self.total, 1.0) if self.total else None

    @property
    def detail(self) -> str:
        retry = "" if self.retry_in_s is None else f"; next try in {self.retry_in_s} s"
        return f"{self.subject} (last error: {self.error}{retry})" if self.error else self.subject


class Operation:
    def __init__(
        self, report: Callable[[OperationStatus], None] = lambda _: None, max_failures: int | None = None
    ) -> None:
        """It gives up after `max_failures` fruitless rounds; with None, never."""
        self._report, self._max_failures = report, max_failures
        self._cancelled = threading.Event()
        self._step = OperationStatus("fetching", "")
        self._furthest: dict[str, int] = {}

    @property
    def cancelled(self) -> bool:
        return self._cancelled.is_set()

    def cancel(self) -> None:
        self._cancelled.set()

    def pause(self, seconds: float = 0) -> None:
        if self._cancelled.wait(seconds):
            raise Cancelled

    def advance(self, phase: Phase, subject: str, done: int = 0, total: int | None = None) -> None:
        failures = self._step.failures
        if phase == "fetching" and done > self._furthest.get(subject, 0):
            self._furthest[subject], failures = done, 0
        self._tell(OperationStatus(phase, subject, done, total, self._step.error, failures))

    def note(self, error: Exception) -> None:
        self._tell(replace(self._step, error=explain(error)))

    def retrying(self, attempt: Callable[[], Result], phase: Phase = "fetching", tries: int | None = None) -> Result:
        """`tries` overrides the task's max_failures."""
        tries = tries or self._max_failures
        while True:
            try:
                result = attempt()
            except (Unavailable, OSError) as error:
                failures = self._step.failures + 1
                if tries is not None and failures >= tries:
                    raise Unavailable(explain(error)) from error
                self._step = replace(self._step, phase=phase, error=explain(error), failures=failures)
                self._count_down(min(FIRST_PAUSE_S * 2 ** min(failures - 1, 16), LONGEST_PAUSE_S))
            else:
                if self._step.error:
                    self._tell(replace(self._step, error="", failures=0))
                return result

    def _count_down(self, seconds: float) -> None:
        while True:
            self._tell(replace(self._step, retry_in_s=math.ceil(seconds)))
            self.pause(min(seconds, 1))
            if (seconds := seconds - 1) <= 0:
                break
        self._tell(replace(self._step, retry_in_s=None))

    def _tell(self, step: OperationStatus) -> None:
        self.pause()
        self._step = step
        self._report(step)
