"""openpilot's params store: one file for each key, written by its rules so that either program can share it."""

import os
import re
import tempfile
from pathlib import Path

from modeld.util.errors import InputError
from modeld.util.files import lock, sync_folder

MAX_VALUE_BYTES = 16 << 20


def default_root() -> Path:
    if Path("/TICI").exists():  # a comma device
        return Path("/data/params")
    return Path.home() / f".comma{os.environ.get('OPENPILOT_PREFIX', '')}" / "params"


class Params:
    def __init__(self, root: Path) -> None:
        self._root, self._lock = root, root / ".lock"
        self.folder = root / (os.environ.get("OPENPILOT_PREFIX") or "d")

    def get(self, key: str) -> bytes | None:
        """None if the key is unset, as it also is when its file is empty."""
        try:
            # Without blocking, or a pipe in a key's place would hang the reader.
            with open(self._path(key), "rb", opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK)) as file:
                return file.read(MAX_VALUE_BYTES) or None
        except (FileNotFoundError, NotADirectoryError):
            return None

    def put(self, key: str, value: bytes) -> None:
        """It can wait seconds for the disk or the lock."""
        path = self._path(key)
        if len(value) > MAX_VALUE_BYTES:
            raise InputError(f"the value for {key} is over the limit of {MAX_VALUE_BYTES >> 20} MiB")
        self._create()
        descriptor, staged = tempfile.mkstemp(prefix=".tmp_value_", dir=self._root)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(value)
                file.flush()
                os.fsync(descriptor)
            with lock(self._lock):
                Path(staged).replace(path)
                sync_folder(self.folder)
        finally:
            Path(staged).unlink(missing_ok=True)

    def remove(self, key: str, *, holding: bytes | None = None) -> None:
        """With `holding`, a value that someone has written in its place stays."""
        if os.path.lexists(path := self._path(key)):
            with lock(self._lock):
                if holding is None or self.get(key) == holding:
                    path.unlink(missing_ok=True)
                    sync_folder(self.folder)

    def _path(self, key: str) -> Path:
        if not re.fullmatch(r"\w[\w.-]{0,254}", key, re.ASCII):
            raise InputError(f"{key[:80]!r} is not a key; use letters, digits and underscores, as in CarParams")
        return self.folder / key

    def _create(self) -> None:
        if self.folder.is_dir():
            return
        self._root.mkdir(0o775, parents=True, exist_ok=True)
        with lock(self._lock):
            if not self.folder.is_dir():
                real = Path(tempfile.mkdtemp(prefix=".tmp_", dir=self._root))
                (link := real.with_name(f"{real.name}.link")).symlink_to(real.name)
                link.replace(self.folder)
