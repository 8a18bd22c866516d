"""Files that are stored whole or in chunks, as openpilot's forks store them to stay under Git hosts' size limits."""

import ctypes
import glob
import hashlib
import mmap
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from modeld.core.arrays import Bytes
from modeld.util.errors import InputError, ModeldError
from modeld.util.files import edited_text

CHUNK_BYTES = 45 << 20
MANIFEST = ".chunkmanifest"

_PART = re.compile(r"\.(chunkmanifest|chunk\d{2,4}of(\d{2,4})|p(\d\d))$")
_MAX_CHUNKS = 9999
_BLOCK_BYTES = 1 << 20
_MAP_FIXED = 0x10


def whole_name(path: Path) -> Path:
    """The file that a chunk or a manifest stands for."""
    return path.with_name(_PART.sub("", path.name)) if _PART.search(path.name[1:]) else path


def chunk_paths(path: Path, count: int) -> list[Path]:
    return [path.with_name(f"{path.name}.chunk{number:02}of{count:02}") for number in range(1, count + 1)]


def find_parts(path: Path) -> list[Path]:
    """The files that make up `path`. As in openpilot, a manifest counts over a whole file beside it."""
    manifest = path.with_name(path.name + MANIFEST)
    if manifest.is_file():
        parts = chunk_paths(path, _count_in(manifest))
    elif path.exists() or not (parts := _unlisted_parts(path)):
        return [path]
    if missing := [part for part in parts if not part.is_file()]:
        remedy = f"delete {manifest.name} to use the whole file" if path.is_file() else "fetch the model again"
        raise InputError(f"the chunk {missing[0].name} is missing ({len(missing)} of {len(parts)} are); {remedy}")
    return parts


def _count_in(manifest: Path) -> int:
    with manifest.open("rb") as file, suppress(ValueError):
        if 0 < (count := int(edited_text(file.read(64)))) <= _MAX_CHUNKS:
            return count
    raise InputError(f"{manifest.name} does not hold a number of chunks up to {_MAX_CHUNKS}; fetch it again")


def _unlisted_parts(path: Path) -> list[Path]:
    siblings = (part for part in path.parent.glob(f"{glob.escape(path.name)}.*") if whole_name(part) == path)
    matches = [match for part in siblings if (match := _PART.search(part.name))]
    if counts := [int(match[2]) for match in matches if match[2]]:
        return chunk_paths(path, max(counts))
    numbers = [int(match[3]) for match in matches if match[3]]  # StarPilot's form
    return [path.with_name(f"{path.name}.p{n:02}") for n in range(min([*numbers, 1]), max(numbers, default=0) + 1)]


class Identity(NamedTuple):
    """Writing to a file or replacing it changes this. Unlike `modified_ns`, no program can set `changed_ns` back."""

    device: int
    inode: int
    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> Self:
        return cls(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class Joined(ExitStack):
    """Open parts, read as one file. Replacing them on disk does not change what it reads."""

    def __init__(self, parts: Sequence[Path]) -> None:
        super().__init__()
        with ExitStack() as opened:
            if odd := [part for part in parts if part.exists() and not part.is_file()]:
                raise InputError(f"{odd[0].name} is not a plain file; name the model's own file")  # a pipe would block
            self._descriptors = [opened.enter_context(part.open("rb")).fileno() for part in parts]
            self.push(opened.pop_all())
        self.identities = [Identity.of(os.fstat(descriptor)) for descriptor in self._descriptors]
        """Of the parts, when they were opened."""
        self._starts = [0, *accumulate(identity.size for identity in self.identities)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, span: slice) -> bytes:
        start, stop, _ = span.indices(len(self))
        return b"".join(
            os.pread(descriptor, min(stop, end) - max(start, first), max(start - first, 0))
            for descriptor, first, end in self._spans()
            if max(start, first) < min(stop, end)
        )

    def blocks(self, offset: int = 0, size: int | None = None) -> Iterator[bytes]:
        stop = len(self) if size is None else min(offset + size, len(self))
        return (self[start : min(start + _BLOCK_BYTES, stop)] for start in range(offset, stop, _BLOCK_BYTES))

    def read(self) -> bytearray:
        data = bytearray()
        for block in self.blocks():
            data += block
        return data

    def read_into(self, buffer: Bytes, offset: int) -> None:
        """Fills it. Threads may do so side by side."""
        filled = sum(
            os.preadv(descriptor, [buffer.data[max(first - offset, 0) : end - offset]], max(offset - first, 0))
            for descriptor, first, end in self._spans()
            if max(offset, first) < min(offset + buffer.size, end)
        )
        if filled != buffer.size:
            raise ModeldError("a file was cut short while it was being loaded; try again")

    def sha256(self, offset: int = 0, size: int | None = None) -> str:
        digest = hashlib.sha256()
        for block in self.blocks(offset, size):
            digest.update(block)
        return digest.hexdigest()

    def map(self) -> Bytes:
        """All parts side by side, paged in on demand. Each but the last must be whole pages, as our chunks are."""
        whole = np.frombuffer(mmap.mmap(-1, len(self)), np.uint8)
        place = ctypes.CDLL(None, use_errno=True).mmap  # Python's own cannot choose the address
        place.restype = ctypes.c_size_t
        for descriptor, first, end in self._spans():
            address = whole.ctypes.data + first
            how = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED, descriptor, ctypes.c_long(0)
            if place(ctypes.c_size_t(address), ctypes.c_size_t(end - first), *how) != address:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return whole

    def _spans(self) -> Iterator[tuple[int, int, int]]:
        return zip(self._descriptors, self._starts, self._starts[1:], strict=False)
