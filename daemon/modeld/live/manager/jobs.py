"""What the parts of the manager share. Slow work and all writing run in threads, and report to the main thread."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from modeld.bus.params import Params, ParamValue
from modeld.live.manager.protocol import Notice, Refusal, ToLoop
from modeld.selection import Choice, update_choice
from modeld.settings import Settings
from modeld.store import keys
from modeld.store.catalogs import Catalogs
from modeld.store.operation import Operation, OperationStatus, Result
from modeld.store.store import Store
from modeld.util.errors import InputError, ModeldError, explain, first_line, printable

_MAX_TEXT = 1000
_REPORT_EVERY_S = 0.25


def reason_of(error: Exception) -> str:
    expected = isinstance(error, ModeldError | OSError)
    return explain(error) if expected else f"an unexpected {type(error).__name__}: {first_line(error)}"


class Jobs:
    def __init__(self) -> None:
        self._calls = queue.SimpleQueue[Callable[[], object]]()
        self._writer = ThreadPoolExecutor(1)

    def post(self, call: Callable[[], object]) -> None:
        """From any thread."""
        self._calls.put(call)

    def handle_next(self, timeout_s: float) -> None:
        """Makes the next call that was posted."""
        try:
            call = self._calls.get(timeout=max(timeout_s, 0))
        except queue.Empty:
            return
        call()

    def start(
        self,
        work: Callable[[Operation], Result],
        done: Callable[[Result], object],
        failed: Callable[[Exception], object],
        progressed: Callable[[OperationStatus], object] = lambda _: None,
    ) -> Operation:
        """Runs `work` in a thread, and the other three in the main thread, unless the operation was cancelled."""
        reported, reported_s = OperationStatus("fetching", ""), 0.0

        def answer(call: Callable[[], object]) -> None:
            self.post(lambda: operation.cancelled or call())

        def report(step: OperationStatus) -> None:
            nonlocal reported, reported_s
            changed = (step.phase, step.detail, step.failures) != (reported.phase, reported.detail, reported.failures)
            if changed or time.monotonic() - reported_s >= _REPORT_EVERY_S:
                reported, reported_s = step, time.monotonic()
                answer(partial(progressed, step))

        def run() -> None:
            try:
                answer(partial(done, work(operation)))
            except Exception as error:  # whatever it was, its request needs an answer
                answer(partial(failed, error))

        operation = Operation(report)
        threading.Thread(target=run, daemon=True).start()
        return operation

    def write(self, change: Callable[[], object], failed: Callable[[Exception], object]) -> None:
        """Changes reach the disk in the order given."""

        def run() -> None:
            try:
                change()
            except Exception as error:
                self.post(partial(failed, error))

        self._writer.submit(run)

    def close(self) -> None:
        self._writer.shutdown()


class Context:
    def __init__(self, settings: Settings, send: Callable[[ToLoop], None]) -> None:
        self.settings, self.send, self.jobs = settings, send, Jobs()
        self.params = Params(settings.params_root)
        self.store, self.catalogs = Store(settings.home, settings.sources), Catalogs(settings.home, settings.sources)
        self.catalog = self.catalogs.official
        self.values: dict[str, ParamValue] = {}
        """The watched params."""
        self.lookups: dict[str, Operation] = {}
        """For each param, the search for the model that it names."""
        self.online = False
        """Whether anything has needed the network. A daemon that was only given a local model stays off it."""

    def notice(self, text: str) -> None:
        """A warning for the loop's log."""
        self.send(Notice(printable(text[:_MAX_TEXT])))

    def refuse(self, request: str, name: str, reason: str) -> None:
        self.send(Refusal(request, name, printable(reason[:_MAX_TEXT])))

    def write(self, what: str, change: Callable[[], object]) -> None:
        self.jobs.write(change, lambda error: self.notice(f"cannot write {what}: {reason_of(error)}"))

    def update_choice(self, change: Callable[[Choice], Choice]) -> None:
        self.write("the choice of model", partial(update_choice, self.settings.home, change))

    def remove_param(self, key: str, holding: bytes | None = None) -> None:
        self.write(key, partial(self.params.remove, key, holding=holding))

    def parse_param(self, key: str, parse: Callable[[bytes | None], Result]) -> Result | None:
        """A bad value is refused, and gives None."""
        try:
            if error := self.values[key].error:
                raise InputError(f"it cannot be read: {error}")
            return parse(self.values[key].data)
        except InputError as error:
            self.refuse_param(key, str(error))
            return None

    def refuse_param(self, key: str, reason: str) -> None:
        self.refuse(keys.request_of(self.values[key].data or key.encode()), key, f"ignoring {key}: {reason}")

    def look_up(
        self,
        key: str,
        find: Callable[[Operation], Result],
        found: Callable[[Result], None],
        failed: Callable[[str], None],
        progressed: Callable[[OperationStatus], None],
    ) -> None:
        """A name may need a catalog from the network. Until it is known to name a model, it replaces no request."""

        def done(result: Result) -> None:
            del self.lookups[key]
            found(result)

        def not_done(error: Exception) -> None:
            del self.lookups[key]
            failed(reason_of(error))

        self.cancel_lookup(key)
        self.lookups[key] = self.jobs.start(find, done, not_done, progressed)

    def cancel_lookup(self, key: str) -> bool:
        if operation := self.lookups.pop(key, None):
            operation.cancel()
        return operation is not None
