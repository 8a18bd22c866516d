"""Publishes `modeldStatus`."""

import logging
import os
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from modeld.core.causes import CAUSES, Cause, Ledger
from modeld.core.errors import printable
from modeld.core.roster import Role, Seat
from modeld.service.cameras import Cameras
from modeld.service.listener import Listener
from modeld.service.manager.protocol import Offer
from modeld.service.runner import Runner
from modeld.service.supervisor import Supervisor
from modeld_msgs import encode

STATUS_SERVICE = "modeldStatus"

_INTERVAL_NS = 1_000_000_000
_SILENT_CAMERA_NS = 500_000_000
_TENURES_KEPT = 8

Fields = dict[str, Any]


@dataclass
class _Tenure:
    number: int
    name: str
    sha256: str
    first_id: int
    last_id: int = 0
    frames: int = 0


class _Complaints(logging.Handler):
    """The latest error and warning, whichever part of the loop's process logged them."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.fields: Fields = {}

    def emit(self, record: logging.LogRecord) -> None:
        field = "lastError" if record.levelno >= logging.ERROR else "lastWarning"
        self.fields = self.fields | {field: printable(record.getMessage()), f"{field}MonoTime": time.monotonic_ns()}


def _by_cause(counts: Counter[Cause]) -> Fields:
    return {name: counts[cause] % 2**32 for name, cause in CAUSES.items()}


class Board:
    def __init__(
        self, supervisor: Supervisor, cameras: Cameras, listener: Listener, ledger: Ledger, send: Callable[[bytes], Any]
    ) -> None:
        self._supervisor, self._cameras, self._listener, self._ledger = supervisor, cameras, listener, ledger
        self._send = send
        self._complaints = _Complaints()
        logging.getLogger("modeld").addHandler(self._complaints)
        self._started_ns = self.due_ns = time.monotonic_ns()
        self._startup: dict[str, float] = {}
        self._phase, self._phase_ns = "starting", self._started_ns
        self._tenures: deque[_Tenure] = deque(maxlen=_TENURES_KEPT)
        self._tenant: Runner | None = None
        self._frame_ns, self._valid = -_SILENT_CAMERA_NS, False
        self._shown: object = None
        self.state, self.summary = "starting", ""

    def published(self, runner: Runner, name: str, frame_id: int, now_ns: int, *, valid: bool) -> int:
        """Returns the number of the frame's tenure."""
        if runner is not self._tenant:
            number = self._tenures[0].number + 1 if self._tenures else 1
            self._tenures.appendleft(_Tenure(number, name, runner.worker.ready.contract.sha256, frame_id))
        tenure, self._tenant, self._frame_ns, self._valid = self._tenures[0], runner, now_ns, valid
        tenure.last_id, tenure.frames = frame_id, tenure.frames + 1
        return tenure.number

    def update(self, now_ns: int) -> bool:
        """Publishes if something has changed, or if it is time to, and says whether it did."""
        supervisor = self._supervisor
        self.state, self.summary = self._diagnose(now_ns)
        self._time_startup(now_ns)
        shown = (
            self.state,
            [(member.runner.worker.pid, member.phase) for member in supervisor.crew.members.values()],
            [swap[:4] for swap in supervisor.swaps],
            self._tenures[0].number if self._tenures else 0,
            self._cameras.description,
            self._cameras.fault,
            [state for _, state, _ in self._listener.freshness(now_ns)],
            self._complaints.fields.get("lastError"),
        )
        if due := shown != self._shown or now_ns >= self.due_ns:
            self._shown, self.due_ns = shown, now_ns + _INTERVAL_NS
            self._send(encode(STATUS_SERVICE, self._fields(now_ns)))
        return due

    def close(self) -> None:
        logging.getLogger("modeld").removeHandler(self._complaints)

    def _diagnose(self, now_ns: int) -> tuple[str, str]:
        roster, swaps = self._supervisor.roster, self._supervisor.swaps
        if not (seat := roster.serving):
            if roster.has_served and roster.primary:
                return "recovering", f"restarting {roster.primary.model.name}"
            if swap := swaps.pending:
                return "starting", f"{swap.name}: {swap.phase} ({swap.detail})"
            if swap := next(iter(swaps), None):
                return "noModel", f"{swap.name}: {swap.detail}; choose a model with `modeld models use`"
            return "starting", "choosing a model"
        name = seat.model.name
        if now_ns - self._frame_ns > _SILENT_CAMERA_NS:
            silent = "the camera sends no frames" if self._cameras.description else "there is no camera server"
            return "waitingForCamera", f"{name} is ready, but {self._cameras.fault or silent}"
        if seat is roster.fallback:
            return "degraded", f"the fallback, {name}, serves"
        if not seat.valid:
            return "degraded", f"{name} is refilling its history: {seat.frames} of {seat.needed} frames"
        if self._listener.world.calibration is None and not self._valid:
            return "degraded", f"{name} serves, marked invalid for want of a calibration"
        if self._cameras.fault:
            return "degraded", f"{name} serves, but {self._cameras.fault}"
        if not self._valid:
            return "degraded", f"{name} serves, but its latest output was marked invalid"
        return "serving", f"serving {name}"

    def _time_startup(self, now_ns: int) -> None:
        if not self._phase:
            return
        roster, swap = self._supervisor.roster, self._supervisor.swaps.pending
        self._startup[self._phase] = self._startup.get(self._phase, 0) + (now_ns - self._phase_ns) / 1e9
        member = self._supervisor.crew.members.get(roster.primary) if roster.primary else None
        self._phase = "" if roster.has_served else member.phase if member else swap.phase if swap else "starting"
        self._phase_ns = now_ns

    def _fields(self, now_ns: int) -> Fields:
        supervisor, ledger = self._supervisor, self._ledger
        seats = sorted(supervisor.roster.seats.items(), key=lambda item: item[0] is not supervisor.roster.serving)
        return self._complaints.fields | {
            "state": self.state,
            "healthy": self.state == "serving",
            "summary": printable(self.summary),
            "pid": os.getpid(),
            "uptime": (now_ns - self._started_ns) / 1e9,
            "models": [self._model(seat, role) for seat, role in seats],
            "swaps": [swap._replace(detail=printable(swap.detail))._asdict() for swap in supervisor.swaps],
            "tenures": [
                {"number": tenure.number, "name": tenure.name, "sha256": tenure.sha256, "frames": tenure.frames}
                | {"firstFrameId": tenure.first_id, "lastFrameId": tenure.last_id}
                for tenure in self._tenures
            ],
            "startup": [{"name": name, "seconds": seconds} for name, seconds in self._startup.items()],
            "cameras": self._cameras.description,
            "inputs": [
                {"service": service, "state": state, "age": age_s}
                for service, state, age_s in self._listener.freshness(now_ns)
            ],
            "published": ledger.published,
            "dropped": _by_cause(ledger.dropped),
            "late": _by_cause(ledger.late),
            "failures": supervisor.crew.failures,
        }

    def _model(self, seat: Seat[Offer], role: Role) -> Fields:
        serving, member = seat is self._supervisor.roster.serving, self._supervisor.crew.members.get(seat)
        fields: Fields = {
            "role": role.value,
            "serving": serving,
            "name": seat.model.name,
            "request": seat.model.request,
        }
        if not member:
            return fields | {"phase": "down"}
        fields |= {"phase": member.phase, "pid": member.runner.worker.pid}
        if seat.needed is None:
            return fields
        ready = member.runner.worker.ready
        return fields | {
            "sha256": ready.contract.sha256,
            "family": ready.contract.family.value,
            "engine": ready.target.engine,
            "device": ready.target.device,
            "toy": printable(ready.contract.toy or ""),
            "historyFrames": min(seat.frames, seat.needed),
            "historyNeeded": seat.needed,
        }
