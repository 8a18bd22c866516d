"""Logging that a slow sink cannot hold up, and that a repeating fault cannot flood."""

import contextlib
import logging
import queue
import threading
from collections.abc import Iterator

from modeld.core.errors import printable

_BACKLOG = 1000
_REPEAT_AFTER_S = 10.0
_FLUSH_S = 1.0


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
        return level + printable(record.getMessage())


class _Queued(logging.Handler):
    def __init__(self, records: queue.Queue[logging.LogRecord | None]) -> None:
        super().__init__()
        self._records = records
        self._last_s: dict[object, float] = {}

    def emit(self, record: logging.LogRecord) -> None:
        if (subject := getattr(record, "repeats", None)) is not None:
            if record.created - self._last_s.get(subject, 0) < _REPEAT_AFTER_S:
                return
            self._last_s[subject] = record.created
        with contextlib.suppress(queue.Full):
            self._records.put_nowait(record)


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
            sink.handle(record)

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
