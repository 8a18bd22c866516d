"""The store: for each model a record of its hashes, and a folder of links to blobs that can be made again from it."""

import fcntl
import os
import shutil
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from modeld.core.errors import InputError, ModeldError
from modeld.models.disk import lock, sync_folder, write_durably
from modeld.store import lfs, web
from modeld.store.blobs import Blobs
from modeld.store.documents import Document, parse_json, read_limited, validated
from modeld.store.download import Download
from modeld.store.entry import Blob, Entry, File
from modeld.store.sources import Sources
from modeld.store.task import Task, Unavailable

_BEHAVIOUR = "behaviour.toml"


class Record(Document):
    """It outlives pruning, so that a hash read from a pointer is trusted once only."""

    format: Literal[1] = 1
    entry: Entry
    folder: str | None = None
    files: tuple[File, ...]

    @property
    def links(self) -> dict[str, str]:
        return {file.name: f"../../blobs/{file.sha256}" for file in self.files}

    @property
    def hashes(self) -> set[str]:
        return {file.sha256 for file in self.files if file.sha256} | {
            c.sha256 for file in self.files for c in file.chunks
        }


@dataclass(frozen=True)
class Pruned:
    models: list[str]
    freed_bytes: int

    def __str__(self) -> str:
        return f"removed {', '.join(self.models) or 'no model'}, and freed {self.freed_bytes / 1e6:.1f} MB"


class Store:
    def __init__(self, home: Path, sources: Sources) -> None:
        self._root, self._sources = home / "store", sources
        self._models, self._locks, self._blobs = self._root / "models", self._root / "locks", Blobs(self._root)

    def folder(self, entry: Entry) -> Path:
        return self._models / entry.key

    def keys(self) -> list[str]:
        return sorted(path.name for path in self._models.glob("[!.]*"))

    def record(self, key: str) -> Record | None:
        """None if it is missing or damaged."""
        with suppress(OSError, InputError):
            record = validated(Record, parse_json(read_limited(self._root / "records" / f"{key}.json")))
            if record.entry.key == key and record.files and all(file.pinned for file in record.files):
                return record
        return None

    def entries(self) -> list[Entry]:
        return [record.entry for key in self.keys() if (record := self.record(key))]

    def hold(self, entry: Entry) -> ExitStack:
        """No process prunes the model until the result is closed."""
        held = ExitStack()
        with suppress(OSError):  # what cannot be written cannot be pruned either
            held.enter_context(lock(self._locks / f"{entry.key}.held", fcntl.LOCK_SH))
        return held

    def faults(self, entry: Entry, task: Task) -> list[str]:
        """Reads every byte, and changes nothing."""
        if not (record := self._known(entry)):
            return ["its record is missing or damaged"]
        faults = [fault for file in record.files if (fault := self._blobs.fault(file, task))]
        return faults or ([] if self._is_linked(record) else ["its folder was changed or removed"])

    def install(self, entry: Entry, task: Task) -> Record:
        """Verifies the model, and fetches what is missing or damaged. Hold it first."""
        try:
            with suppress(OSError):
                lock(self._locks / "store").close()  # a pruning that began before it was held has to end first
            if (record := self.record(entry.key)) and record == self._known(entry) and not self.faults(entry, task):
                return record
            record = task.retrying(partial(self._pin, entry, task))
            files = tuple(self._obtain(file, record, task) for file in record.files)
            record = record.model_copy(update={"files": files})
            task.retrying(partial(self._link, record))
            return record
        except web.BadSetting as error:
            raise web.BadSetting(f"cannot fetch {entry.id}: {error}") from error
        except Unavailable as error:
            raise ModeldError(f"cannot fetch {entry.id}: {error}; try again, and it will resume") from error
        except ModeldError as error:
            raise ModeldError(
                f"cannot fetch {entry.id}: {error}; add a source that has it, or choose another"
            ) from error

    def prune(self, keep: Iterable[str]) -> Pruned:
        """Removes all but the models with these keys, and those that some process holds."""
        with lock(self._locks / "store"):
            kept = {*keep, *(path.stem for path in self._locks.glob("*.held") if _is_locked(path))}
            hashes = {sha256 for key in kept if (record := self.record(key)) for sha256 in record.hashes}
            # A model whose record is damaged still has its links.
            hashes |= {link.resolve().name for key in kept for link in (self._models / key).glob("*.onnx")}
            gone = [key for key in self.keys() if key not in kept]
            names = [record.entry.id if (record := self.record(key)) else key for key in gone]
            unused = [path for path in self._models.glob("*") if path.name not in kept]
            for folder in (self._blobs.whole, self._blobs.partial):
                unused += [path for path in folder.glob("*") if path.stem not in hashes]
            return Pruned(names, sum(map(_remove, [*unused, *self._blobs.damaged.glob("*")])))

    def _known(self, entry: Entry) -> Record | None:
        if entry.files and all(file.sha256 for file in entry.files):  # the catalog's word counts over the record's
            return Record(entry=entry, folder=entry.folder, files=entry.files)
        return self.record(entry.key)

    def _pin(self, entry: Entry, task: Task) -> Record:
        if not (record := self._known(entry)):
            folder, files = (entry.folder, entry.files) if entry.pinned else lfs.pin(entry, self._sources, task)
            record = Record(entry=entry, folder=folder, files=files)
        with lock(self._locks / "store"):
            self._save(record)
        return record

    def _save(self, record: Record) -> None:
        if record != self.record(record.entry.key):
            write_durably(self._root / "records" / f"{record.entry.key}.json", record.encode())

    def _obtain(self, file: File, record: Record, task: Task) -> File:
        if file.chunks and file.sha256 and not self._blobs.fault(file, task):
            return file
        for blob in file.chunks or [Blob(name=file.name, sha256=str(file.sha256), size=file.size)]:
            download = Download(blob, record.entry.ref, record.folder, self._sources, task)
            task.retrying(partial(self._blobs.ensure, blob, download.attempt, task))
        if not file.chunks:
            return file
        return file.model_copy(update={"sha256": task.retrying(partial(self._blobs.join, file, task))})

    def _is_linked(self, record: Record) -> bool:
        folder = self.folder(record.entry)
        try:
            links = {path.name: str(path.readlink()) for path in folder.iterdir() if path.name != _BEHAVIOUR}
            return links == record.links and read_limited(folder / _BEHAVIOUR) == record.entry.behaviour_text.encode()
        except (OSError, InputError):
            return False

    def _link(self, record: Record) -> None:
        with lock(self._locks / "store"):
            self._save(record)
            if not self._is_linked(record):
                _remove(staged := self._models / ".staged")
                write_durably(staged / _BEHAVIOUR, record.entry.behaviour_text.encode())
                for name, target in record.links.items():
                    (staged / name).symlink_to(target)
                sync_folder(staged)
                _remove(self.folder(record.entry))
                staged.replace(self.folder(record.entry))
                sync_folder(self._models)
            for file in record.files:
                self._blobs.discard([chunk for chunk in file.chunks if chunk.sha256 != file.sha256])


def _is_locked(path: Path) -> bool:
    try:
        lock(path, fcntl.LOCK_EX | fcntl.LOCK_NB).close()
    except BlockingIOError:
        return True
    return False


def _remove(path: Path) -> int:
    """Returns the bytes freed. A link is removed, never followed."""
    if not os.path.lexists(path):
        return 0
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
        return 0
    size = path.lstat().st_size
    path.unlink()
    return size
