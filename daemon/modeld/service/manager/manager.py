"""What the params ask for, and what to start with."""

import math
import time
from collections.abc import Callable, Mapping
from functools import partial

from modeld.bus.params_watcher import Value
from modeld.core.errors import InputError, printable
from modeld.service.manager import choosing
from modeld.service.manager.announcer import Announcer
from modeld.service.manager.desk import Desk
from modeld.service.manager.protocol import LoadFailed, Outcome, Progress, Serving, Start, starting_request
from modeld.service.manager.selector import Selector
from modeld.service.manager.upkeep import Upkeep
from modeld.store import keys
from modeld.store.catalogs import FRESH_S
from modeld.store.choice import Choice, Selection
from modeld.store.entry import Entry, Model
from modeld.store.task import Result, Step, Task

_DOWNLOADS = (keys.DOWNLOAD_INDEX, keys.DOWNLOAD_REF)
WATCHED = (keys.RUNNER_CACHE, keys.ACTIVE_BUNDLE, *_DOWNLOADS, keys.CLEAR_CACHE)


class Manager:
    """Every method is called from one thread, and none waits."""

    def __init__(self, desk: Desk, announcer: Announcer, choice: Choice) -> None:
        self._desk, self._announcer, self._choice = desk, announcer, choice
        self._ours = not desk.settings.fork_manager
        self._upkeep = Upkeep(desk)
        self._selector = Selector(desk, announcer, self._upkeep, choice)
        self._values: dict[str, Value] = {}
        self._written: bytes | None = None
        """A bundle of our own that the watcher has yet to report."""
        self._lookups: dict[str, Task] = {}
        self._downloading: str | None = None
        """The key whose request is being served."""
        self._deferred: list[str] = []
        """Download requests from before the start, which wait for the starting model."""
        self._flags: dict[str, bool | None] = {}
        self._serving = Serving(big=False)
        self._list_at_s = 0.0

    def start(self, start: Start, values: Mapping[str, Value]) -> None:
        desk, selector = self._desk, self._selector
        self._values = dict(values)
        self._announcer.list_bundles(desk.catalogs.known_bundles() if self._ours else [])
        selected = self._selected()
        default = keys.parse_selection(None, desk.catalog)
        candidates = self._choice.candidates(selected) or [default]
        if not any(candidate.served or candidate.request == default.request for candidate in candidates):
            candidates.append(default)
        fresh = selected and selected.request not in self._choice.rejected
        fresh = fresh and start.since_ns <= values[keys.ACTIVE_BUNDLE].written_ns <= time.time_ns()

        if start.serving:
            if selector.resume(start.serving).chosen or fresh:
                selector.later = next(iter(self._choice.candidates(selected)), None)
        elif desk.settings.model:
            self._find_starting(desk.settings.model, later=candidates[0] if fresh else None)
        else:
            selector.backups = candidates
        if self._ours:
            self._deferred = [key for key in _DOWNLOADS if not values[key].unset]
            self._clear_cache()

    def heard(self, message: object) -> None:
        match message:
            case Outcome():
                self._selector.concluded(message)
            case LoadFailed():
                self._selector.load_failed(message)
            case Serving():
                self._serving = message

    def changed(self, values: Mapping[str, Value]) -> None:
        self._values |= values
        bundle, runner = self._values[keys.ACTIVE_BUNDLE], values.get(keys.RUNNER_CACHE)
        if keys.ACTIVE_BUNDLE in values or (
            self._ours and bundle.unset and runner and runner.data == keys.STOCK_RUNNER
        ):
            self._bundle_changed()
        if self._ours:
            for key in values.keys() & _DOWNLOADS:
                self._download_changed(key)
            if keys.CLEAR_CACHE in values:
                self._clear_cache()

    def settle(self) -> None:
        """After each event."""
        self._selector.proceed()
        if self._deferred and self._selector.idle and keys.ACTIVE_BUNDLE not in self._lookups:
            self._download_changed(self._deferred[0])
        self._write_flags()

    def tick(self) -> None:
        self._announcer.publish()
        self._upkeep.tick(self._selector.in_use)
        self._flags = {key: value for key, value in self._flags.items() if not value}  # openpilot clears them at times
        if self._ours and self._desk.online and time.monotonic() >= self._list_at_s:
            self._refresh_list()

    def stop(self) -> None:
        self._serving = Serving(big=False, chestnut_present=self._serving.chestnut_present)
        self._write_flags()

    def _write_flags(self) -> None:
        for key, state in ((keys.BIG_ACTIVE, self._serving.big), (keys.BIG_LOADING, self._serving.big_coming)):
            value = state if self._serving.chestnut_present else None
            if key in self._flags and self._flags[key] == value:
                continue
            self._flags[key] = value
            if value is None:
                self._desk.remove(key)
            else:
                self._desk.flag(key, value)

    def _refresh_list(self) -> None:
        """The forks' screens choose from the bundles that we publish."""
        desk, self._list_at_s = self._desk, math.inf

        def ended(result: list[Entry] | str) -> None:
            self._list_at_s = time.monotonic() + FRESH_S
            if isinstance(result, str):
                desk.notice(result)
            else:
                self._announcer.list_bundles(result)

        desk.jobs.start(lambda task: task.retrying(desk.catalogs.bundles), ended, ended)

    def _find_starting(self, name: str, later: Selection | None) -> None:
        desk, request = self._desk, starting_request(name)

        def find(task: Task) -> Model:
            keys.check_drives(model := desk.catalogs.find(name, task))
            return model

        def found(model: Model) -> None:
            self._selector.backups = [Selection(request=request, model=model, chosen=False)]
            self._selector.later = later

        def stepped(step: Step) -> None:
            desk.send(Progress(request, name, step.phase, printable(step.detail), None))

        self._look_up(keys.ACTIVE_BUNDLE, find, found, partial(desk.refuse, request, name), stepped)

    def _selected(self) -> Selection | None:
        """None if the params make no selection."""
        value = self._values[keys.ACTIVE_BUNDLE]
        # openpilot deletes keys that it does not know, so the default has to be asked for as the forks ask.
        if value.unset and self._ours and self._values[keys.RUNNER_CACHE].data != keys.STOCK_RUNNER:
            return None
        selection = self._parsed(keys.ACTIVE_BUNDLE, lambda data: keys.parse_selection(data, self._desk.catalog))
        if selection:
            self._upkeep.selected = selection.model
        return selection

    def _bundle_changed(self) -> None:
        bundle = self._values[keys.ACTIVE_BUNDLE].data
        if bundle and bundle == self._written:
            self._written = None
        elif selection := self._selected():
            for key in list(self._lookups):  # each is an older request
                self._drop_lookup(key)
                if key in _DOWNLOADS:
                    self._desk.remove(key, holding=self._values[key].data)
            self._selector.select(selection)
            if self._ours and bundle:
                self._desk.remove(keys.RUNNER_CACHE)
        elif self._values[keys.ACTIVE_BUNDLE].unset:
            self._desk.notice(
                f"{keys.ACTIVE_BUNDLE} was removed; the choice stays until `modeld models use` changes it"
            )

    def _download_changed(self, key: str) -> None:
        desk, value = self._desk, self._values[key]
        self._deferred = [other for other in self._deferred if other != key]
        if value.unset:
            if self._drop_lookup(key):
                desk.refuse(keys.request_of(key.encode()), key, "cancelled")
            if self._downloading == key:
                self._selector.cancel("cancelled")
            return
        data = value.data or b""
        if (wanted := self._parsed(key, lambda _: keys.parse_download(key, data))) is None:
            return

        def find(task: Task) -> tuple[Entry, list[Entry]]:
            keys.check_drives(entry := desk.catalogs.entry(wanted, task))
            return entry, desk.catalogs.known_bundles()

        def stepped(step: Step) -> None:
            if step.failures:
                desk.notice(f"{key} {wanted} waits for {step.detail}")

        def found(result: tuple[Entry, list[Entry]]) -> None:
            self._announcer.list_bundles(result[1])
            self._download(result[0], key, data)

        self._look_up(key, find, found, partial(self._rubbish, key), stepped)

    def _download(self, entry: Entry, key: str, data: bytes) -> None:
        desk, bundle = self._desk, choosing.new_bundle(entry, self._desk.catalog)

        def prepared(well: bool) -> None:
            """A client reads the active bundle once its request is gone, so that goes last."""
            if well:
                self._written = bundle
                desk.write(keys.ACTIVE_BUNDLE, partial(choosing.activate, desk.params, bundle))
            if self._values[key] is asked:
                desk.remove(key, holding=data)
            self._downloading = None

        asked = self._values[key]
        self._drop_lookup(keys.ACTIVE_BUNDLE)
        self._selector.select(keys.parse_selection(bundle, desk.catalog), prepared)
        self._downloading = key

    def _clear_cache(self) -> None:
        desk = self._desk

        def ended(text: str) -> None:
            desk.notice(text)
            desk.remove(keys.CLEAR_CACHE)

        if self._parsed(keys.CLEAR_CACHE, keys.parse_flag):
            desk.jobs.start(
                lambda _: choosing.prune(desk.settings, desk.catalog),
                lambda pruned: ended(f"cleared the cache: {pruned}"),
                lambda reason: ended(f"cannot clear the cache: {reason}"),
            )

    def _parsed(self, key: str, parse: Callable[[bytes | None], Result]) -> Result | None:
        try:
            if error := self._values[key].error:
                raise InputError(f"it cannot be read: {error}")
            return parse(self._values[key].data)
        except InputError as error:
            self._rubbish(key, str(error))
            return None

    def _rubbish(self, key: str, reason: str) -> None:
        self._desk.refuse(keys.request_of(self._values[key].data or key.encode()), key, f"ignoring {key}: {reason}")

    def _look_up(
        self,
        key: str,
        find: Callable[[Task], Result],
        found: Callable[[Result], None],
        failed: Callable[[str], None],
        stepped: Callable[[Step], None],
    ) -> None:
        """A name may need a catalog from the network. Until it proves to name a model, it supersedes nothing."""

        def done(result: Result) -> None:
            del self._lookups[key]
            found(result)

        def not_done(reason: str) -> None:
            del self._lookups[key]
            failed(reason)

        self._drop_lookup(key)
        self._lookups[key] = self._desk.jobs.start(find, done, not_done, stepped)

    def _drop_lookup(self, key: str) -> bool:
        if task := self._lookups.pop(key, None):
            task.cancel()
        return task is not None
