"""msgq's files. Its library resizes any file that it opens and trusts what it finds, so they are looked at first."""

import importlib
import os
import secrets
import struct
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from modeld.util.errors import InputError, ModeldError, first_line

_MEMORY = "/dev/shm"
_HEAD = struct.Struct("<8xI4xI4x")
"""Of the header: the offset in the write position, and the thread in the writer's id."""
_FIXED_HEADER_BYTES = _BYTES_PER_READER = 24
_GRAIN = 1024
"""openpilot's rings are multiples of this, and its headers are shorter, so a file's size tells its layout."""
_SMALL_RING, _BIG_RING = 256_000, 10 << 20


@dataclass(frozen=True)
class Library:
    """Whichever `msgq` is importable, and what it does to files. That differs between releases, so it is tried out."""

    module: Any
    stem: str
    """A queue's path, but for its name."""
    header_bytes: int
    default_ring: int
    resizable: bool
    """Before December 2025, every ring had the default size."""

    @classmethod
    def find(cls, *, tidy: bool = False) -> Self:
        """With `tidy`, a folder that the probe needed is removed again."""
        try:
            module = importlib.import_module("msgq")
            resizable = "segment_size" in module.pub_sock.__code__.co_varnames
        except (ImportError, AttributeError) as error:
            remedy = "install modeld's msgq-ipc extra, or put a built openpilot checkout on PYTHONPATH"
            raise InputError(f"--transport msgq needs comma's msgq ({first_line(error)}); {remedy}") from error
        prefix = os.environ.get("OPENPILOT_PREFIX")
        stems = [f"{_MEMORY}/{mark}{'' if prefix is None else f'{prefix}/'}" for mark in ("msgq_", "")]
        name = f"modeld_probe_{secrets.token_hex(4)}"
        folder = Path(stems[not resizable] + name).parent
        tidy = tidy and not folder.exists()
        try:
            folder.mkdir(exist_ok=True)
            module.pub_sock(name)
        except (OSError, module.IpcError) as error:
            raise ModeldError(f"cannot make msgq's files: {first_line(error)}; check OPENPILOT_PREFIX") from error
        for stem in stems:
            if (probe := Path(stem + name)).exists():
                size = probe.stat().st_size
                probe.unlink()
                if tidy:
                    with suppress(OSError):
                        folder.rmdir()
                return cls(module, stem, size % _GRAIN, size - size % _GRAIN, resizable)
        raise InputError(f"{module.__file__} keeps no queues in {_MEMORY}; unset ZMQ, or use --transport zmq")

    def ring_bytes(self, name: str, file_bytes: int) -> int:
        """The size to open a queue with: the one that it has, or else the one that openpilot gives it."""
        if not file_bytes:
            if not self.resizable or name.startswith("visionipc_"):
                return self.default_ring
            return _BIG_RING if name in ("modelV2", "modelManagerSP") or name.endswith("EncodeData") else _SMALL_RING

        remedy = "put that peer's own msgq first on PYTHONPATH, or delete the file if it is left over"
        theirs, ours = _readers(file_bytes % _GRAIN), _readers(self.header_bytes)
        if theirs and theirs != ours:
            raise InputError(f"{self.stem}{name} is laid out for {theirs} readers, and our msgq for {ours}; {remedy}")
        ring = file_bytes - self.header_bytes
        if not (_GRAIN <= ring < 2**31 if self.resizable else ring == self.default_ring):
            raise InputError(f"{self.stem}{name} has {file_bytes} bytes, which our msgq cannot share; {remedy}")
        return ring


def _readers(header_bytes: int) -> int | None:
    count, rest = divmod(header_bytes - _FIXED_HEADER_BYTES, _BYTES_PER_READER)
    return count if count > 0 and not rest else None


def live_writer(path: Path, descriptor: int) -> int | None:
    """The thread that publishes there. A header goes on naming one that has ended, whose id may have been reused."""
    thread = _head(descriptor)[1]
    try:
        return thread if f" {path.resolve()}\n" in Path(f"/proc/{thread}/maps").read_text(errors="replace") else None
    except PermissionError:  # another user's, so there is no telling
        return thread
    except OSError:
        return None


def rewind_if_outside(descriptor: int, ring_bytes: int) -> None:
    """A peer that shrinks a file leaves the write position where it was."""
    if _head(descriptor)[0] + 8 > ring_bytes:
        os.pwrite(descriptor, bytes(8), 8)


def _head(descriptor: int) -> tuple[int, ...]:
    return _HEAD.unpack(os.pread(descriptor, _HEAD.size, 0).ljust(_HEAD.size, b"\0"))
