"""An artifact's bytes: the weights, then the program, then where the program starts."""

import functools
import struct
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO

from numpy.typing import NDArray

from modeld.core.arrays import Bytes
from modeld.models.model_files import ChunkedFile

ALIGNMENT = 256
STAGING_BYTES = 32 << 20
"""What `ArtifactReader.staged` should be given."""

_SLOTS = 8
_TRAILER = struct.Struct("<Q")
_PIECE_BYTES = 8 << 20


class ArtifactWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def add(self, weights: NDArray[Any]) -> int:
        """Returns their offset."""
        offset = self._file.tell()
        self._file.write(weights.data)
        self._file.write(bytes(-weights.nbytes % ALIGNMENT))
        return offset

    def finish(self, program: bytes) -> None:
        self._file.write(program + _TRAILER.pack(self._file.tell()))
        self._file.flush()


class ArtifactReader:
    def __init__(self, file: ChunkedFile) -> None:
        self._file = file
        self.weights_bytes: int = _TRAILER.unpack(file[-_TRAILER.size :])[0]
        self.program = file[self.weights_bytes : -_TRAILER.size]

    @functools.cached_property
    def mapped(self) -> Bytes:
        """For a device that reads the host's memory."""
        return self._file.map()

    def pieces(self, offset: int, size: int) -> Iterator[tuple[int, bytes]]:
        """For one that does not: the weights pass through the host a little at a time."""
        for start in range(0, size, _PIECE_BYTES):
            yield start, self._file[offset + start : offset + min(start + _PIECE_BYTES, size)]

    def staged(self, staging: Bytes) -> Iterator[tuple[int, Bytes]]:
        """All the weights, as offsets and views of `staging`, which threads fill ahead. It may be pinned memory.

        A view is overwritten as soon as the next is asked for, so its upload must have ended by then.
        """
        slots = staging[: staging.size - staging.size % _SLOTS].reshape(_SLOTS, -1)
        offsets = range(0, self.weights_bytes, slots.shape[1])

        def read(number: int) -> tuple[int, Bytes]:
            offset = offsets[number]
            self._file.read_into(view := slots[number % _SLOTS, : self.weights_bytes - offset], offset)
            return offset, view

        with ThreadPoolExecutor(_SLOTS) as pool:
            reads = [pool.submit(read, number) for number in range(len(offsets))[:_SLOTS]]
            for number in range(len(offsets)):
                yield reads[number].result()
                if len(reads) < len(offsets):
                    reads.append(pool.submit(read, len(reads)))
