"""Logging that a slow sink cannot hold up, and that a repeating fault cannot flood."""

import contextlib
import logging
import os
import queue
import threading
import time
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from modeld.util.errors import printable

_BACKLOG = 1000
_REPEAT_AFTER_S = 10.0
_SAME_LINES = 5
_SUBJECTS = 1000
_FLUSH_S = 1.0
_SYSLOG_PRIORITIES = {logging.CRITICAL: 2, logging.ERROR: 3, logging.WARNING: 4}


class _Formatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__()
        self._to_journal = _stderr_is_journal()

    def format(self, record: logging.LogRecord) -> str:
        priority = f"<{_SYSLOG_PRIORITIES.get(record.levelno, 6)}>" if self._to_journal else ""
        level = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
        more = f" (and {count} more like it)" if (count := getattr(record, "withheld", 0)) else ""
        return priority + level + printable(record.getMessage()) + more


def _stderr_is_journal() -> bool:
    """The variable alone does not tell: it is inherited by processes whose output goes elsewhere."""
    try:
        stderr = os.fstat(2)
    except OSError:
        return False
    return os.environ.get("JOURNAL_STREAM") == f"{stderr.st_dev}:{stderr.st_ino}"


@dataclass
class _Interval:
    began_s: float
    lines: int = 0


class Limiter:
    """Lets a few lines on each subject through in every ten seconds, and counts the rest."""

    def __init__(self) -> None:
        self._intervals: dict[Hashable, _Interval] = {}

    def admit(self, subject: Hashable, allowed: int, now_s: float) -> int | None:
        """None if the line is to be withheld; otherwise how many were withheld before it."""
        interval = self._intervals.pop(subject, None) or _Interval(now_s)
        withheld = 0
        if now_s - interval.began_s >= _REPEAT_AFTER_S:
            interval, withheld = _Interval(now_s), max(interval.lines - allowed, 0)
        interval.lines += 1
        self._intervals[subject] = interval
        if len(self._intervals) > _SUBJECTS:
            del self._intervals[next(iter(self._intervals))]
        return withheld if interval.lines <= allowed else None


class _Queued(logging.Handler):
    def __init__(self, records: queue.Queue[logging.LogRecord | None]) -> None:
        super().__init__()
        self._records, self._limiter, self._lost = records, Limiter(), 0

    def emit(self, record: logging.LogRecord) -> None:
        subject = getattr(record, "repeats", None)
        subject, allowed = (record.getMessage(), _SAME_LINES) if subject is None else (subject, 1)
        if (withheld := self._limiter.admit(subject, allowed, time.monotonic())) is None:
            return
        record.withheld = withheld
        try:
            if self._lost:
                text = f"{self._lost} log lines were lost, because nothing read them"
                self._records.put_nowait(logging.LogRecord(record.name, logging.WARNING, "", 0, text, (), None))
                self._lost = 0
            self._records.put_nowait(record)
        except queue.Full:
            self._lost += 1


def repeats(subject: str) -> dict[str, str]:
    """Pass it as a log call's `extra`, and the subject is logged at most every ten seconds."""
    return {"repeats": subject}


@contextlib.contextmanager
def logging_to(sink: logging.Handler) -> Iterator[None]:
    """Sends the package's log to `sink`, from a thread of its own."""
    records: queue.Queue[logging.LogRecord | None] = queue.Queue(_BACKLOG)
    sink.setFormatter(_Formatter())

    def drain() -> None:
        for record in iter(records.get, None):
            sink.emit(record)  # not `handle`: at exit, logging would wait for the lock that a stalled sink holds

    logger, handler, thread = logging.getLogger("modeld"), _Queued(records), threading.Thread(target=drain, daemon=True)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    thread.start()
    try:
        yield
    finally:
        logger.removeHandler(handler)
        with contextlib.suppress(queue.Full):
            records.put(None, timeout=_FLUSH_S)
        thread.join(_FLUSH_S)


# Faults that come and go: each is logged when it begins, and counts as present while it keeps recurring.


_LINGER_S = 1.0
_REMIND_S = 10.5  # just over the log's own limit on repeats


class _LoggedFault(NamedTuple):
    text: str
    logged_s: float
    seen_s: float


class Faults:
    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._present: dict[str, _LoggedFault] = {}

    def report(self, subject: str, text: str) -> None:
        """Cheap enough for every packet of a flood. The first text is kept, so that the status does not change."""
        now_s, fault = time.monotonic(), self._present.get(subject)
        if fault is None or now_s - fault.seen_s > _LINGER_S or now_s - fault.logged_s > _REMIND_S:
            self._log.warning("%s", text, extra=repeats(subject))
            fault = _LoggedFault(text, now_s, now_s)
        self._present[subject] = _LoggedFault(fault.text, fault.logged_s, now_s)

    @property
    def current(self) -> str:
        """The oldest fault that is present, which is the likeliest cause of the others."""
        if self._present:
            since_s = time.monotonic() - _LINGER_S
            self._present = {subject: fault for subject, fault in self._present.items() if fault.seen_s > since_s}
        return next((fault.text for fault in self._present.values()), "")
