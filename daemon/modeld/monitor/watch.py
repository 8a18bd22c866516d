"""Listening to a daemon's modeldStatus and modeldTiming."""

import logging
import math
import os
import time
from collections.abc import Iterator
from itertools import islice
from types import SimpleNamespace
from typing import Any

import capnp
import zmq

from modeld.bus.outputs import TIMING_SERVICE
from modeld.bus.sockets import Sockets, receive
from modeld.live.status import STATUS_SERVICE
from modeld.util.logs import repeats
from modeld_msgs import decode, service_of

SILENT_AFTER_S = 3.0
"""A daemon sends its status every second."""

Status = Any
Timing = Any
"""Plain copies of the two messages, with the schema's fields as attributes, and enums as their names."""

_BATCH = 1000
_MAX_ITEMS = 100

log = logging.getLogger(__name__)


def no_daemon(sockets: Sockets) -> str:
    prefix = os.environ.get("OPENPILOT_PREFIX")
    where = sockets.bus.address if sockets.bus.transport != "msgq" else f"msgq{f' under {prefix}' if prefix else ''}"
    return f"no daemon answers on {where}; start one, or give its --bus, --transport or --config"


class Watch:
    def __init__(self, sockets: Sockets, *, timings: bool = True) -> None:
        self._subscribers = {STATUS_SERVICE: sockets.subscriber(STATUS_SERVICE)}
        if timings:
            self._subscribers[TIMING_SERVICE] = sockets.subscriber(TIMING_SERVICE, latest_only=False)
        self._poller = sockets.poller()
        for subscriber in self._subscribers.values():
            self._poller.register(subscriber, zmq.POLLIN)
        self._latest: tuple[Status, float] = None, 0.0
        self.sent_ns = 0
        """When the status was sent, on the daemon's clock, which on another machine is not ours."""

    @property
    def status(self) -> Status | None:
        """None while the daemon is silent. Any thread may ask."""
        status, heard_s = self._latest
        return status if time.monotonic() - heard_s < SILENT_AFTER_S else None

    def listen(self, timeout_s: float) -> list[Timing]:
        """Waits for news, and returns the timings among it."""
        self._poller.poll(int(1000 * timeout_s) + 1)
        for status, sent_ns in self._waiting(STATUS_SERVICE):
            self._latest, self.sent_ns = (status, time.monotonic()), sent_ns
        return [timing for timing, _ in self._waiting(TIMING_SERVICE)]

    def await_status(self, timeout_s: float) -> Status | None:
        deadline_s = time.monotonic() + timeout_s
        while self.status is None and (left_s := deadline_s - time.monotonic()) > 0:
            self.listen(left_s)
        return self.status

    def _waiting(self, service: str) -> Iterator[tuple[Any, int]]:
        for _ in range(_BATCH if service in self._subscribers else 0):
            if (data := receive(self._subscribers[service])) is None:
                return
            if message := read(service, data):
                yield message
            else:
                log.warning("ignoring a %s that is damaged, or from a newer modeld", service, extra=repeats(service))


def read(service: str, data: bytes) -> tuple[Any, int] | None:
    """The message and when it was sent, unless it is unsound."""
    try:
        if service_of(event := decode(data)) == service:
            return _plain(getattr(event, service)), event.logMonoTime
    except (capnp.KjException, ValueError, RuntimeError):
        pass
    return None


def _plain(value: Any) -> Any:
    """Readers are lazy, so damage shows only when every field is read. `to_dict` hides it, and `as_builder` aborts."""
    if isinstance(value, capnp._DynamicStructReader):
        return SimpleNamespace(**{name: _plain(getattr(value, name)) for name in value.schema.fieldnames})
    if isinstance(value, capnp._DynamicListReader):
        return [_plain(item) for item in islice(value, _MAX_ITEMS)]
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(value)
    return value if isinstance(value, int | float) else str(value)
