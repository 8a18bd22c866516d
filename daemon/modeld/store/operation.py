"""A long operation, such as a download or a compile: progress reports, cancellation and retries with back-off."""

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
    """A temporary failure, such as a network error, a busy server or a full disk. It is worth a retry."""


@dataclass(frozen=True)
class OperationStatus:
    phase: Phase
    subject: str
    done: int = 0
    total: int | None = None
    error: str = ""
    """The last error. It stays until an attempt succeeds."""
    failures: int = 0
    """Attempts in a row that failed without fetching more bytes."""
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
        """Gives up after `max_failures` attempts in a row without progress. With None, it retries for ever."""
        self._report, self._max_failures = report, max_failures
        self._cancelled = threading.Event()
        self._status = OperationStatus("fetching", "")
        self._most_fetched: dict[str, int] = {}

    @property
    def cancelled(self) -> bool:
        return self._cancelled.is_set()

    def cancel(self) -> None:
        self._cancelled.set()

    def pause(self, seconds: float = 0) -> None:
        """Raises `Cancelled` as soon as the operation is cancelled."""
        if self._cancelled.wait(seconds):
            raise Cancelled

    def advance(self, phase: Phase, subject: str, done: int = 0, total: int | None = None) -> None:
        """Reports progress in bytes. Raises `Cancelled` if the operation was cancelled."""
        failures = self._status.failures
        if phase == "fetching" and done > self._most_fetched.get(subject, 0):
            self._most_fetched[subject], failures = done, 0
        self._update(OperationStatus(phase, subject, done, total, self._status.error, failures))

    def note(self, error: Exception) -> None:
        self._update(replace(self._status, error=explain(error)))

    def retrying(self, attempt: Callable[[], Result], phase: Phase = "fetching", tries: int | None = None) -> Result:
        """Retries `attempt` after temporary failures. `tries` overrides `max_failures`."""
        tries = tries or self._max_failures
        while True:
            try:
                result = attempt()
            except (Unavailable, OSError) as error:
                failures = self._status.failures + 1
                if tries is not None and failures >= tries:
                    raise Unavailable(explain(error)) from error
                self._status = replace(self._status, phase=phase, error=explain(error), failures=failures)
                self._count_down(min(FIRST_PAUSE_S * 2 ** min(failures - 1, 16), LONGEST_PAUSE_S))
            else:
                if self._status.error:
                    self._update(replace(self._status, error="", failures=0))
                return result

    def _count_down(self, seconds: float) -> None:
        while seconds > 0:
            self._update(replace(self._status, retry_in_s=math.ceil(seconds)))
            self.pause(min(seconds, 1))
            seconds -= 1
        self._update(replace(self._status, retry_in_s=None))

    def _update(self, status: OperationStatus) -> None:
        self.pause()
        self._status = status
        self._report(status)
