"""What the forks' screens use: download requests, the cache flag, the Chestnut flags and `modelManagerSP`."""

import math
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from modeld.bus.sockets import Sockets
from modeld.live.manager.jobs import Context, reason_of
from modeld.live.manager.manager import Manager, Request, Stage
from modeld.live.manager.protocol import Serving
from modeld.selection import activate, parse_selection, prune
from modeld.store import keys
from modeld.store.catalogs import FRESH_S
from modeld.store.entry import Entry, Model
from modeld.store.operation import Operation, OperationStatus
from modeld.util.errors import ModeldError
from modeld_msgs import schema

DOWNLOAD_KEYS = (keys.DOWNLOAD_INDEX, keys.DOWNLOAD_REF)
_SERVICE = "modelManagerSP"
_TYPES = {"vision": "vision", "policy": "policy", "on_policy": "onPolicy", "off_policy": "offPolicy"}


class ForkInterface:
    """With `fork_manager`, the fork's own manager does all of this but the Chestnut flags."""

    def __init__(self, context: Context, manager: Manager, sockets: Sockets) -> None:
        self._context, self._manager, self._ours = context, manager, not context.settings.fork_manager
        self._publisher = _Publisher(context, manager, sockets)
        manager.on_progress = self._publisher.on_progress
        self.serving = Serving(big=False)
        self._flags: dict[str, bool | None] = {}
        self._downloading: str | None = None
        """The key whose request is pending."""
        self._postponed: list[str] = []
        """Download requests from before the start, which wait for the first model."""
        self._list_at_s = 0.0
        if self._ours:
            self._publisher.list_bundles(context.catalogs.known_bundles())
            self._postponed = [key for key in DOWNLOAD_KEYS if not context.values[key].unset]
            self._clear_cache()

    def on_params(self, changed: Collection[str]) -> None:
        for key in changed if self._ours else ():
            if key in DOWNLOAD_KEYS:
                self._download_changed(key)
            elif key == keys.CLEAR_CACHE:
                self._clear_cache()

    def update(self) -> None:
        """Call it after each event."""
        if self._postponed and not self._manager.pending and keys.ACTIVE_BUNDLE not in self._context.lookups:
            self._download_changed(self._postponed[0])
        self._write_flags()

    def tick(self) -> None:
        """Call it about every second."""
        self._publisher.publish()
        self._flags = {key: value for key, value in self._flags.items() if not value}  # openpilot clears them at times
        if self._ours and self._context.online and time.monotonic() >= self._list_at_s:
            self._refresh_list()

    def stop(self) -> None:
        self.serving = replace(self.serving, big=False, big_coming=False)
        self._write_flags()

    def _download_changed(self, key: str) -> None:
        context = self._context
        self._postponed = [other for other in self._postponed if other != key]
        if context.values[key].unset:
            if context.cancel_lookup(key):
                context.refuse(keys.request_of(key.encode()), key, "cancelled")
            if self._downloading == key:
                self._manager.cancel("cancelled")
            return
        if (wanted := context.parse_param(key, lambda data: keys.parse_download(key, data or b""))) is None:
            return
        errors: set[str] = set()

        def find(operation: Operation) -> tuple[Entry, list[Entry]]:
            keys.check_drives(entry := context.catalogs.entry(wanted, operation))
            return entry, context.catalogs.known_bundles()

        def progressed(step: OperationStatus) -> None:
            if step.failures and step.error not in errors:
                errors.add(step.error)
                context.notice(f"{key} {wanted} waits for {step.detail}")

        def found(result: tuple[Entry, list[Entry]]) -> None:
            self._publisher.list_bundles(result[1])
            self._download(result[0], key)

        context.look_up(key, find, found, partial(context.refuse_param, key), progressed)

    def _download(self, entry: Entry, key: str) -> None:
        context, asked = self._context, self._context.values[key]
        # The nonce is the time of the write, so that a restarted manager resumes the same request.
        bundle = keys.encode_selection(entry, context.catalog, f"{asked.written_ns:016x}")

        def downloaded(well: bool) -> None:
            """A client reads the active bundle once its request is gone, so the request is removed last."""
            if well:
                self._manager.own_bundle = bundle
                context.write(keys.ACTIVE_BUNDLE, partial(activate, context.params, bundle))
            if context.values[key] is asked:
                context.remove_param(key, holding=asked.data)
            self._downloading = None

        context.cancel_lookup(keys.ACTIVE_BUNDLE)
        request = Request(parse_selection(bundle, context.catalog), downloaded)
        self._manager.request(request)
        if self._manager.pending is request:
            self._downloading = key
        elif self._downloading != key:  # an earlier manager process finished it, but did not remove the key
            context.remove_param(key, holding=asked.data)

    def _clear_cache(self) -> None:
        context = self._context

        def ended(text: str) -> None:
            context.notice(text)
            context.remove_param(keys.CLEAR_CACHE)

        if context.parse_param(keys.CLEAR_CACHE, keys.parse_flag):
            context.jobs.start(
                lambda _: prune(context.settings, context.catalog),
                lambda pruned: ended(f"cleared the cache: {pruned}"),
                lambda error: ended(f"cannot clear the cache: {reason_of(error)}"),
            )

    def _write_flags(self) -> None:
        params = self._context.params

        def write(key: str, value: bool | None) -> None:
            if value is None:
                params.remove(key)
            elif (params.get(key) == b"1") != value:
                params.put(key, b"1" if value else b"0")

        for key, state in ((keys.BIG_ACTIVE, self.serving.big), (keys.BIG_LOADING, self.serving.big_coming)):
            value = state if self.serving.chestnut_present else None
            if key not in self._flags or self._flags[key] != value:
                self._flags[key] = value
                self._context.write(key, partial(write, key, value))

    def _refresh_list(self) -> None:
        """The forks' screens choose from the bundles that we publish."""
        context, self._list_at_s = self._context, math.inf

        def ended(result: list[Entry] | Exception) -> None:
            self._list_at_s = time.monotonic() + FRESH_S
            if isinstance(result, Exception):
                context.notice(reason_of(result))
            else:
                self._publisher.list_bundles(result)

        context.jobs.start(lambda operation: operation.retrying(context.catalogs.bundles), ended, ended)


def _artifact(name: str, status: str, percent: float, eta_s: float = 0) -> dict[str, Any]:
    progress = {"status": status, "progress": percent, "eta": min(round(eta_s), 2**32 - 1)}
    role = name.partition(".")[0].removeprefix("big_").removeprefix("driving_")
    return {"type": _TYPES.get(role, "supercombo"), "artifact": {"fileName": name, "downloadProgress": progress}}


class _Transfer:
    """How far each file of a pending model has come."""

    def __init__(self, model: Model) -> None:
        self.model, self.status = model, "downloading"
        names = [file.name for file in model.files] if isinstance(model, Entry) else []
        self._files = {name: _artifact(name, "notDownloading", 0) for name in names}
        self._began: dict[str, tuple[float, int]] = {}
        self._current: str | None = None

    def advance(self, step: OperationStatus, now_s: float) -> None:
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


class _Publisher:
    """Publishes `modelManagerSP`: the bundles, the active one, and how far the selected one has come."""

    def __init__(self, context: Context, manager: Manager, sockets: Sockets) -> None:
        self._catalog, self._manager = context.catalog, manager
        self._available: list[dict[str, Any]] = []
        self._transfer: _Transfer | None = None
        self._said: dict[str, Any] = {}
        self._event: Any = None
        self._send: Callable[[bytes], object] | None = None
        try:
            self._send = None if context.settings.fork_manager else sockets.publisher(_SERVICE).send
        except ModeldError as error:
            context.notice(f"{error}; if that is a fork's own manager, set `fork_manager`")

    def list_bundles(self, bundles: Sequence[Entry]) -> None:
        driving = [entry for entry in (*bundles, *self._catalog.models) if entry.purpose == "driving"]
        self._available = [self._fields(entry) for entry in driving]

    def on_progress(self, model: Model, progress: Stage | OperationStatus) -> None:
        if progress == "begun" or not self._transfer:
            self._transfer = _Transfer(model)
        if isinstance(progress, OperationStatus):
            self._transfer.advance(progress, time.monotonic())
        elif progress != "begun":
            self._transfer.end("failed" if progress == "failed" else "downloaded")
        self.publish()
        if progress in ("served", "failed"):
            self._transfer = None

    def publish(self) -> None:
        if not self._send:
            return
        fields: dict[str, Any] = {"availableBundles": self._available}
        if active := self._manager.serving:
            fields["activeBundle"] = self._fields(active.model) | {"status": "downloaded"}
        if self._transfer:
            fields["selectedBundle"] = self._fields(self._transfer.model) | self._transfer.fields
        if fields != self._said:  # building the list of bundles takes milliseconds, and it seldom changes
            self._said, self._event = fields, schema().Event.new_message()
            self._event.init(_SERVICE).from_dict(fields)
        self._event.logMonoTime = time.monotonic_ns()
        self._event.clear_write_flag()
        self._send(self._event.to_bytes())

    def _fields(self, model: Model) -> dict[str, Any]:
        return keys.bundle_of(model, self._catalog).wire_fields
