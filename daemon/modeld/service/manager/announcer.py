"""`modelManagerSP`, from which the forks' screens show models and their downloads."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from modeld.store import keys
from modeld.store.catalogs import Catalog
from modeld.store.entry import Entry, Model
from modeld.store.task import Step
from modeld_msgs import schema

SERVICE = "modelManagerSP"
_TYPES = {"vision": "vision", "policy": "policy", "on_policy": "onPolicy", "off_policy": "offPolicy"}


def _artifact(name: str, status: str, percent: float, eta_s: float = 0) -> dict[str, Any]:
    progress = {"status": status, "progress": percent, "eta": min(round(eta_s), 2**32 - 1)}
    role = name.partition(".")[0].removeprefix("big_").removeprefix("driving_")
    return {"type": _TYPES.get(role, "supercombo"), "artifact": {"fileName": name, "downloadProgress": progress}}


class Transfer:
    """How far each file of a pending model has come."""

    def __init__(self, model: Model) -> None:
        self.model, self.status = model, "downloading"
        names = [file.name for file in model.files] if isinstance(model, Entry) else []
        self._files = {name: _artifact(name, "notDownloading", 0) for name in names}
        self._began: dict[str, tuple[float, int]] = {}
        self._current: str | None = None

    def advance(self, step: Step, now_s: float) -> None:
        self.status = "downloading" if step.phase == "fetching" else "verifying"
        name = step.subject.partition(",")[0]
        if self._current not in (None, name):
            self._finish(str(self._current))
        self._current = name if ".onnx" in name else None
        if self._current:
            eta_s = 0.0
            if step.phase == "fetching":
                began_s, began_at = self._began.setdefault(name, (now_s, step.done))
                if step.total and step.done > began_at:
                    eta_s = max(step.total - step.done, 0) * (now_s - began_s) / (step.done - began_at)
            fraction = 1 if step.phase == "verifying" else step.fraction or 0
            self._files[name] = _artifact(name, self.status, min(100 * fraction, 99), eta_s)

    def end(self, status: str) -> None:
        self.status = status
        if self._current and status == "failed":
            self._files[self._current] = _artifact(self._current, status, 0)

    @property
    def fields(self) -> dict[str, Any]:
        return {"status": self.status, "models": list(self._files.values())}

    def _finish(self, name: str) -> None:
        self._files[name] = _artifact(name, "downloaded" if name in self._began else "cached", 100)


class Announcer:
    def __init__(self, catalog: Catalog, send: Callable[[bytes], object] | None) -> None:
        self._catalog, self._send = catalog, send
        self._available: list[dict[str, Any]] = []
        self._transfer: Transfer | None = None
        self.active: Model | None = None
        self._said: dict[str, Any] = {}
        self._event: Any = None

    def list_bundles(self, bundles: Sequence[Entry]) -> None:
        driving = [entry for entry in (*bundles, *self._catalog.models) if entry.purpose == "driving"]
        self._available = [self._fields(entry) for entry in driving]

    def begin(self, model: Model) -> None:
        self._transfer = Transfer(model)

    def advance(self, step: Step) -> None:
        if self._transfer:
            self._transfer.advance(step, time.monotonic())
            self.publish()

    def show(self, status: str, *, last: bool) -> None:
        """After the last, there is no selected bundle."""
        if self._transfer:
            self._transfer.end(status)
            self.publish()
        if last:
            self._transfer = None

    def publish(self) -> None:
        if not self._send:
            return
        fields: dict[str, Any] = {"availableBundles": self._available}
        if self.active:
            fields["activeBundle"] = self._fields(self.active) | {"status": "downloaded"}
        if self._transfer:
            fields["selectedBundle"] = self._fields(self._transfer.model) | self._transfer.fields
        if fields != self._said:  # building the list of bundles takes milliseconds, and it seldom changes
            self._said, self._event = fields, schema().Event.new_message()
            self._event.init(SERVICE).from_dict(fields)
        self._event.logMonoTime = time.monotonic_ns()
        self._event.clear_write_flag()
        self._send(self._event.to_bytes())

    def _fields(self, model: Model) -> dict[str, Any]:
        return keys.bundle_of(model, self._catalog).wire_fields
