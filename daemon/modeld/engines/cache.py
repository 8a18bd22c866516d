"""Compiled artifacts: one folder each, named by all that went into it. Any of them may be deleted."""

import fcntl
import hashlib
import json
import logging
import shutil
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

from modeld.core.errors import ModeldError, first_line
from modeld.models.contract import Contract

FORMAT = 1
_RECEIPT = "receipt.json"
_PACKAGE = Path(__file__).parents[1]

log = logging.getLogger(__name__)
Loaded = TypeVar("Loaded")


def _compiler_digest() -> str:
    """Of our own code, so that no version number has to be remembered when the compiler changes."""
    sources = sorted(path for part in ("core", "engines", "models") for path in (_PACKAGE / part).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _digests(folder: Path) -> dict[str, str]:
    def digest(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    return {path.name: digest(path) for path in sorted(folder.iterdir()) if path.name != _RECEIPT}


class Artifact:
    def __init__(self, home: Path, contract: Contract, target: str, tuning: str) -> None:
        self._name = f"{contract.name} for {target}"
        self._recipe = {
            "format": FORMAT,
            "sources": [network.sha256 for network in contract.networks],
            "target": target,
            "tuning": tuning,
            "tinygrad": version("tinygrad"),
            "compiler": _compiler_digest(),
        }
        self.folder = home / "cache" / hashlib.sha256(json.dumps(self._recipe).encode()).hexdigest()[:24]

    def open(self, build: Callable[[Path], None], load: Callable[[Path], Loaded]) -> Loaded:
        """Loads the artifact, after having `build` fill a folder if there is no sound one."""
        try:
            if self._is_sound():
                log.info("using the cached build of %s", self._name)
            else:
                self._build(build)
            return load(self.folder)
        except OSError as error:
            reason = f"cannot use the cache in {self.folder.parent}: {first_line(error)}"
            raise ModeldError(f"{reason}; set MODELD_HOME to a writable folder with free space") from error

    def _is_sound(self) -> bool:
        try:
            return bool(json.loads((self.folder / _RECEIPT).read_bytes()) == self._receipt(self.folder))
        except (OSError, ValueError):
            return False

    def _receipt(self, folder: Path) -> dict[str, object]:
        return self._recipe | {"files": _digests(folder)}

    def _build(self, build: Callable[[Path], None]) -> None:
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        staging = self.folder.with_suffix(".staging")
        with self.folder.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if self._is_sound():  # another process built it while this one waited
                return
            log.info("compiling %s; later starts will use the cache", self._name)
            start = time.monotonic()
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir()
            try:
                build(staging)
                (staging / _RECEIPT).write_text(json.dumps(self._receipt(staging), indent=2))
                shutil.rmtree(self.folder, ignore_errors=True)
                staging.rename(self.folder)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
            log.info("compiled in %.1f s", time.monotonic() - start)
