"""Faults that come and go: each is logged when it begins, and counts as present while it keeps recurring."""

import logging
import time
from typing import NamedTuple

from modeld.service.logs import repeats

_LINGER_S = 1.0
_REMIND_S = 10.5  # just over the log's own limit on repeats


class _Fault(NamedTuple):
    text: str
    logged_s: float
    seen_s: float


class Faults:
    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._present: dict[str, _Fault] = {}

    def report(self, subject: str, text: str) -> None:
        """It is cheap to call for every packet of a flood. The first wording stands, so that a status holds still."""
        now_s, fault = time.monotonic(), self._present.get(subject)
        if fault is None or now_s - fault.seen_s > _LINGER_S or now_s - fault.logged_s > _REMIND_S:
            self._log.warning("%s", text, extra=repeats(subject))
            fault = _Fault(text, now_s, now_s)
        self._present[subject] = _Fault(fault.text, fault.logged_s, now_s)

    @property
    def current(self) -> str:
        """The oldest fault that is present, which is the likeliest cause of the others."""
        if self._present:
            since_s = time.monotonic() - _LINGER_S
            self._present = {subject: fault for subject, fault in self._present.items() if fault.seen_s > since_s}
        return next((fault.text for fault in self._present.values()), "")
