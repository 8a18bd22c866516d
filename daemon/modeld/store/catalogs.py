"""Finds a model in the built-in catalog or in sunnypilot's. The latter is fetched only to look up or list bundles."""

import difflib
import hashlib
import logging
import re
import time
import tomllib
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Literal, Self, TypeVar

from pydantic import model_validator

from modeld.store import web
from modeld.store.entry import BUNDLE_PREFIX, COMMIT, Entry, LocalModel, Model, parse_bundles, stored_records
from modeld.store.operation import Operation, Unavailable
from modeld.store.sources import Sources, local_path
from modeld.util.documents import MAX_BYTES, StrictDocument, read_limited, validated
from modeld.util.errors import InputError, ModeldError, explain, first_line
from modeld.util.files import edited_text, user_path, write_durably

FRESH_S = 3600
FIRST_OFFICIAL_INDEX = 10_000
"""The built-in models are numbered from here, above sunnypilot's indices."""

_Model = TypeVar("_Model", bound=Model)

log = logging.getLogger(__name__)


class Catalog(StrictDocument):
    format: Literal[1]
    default: str
    former_keys: tuple[str, ...] = ()
    models: tuple[Entry, ...]

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if len({entry.id.lower() for entry in self.models}) < len(self.models):
            raise ValueError("two models have the same id")
        if not any(entry.id == self.default and entry.purpose == "driving" for entry in self.models):
            raise ValueError("the default should be the id of one of its driving models")
        return self

    def get(self, name: str) -> Entry | None:
        wanted = self.default if name == "default" else name
        return next((entry for entry in self.models if entry.id.lower() == wanted.lower()), None)

    @property
    def default_entry(self) -> Entry:
        return next(entry for entry in self.models if entry.id == self.default)

    def index(self, entry: Entry) -> int:
        if entry.bundle:
            return entry.bundle.index
        ids = [model.id for model in self.models]
        return FIRST_OFFICIAL_INDEX + (ids.index(entry.id) if entry.id in ids else len(ids))


def read_catalog(path: Path) -> Catalog:
    try:
        return validated(Catalog, tomllib.loads(edited_text(read_limited(path))))
    except OSError as error:
        raise InputError(f"cannot read the catalog {path}: {error.strerror}; check the `catalog` setting") from error
    except (InputError, ValueError, RecursionError) as error:
        raise InputError(f"cannot use the catalog {path}: {first_line(error)}; correct it, as UTF-8 TOML") from error


@cache
def _built_in() -> Catalog:
    return read_catalog(Sources.catalog)


def upgraded(model: _Model) -> _Model | Entry:
    """Converts a model that an earlier modeld stored or chose to its current entry."""
    if not isinstance(model, Entry):
        return model
    if model.bundle:
        return Entry.of_bundle(model.bundle)
    return (model.key in _built_in().former_keys and _built_in().get(model.id)) or model


class Catalogs:
    def __init__(self, home: Path, sources: Sources) -> None:
        self.official, self._home = read_catalog(sources.catalog), home
        self._location, self._timeout_s = sources.bundle_catalog, sources.download_timeout
        self._remote = self._location.startswith(("http://", "https://"))
        copy = home / "store" / "catalogs" / f"{hashlib.sha256(self._location.encode()).hexdigest()[:12]}.json"
        self._file = copy if self._remote else user_path(self._location)

    def known_bundles(self) -> list[Entry]:
        """The bundles in the local file or the cached copy. Does not use the network."""
        try:
            return [Entry.of_bundle(bundle) for bundle in parse_bundles(read_limited(self._file))[0]]
        except (OSError, InputError):
            return []

    def bundles(self, *, refresh: bool = False) -> list[Entry]:
        """Uses the cached copy for an hour, and after that whenever the download fails."""
        known = self.known_bundles() if self._remote else []
        if known and not refresh and 0 <= time.time() - self._file.stat().st_mtime < FRESH_S:
            return known
        try:
            return self._fetch()
        except ModeldError as error:
            if not known:
                raise
            log.warning("%s; using the last copy", error)
            return known

    def find(self, name: str, operation: Operation) -> Model:
        """Finds a model by path, id or ref."""
        if path := local_path(name):
            return LocalModel(path=path.absolute())
        return self.entry(name, operation)

    def entry(self, wanted: str | int, operation: Operation) -> Entry:
        """Finds a catalog's model by id, ref or index."""
        if isinstance(wanted, str):
            if entry := self.official.get(wanted):
                return entry
            wanted = wanted.lower()
        elif 0 <= wanted - FIRST_OFFICIAL_INDEX < len(self.official.models):
            return self.official.models[wanted - FIRST_OFFICIAL_INDEX]

        if isinstance(wanted, int) or re.fullmatch(f"{BUNDLE_PREFIX}.+|{COMMIT}", wanted):
            operation.advance("fetching", "sunnypilot's catalog")
            if stored := self._stored_bundle(wanted):
                return stored
            for refresh in (False, True):  # the bundle may be newer than the cached copy
                for entry in operation.retrying(partial(self.bundles, refresh=refresh)):
                    if wanted in (entry.id, entry.ref, self.official.index(entry)):
                        return entry
        if isinstance(wanted, int):
            raise InputError(f"no bundle has the index {wanted}; `modeld models list` shows them")
        ids = [entry.id for entry in (*self.official.models, *self.known_bundles())]
        hint = "".join(f"did you mean {close}? " for close in difflib.get_close_matches(wanted, ids, 1))
        raise InputError(f"{wanted} is neither a file nor in a catalog; {hint}`modeld models list` shows the ids")

    def _stored_bundle(self, wanted: str | int) -> Entry | None:
        """A stored bundle keeps its name if the catalog is unreachable, or has dropped or renamed it."""
        bundles = [upgraded(record.entry) for record in stored_records(self._home) if record.entry.bundle]
        if not (stored := [entry for entry in bundles if wanted in (entry.id, entry.ref)]):
            return None
        listed: list[Entry] = []
        try:
            listed = self.bundles()
        except ModeldError as error:
            log.warning("%s; using the stored %s", error, stored[0].id)
        return next(entry for entry in (*listed, *stored) if wanted in (entry.id, entry.ref))

    def _fetch(self) -> list[Entry]:
        if not self._location:
            return []
        try:
            data = web.read(self._location, self._timeout_s, MAX_BYTES) if self._remote else read_limited(self._file)
            bundles, problems = parse_bundles(data)
        except (Unavailable, web.NetworkSettingError) as error:
            raise type(error)(f"cannot fetch sunnypilot's catalog: {error}") from error
        except (ModeldError, OSError) as error:
            reason = f"cannot use the catalog {web.redacted(self._location)}: {explain(error)}"
            raise InputError(f"{reason}; check the `bundle_catalog` setting") from error
        if problems:
            log.warning("skipping %d of the catalog's bundles; the first is %s", len(problems), problems[0])
        if self._remote:
            with suppress(OSError):  # it is only a cache
                write_durably(self._file, data)
        return [Entry.of_bundle(bundle) for bundle in bundles]
