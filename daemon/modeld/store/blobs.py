"""Files named by their SHA-256. One takes its name only once it is whole, checked and on the disk."""

import fcntl
import logging
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from modeld.store.download import sha256_of
from modeld.store.entry import Blob, File
from modeld.store.task import Task
from modeld.util.errors import ModeldError
from modeld.util.files import lock, sync_folder

_LOCK_POLL_S = 0.1

log = logging.getLogger(__name__)


class Blobs:
    def __init__(self, root: Path) -> None:
        self.whole, self.partial, self.damaged = root / "blobs", root / "partial", root / "damaged"
        self._locks = root / "locks"

    def fault(self, blob: Blob | File, task: Task) -> str | None:
        """What is wrong with the stored copy, if anything."""
        path = self.whole / str(blob.sha256)
        try:
            if blob.size not in (None, size := path.stat().st_size):
                return f"{blob.name} has {size} bytes, not {blob.size}"
            return None if sha256_of(path, blob.name, task) == blob.sha256 else f"{blob.name} has the wrong SHA-256"
        except FileNotFoundError:
            return f"{blob.name} is missing"
        except OSError as error:
            return f"{blob.name} cannot be read: {error.strerror}"

    def ensure(self, blob: Blob, fetch: Callable[[Path], None], task: Task) -> None:
        """Unless the stored copy is sound, has `fetch` complete and check another."""
        with self._turn(blob.sha256, blob.name, task):
            if fault := self.fault(blob, task):
                self._set_aside(blob.sha256, fault)
                self.partial.mkdir(exist_ok=True)
                fetch(self.partial / blob.sha256)
                self._commit(self.partial / blob.sha256, blob.sha256)

    def join(self, file: File, task: Task) -> str:
        """Makes one blob of a file's stored chunks, and returns its hash."""
        with self._turn(name := f"{file.chunks[0].sha256}.joined", file.name, task):
            self.partial.mkdir(exist_ok=True)
            with (joined := self.partial / name).open("wb") as output:
                for chunk in file.chunks:
                    with (self.whole / chunk.sha256).open("rb") as piece:
                        shutil.copyfileobj(piece, output)
            if file.sha256 not in (None, sha256 := sha256_of(joined, file.name, task)):
                joined.unlink()
                raise ModeldError(f"the chunks of {file.name} do not add up to its SHA-256")
            self._commit(joined, sha256)
        return sha256

    def discard(self, chunks: Sequence[Blob]) -> None:
        for chunk in chunks:
            (self.whole / chunk.sha256).unlink(missing_ok=True)

    def _set_aside(self, sha256: str, fault: str) -> None:
        if os.path.lexists(path := self.whole / sha256):
            self.damaged.mkdir(exist_ok=True)
            path.replace(self.damaged / sha256)
            log.warning("%s; it is set aside in %s", fault, self.damaged)

    def _commit(self, checked: Path, sha256: str) -> None:
        with checked.open("rb") as file:
            try:
                os.fsync(file.fileno())
            except OSError:
                checked.unlink()  # the kernel has dropped what it could not write, and would not say so twice
                raise
        self.whole.mkdir(exist_ok=True)
        checked.replace(self.whole / sha256)
        sync_folder(self.whole)

    def _turn(self, name: str, subject: str, task: Task) -> BinaryIO:
        while True:
            with suppress(BlockingIOError):
                return lock(self._locks / name, fcntl.LOCK_EX | fcntl.LOCK_NB)
            task.advance("fetching", f"{subject}, which another job is working on")
            task.pause(_LOCK_POLL_S)
