"""Locks between processes, and writes that outlast a power cut."""

import fcntl
import os
from pathlib import Path
from typing import BinaryIO

from modeld.models.files import replacing


def lock(path: Path, how: int = fcntl.LOCK_EX) -> BinaryIO:
    """Held until the result is closed, or the process ends in any way. With LOCK_NB it may raise BlockingIOError."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file = os.fdopen(os.open(path, os.O_RDONLY | os.O_CREAT, 0o664), "rb")
    try:
        fcntl.flock(file, how)
    except BaseException:
        file.close()
        raise
    return file


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_durably(path: Path, data: bytes) -> None:
    with replacing(path) as staged:
        staged.write_bytes(data)
    sync_folder(path.parent)
