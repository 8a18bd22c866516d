"""Where artifacts are kept: a folder for each model and device. Any of them may be deleted.

A build goes to a file without a name, so however it ends it leaves nothing. Its accepted bytes are then named by
their hash, beside the previous artifact, and replacing the receipt switches from one to the other.
"""

import fcntl
import hashlib
import json
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

from modeld.engines.artifacts.receipt import Receipt, mismatches
from modeld.models.model_files import CHUNK_BYTES, MANIFEST, ChunkedFile, chunk_paths
from modeld.util.errors import InputError, ModeldError, first_line
from modeld.util.files import replacing
from modeld.util.memory import core_count

RECEIPT = "receipt.json"
_FOLDERS = "*-" + "[0-9a-f]" * 16
_FORMAT_1_FOLDERS = "[0-9a-f]" * 24
_MAX_RECEIPT_BYTES = 1 << 20
_MISMATCHES_SHOWN = 3
_HASHED_BYTES, _MAX_HASHERS = 4 << 20, 16

log = logging.getLogger(__name__)

Build = Callable[[int, Receipt], Receipt]
"""Fills the descriptor, given the previous receipt or an empty one, and returns all of a receipt but `artifact`."""
Building = Callable[[], AbstractContextManager[object]]
"""Entered for as long as a build takes, or the wait for another's."""


class Checked(NamedTuple):
    """An artifact that matches its receipt. It is held open, so what was hashed is what will be read."""

    path: Path
    receipt: Receipt
    file: ChunkedFile


class _Unfit(Exception):
    pass


class Shelf:
    def __init__(self, home: Path, name: str, sha256: str, device: str) -> None:
        self._name = f"{name} for {device}"
        self._folder = home / "cache" / f"{device.lower().replace(':', '')}-{sha256[:16]}"

    def take(
        self, recipe: Receipt, build: Build, demands: Callable[[Receipt], list[str]], building: Building = nullcontext
    ) -> Checked:
        """Builds, once, unless the receipt matches the recipe and `demands` finds nothing to add."""
        try:
            with suppress(_Unfit):
                checked = self._check(recipe, demands)
                log.info("using the cached build of %s", self._name)
                with suppress(OSError), self._lock(wait=False):
                    self._sweep()
                return checked
            with building(), self._lock(wait=True):
                try:
                    return self._check(recipe, demands)  # another process may have built it meanwhile
                except _Unfit as unfit:
                    self._replace(build, str(unfit))
                return self._check(recipe, demands)
        except _Unfit as unfit:
            reason = f"the new build of {self._name} does not fit either: {unfit}"
            raise ModeldError(f"{reason}; if modeld or tinygrad was just upgraded, start again") from None
        except OSError as error:
            reason = f"cannot use the cache in {self._folder.parent}: {first_line(error)}"
            raise ModeldError(f"{reason}; set MODELD_HOME to a writable folder with free space") from error

    def has(self, recipe: Receipt, demands: Callable[[Receipt], list[str]]) -> bool:
        """Whether `take` would not have to build."""
        with suppress(_Unfit, OSError), self._check(recipe, demands).file:
            return True
        return False

    def _check(self, recipe: Receipt, demands: Callable[[Receipt], list[str]]) -> Checked:
        if not (receipt := _read_receipt(self._folder)):
            raise _Unfit("its receipt is missing or damaged" if self._folder.exists() else "")
        try:
            if found := mismatches(receipt, recipe) or demands(receipt):
                raise _Unfit("; ".join(found[:_MISMATCHES_SHOWN]))
            with ExitStack() as stack:
                file = stack.enter_context(ChunkedFile(_parts(self._folder, receipt)))
                stored = {key: receipt["artifact"][key] for key in ("size", "pieces_sha256")}
                if found := mismatches(stored, {"size": len(file)}) or mismatches(stored, _hashed_in_pieces(file)):
                    raise _Unfit(f"the artifact's {found[0]}")
                stack.pop_all()
        except FileNotFoundError as error:
            raise _Unfit(f"{error.filename} is missing") from error
        except (LookupError, TypeError, ValueError, InputError) as error:
            raise _Unfit("its receipt is damaged") from error
        return Checked(self._folder / RECEIPT, receipt, file)

    def _replace(self, build: Build, reason: str) -> None:
        if reason:
            log.warning("not using the cached build of %s: %s", self._name, reason)
        log.info("compiling %s; later starts will use the cache", self._name)
        try:
            with tempfile.TemporaryFile(dir=self._folder.parent) as staged:
                receipt = build(staged.fileno(), _read_receipt(self._folder))
                with ChunkedFile([Path(f"/proc/self/fd/{staged.fileno()}")]) as file:
                    self._publish(file, receipt)
        finally:
            self._sweep()

    def _publish(self, file: ChunkedFile, receipt: Receipt) -> None:
        sha256 = file.sha256()
        chunks = -(-len(file) // CHUNK_BYTES) if receipt["chunked"] else 0
        artifact = {"file": f"{sha256[:16]}.bin", "chunks": chunks, "size": len(file), "sha256": sha256}
        artifact |= _hashed_in_pieces(file)
        receipt, each = {**receipt, "artifact": artifact}, CHUNK_BYTES if chunks else len(file)
        for number, path in enumerate(_parts(self._folder, receipt)):
            with replacing(path) as staged, staged.open("wb") as part:
                part.writelines(file.blocks(number * each, each))
        texts = {f"{artifact['file']}{MANIFEST}": str(chunks)} if chunks else {}
        for name, text in (texts | {RECEIPT: json.dumps(receipt, indent=2) + "\n"}).items():
            with replacing(self._folder / name) as staged:
                staged.write_text(text)

    def _sweep(self) -> None:
        """Removes what no receipt names: replaced artifacts, and what a build that was killed at its very end left."""
        for folder in self._folder.parent.glob(_FORMAT_1_FOLDERS):
            shutil.rmtree(folder, ignore_errors=True)
        for folder in (folder for folder in self._folder.parent.glob(_FOLDERS) if folder.is_dir()):
            named = []
            with suppress(LookupError, TypeError, ValueError):
                receipt = _read_receipt(folder)
                named = [folder / RECEIPT, *_parts(folder, receipt)]
                named += [folder / (receipt["artifact"]["file"] + MANIFEST)] if receipt["artifact"]["chunks"] else []
            with suppress(OSError):
                for path in set(folder.iterdir()) - set(named):
                    path.unlink()
                folder.rmdir()

    @contextmanager
    def _lock(self, *, wait: bool) -> Iterator[None]:
        """One build at a time: each uses every core. The lock is the folder itself, so there is no file to leave."""
        self._folder.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self._folder.parent, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if not wait:
                    raise
                log.info("waiting for another process's build")
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)


def _hashed_in_pieces(file: ChunkedFile) -> dict[str, str]:
    """One core takes up to two seconds over a big artifact. Pieces can be shared among all."""
    with ThreadPoolExecutor(min(core_count(), _MAX_HASHERS)) as pool:
        hashes = pool.map(lambda offset: file.sha256(offset, _HASHED_BYTES), range(0, len(file), _HASHED_BYTES))
        return {"pieces_sha256": hashlib.sha256("".join(hashes).encode()).hexdigest()}


def _read_receipt(folder: Path) -> Receipt:
    try:
        with (folder / RECEIPT).open("rb") as file:
            receipt = json.loads(file.read(_MAX_RECEIPT_BYTES))
    except (FileNotFoundError, ValueError, RecursionError):
        return {}
    return receipt if isinstance(receipt, dict) else {}


def _parts(folder: Path, receipt: Receipt) -> list[Path]:
    name, chunks = receipt["artifact"]["file"], receipt["artifact"]["chunks"]
    if not re.fullmatch(r"[0-9a-f]+\.bin", name) or chunks not in range(10_000):
        raise ValueError(name)
    return chunk_paths(folder / name, chunks) or [folder / name]
