"""Finds damaged files in the store and fetches them again. Whatever is loaded keeps serving."""

import time
from collections.abc import Sequence
from functools import partial

from modeld.live.manager.jobs import Context, reason_of
from modeld.store import keys
from modeld.store.entry import Entry, Model
from modeld.store.operation import Operation, OperationStatus

_FIRST_CHECK_S = 60.0
_REST_S = 0.02
"""After each MiB, so that a check reads 50 MB a second at most."""


class Repairer:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._check_at_s: float | None = time.monotonic() + min(context.settings.check_interval, _FIRST_CHECK_S)
        self._repairing: dict[str, str] = {}
        """The last error of each repair under way."""
        self._given_up: set[str] = set()
        self.selected: Model | None = None
        """What the params select."""

    def tick(self, in_use: Sequence[Entry]) -> None:
        if self._check_at_s is not None and time.monotonic() >= self._check_at_s:
            self._check_at_s = None
            self._context.jobs.start(lambda _: self._sweep(in_use), self._swept, self._sweep_failed)

    def check(self, entry: Entry) -> None:
        """For a model that would not load."""

        def checked(faults: list[str]) -> None:
            if faults:
                self._repair(entry, faults[0])
            else:
                self._context.notice(f"the files of {entry.id} are sound, so they are not downloaded again")

        if entry.key not in self._repairing and entry.key not in self._given_up:
            self._context.jobs.start(partial(self._context.store.faults, entry), checked, self._check_failed)

    def fetched(self, model: Model) -> None:
        """A request has fetched it, so a repair may succeed again."""
        self._given_up.discard(model.key)

    def _check_failed(self, error: Exception) -> None:
        self._context.notice(f"cannot check the stored models: {reason_of(error)}")

    def _sweep(self, in_use: Sequence[Entry]) -> list[tuple[Entry, str]]:
        store, slowly = self._context.store, Operation(lambda _: time.sleep(_REST_S))
        entries = {entry.key: entry for entry in (*store.entries(), *in_use)}
        for key in entries.keys() & {*self._repairing, *self._given_up}:
            del entries[key]
        damaged = [(entry, faults[0]) for entry in entries.values() if (faults := store.faults(entry, slowly))]
        stored = store.keys()  # what was pruned meanwhile is not damaged
        return [(entry, fault) for entry, fault in damaged if entry in in_use or entry.key in stored]

    def _swept(self, damaged: list[tuple[Entry, str]]) -> None:
        self._check_at_s = time.monotonic() + self._context.settings.check_interval
        for entry, fault in damaged:
            if self._context.online:
                self._repair(entry, fault)
            else:
                self._context.notice(f"{entry.id} is damaged: {fault}; `modeld models verify` repairs it")

    def _sweep_failed(self, error: Exception) -> None:
        self._check_failed(error)
        self._swept([])

    def _repair(self, entry: Entry, fault: str) -> None:
        context = self._context

        def fetch(operation: Operation) -> None:
            with context.store.hold(entry):
                context.store.install(entry, operation)

        def progressed(step: OperationStatus) -> None:
            if step.error and step.error != self._repairing[entry.key]:
                self._repairing[entry.key] = step.error
                context.notice(f"repairing {entry.id}: {step.detail}")

        def done(_: None) -> None:
            del self._repairing[entry.key]
            context.notice(f"{entry.id} is repaired")

        def failed(error: Exception) -> None:
            del self._repairing[entry.key]
            self._given_up.add(entry.key)
            context.notice(f"{entry.id} could not be repaired: {reason_of(error)}")

        if entry.key not in self._repairing:
            self._repairing[entry.key] = ""
            context.notice(f"{entry.id} is damaged: {fault}; repairing it")
            context.jobs.start(fetch, done, failed, progressed)
            if context.settings.fork_manager and self.selected and entry.key == self.selected.key:
                self._ask_fork(entry)

    def _ask_fork(self, entry: Entry) -> None:
        """Its copy shares our disk. Older managers read the index and newer ones the ref."""
        params, bundle = self._context.params, entry.bundle

        def ask() -> None:
            if bundle and not params.get(keys.DOWNLOAD_INDEX) and not params.get(keys.DOWNLOAD_REF):
                params.put(keys.DOWNLOAD_REF, bundle.ref.encode())
                params.put(keys.DOWNLOAD_INDEX, str(bundle.index).encode())

        self._context.write("a request to download again", ask)
