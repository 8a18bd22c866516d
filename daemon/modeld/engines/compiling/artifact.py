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
"""A good size for the buffer that `ArtifactReader.stream` is given."""

_SLOTS = 8
_TRAILER = struct.Struct("<Q")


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

    def stream(self, staging: Bytes, start: int = 0, size: int | None = None) -> Iterator[tuple[int, Bytes]]:
        """Weights for any other device, as offsets from `start` and views of `staging`, which threads fill ahead.

        A view is overwritten as soon as the next is asked for, so its upload must have ended by then.
        """
        slots = staging[: staging.size - staging.size % _SLOTS].reshape(_SLOTS, -1)
        size = self.weights_bytes if size is None else size
        offsets = range(0, size, slots.shape[1])

        def read(number: int) -> tuple[int, Bytes]:
            offset = offsets[number]
            self._file.read_into(view := slots[number % _SLOTS, : size - offset], start + offset)
            return offset, view

        with ThreadPoolExecutor(_SLOTS) as pool:
            reads = [pool.submit(read, number) for number in range(len(offsets))[:_SLOTS]]
            for number in range(len(offsets)):
                yield reads[number].result()
                if len(reads) < len(offsets):
                    reads.append(pool.submit(read, len(reads)))
