"""Reads openpilot's log files, damaged ones included."""

import bz2
import io
import math
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import zstandard

from modeld.recordings.notes import Notes
from modeld.util.errors import InputError, first_line
from modeld_msgs import MessageError, split_log

MAX_LOG_BYTES = 512 << 20
MAX_MESSAGES = 2_000_000
"""A real segment's log inflates to under 100 MiB, and holds about 100,000 messages."""
_CHUNK_BYTES = 1 << 16
_ZSTD_STEP_BYTES = 1 << 10  # which can inflate to 32 MiB at most


class OverLimit(InputError):
    pass


def read_log(path: Path, notes: Notes) -> Iterator[bytes]:
    """As `stream_log`, but it is held in memory, and so refused past the limits. It raises when it is called."""
    messages = list(islice(stream_log(path, notes, limited=True), MAX_MESSAGES + 1))
    if len(messages) > MAX_MESSAGES:
        raise OverLimit(f"{path} holds over {MAX_MESSAGES:,} messages, the limit for one log; split it")
    return iter(messages)


def stream_log(path: Path, notes: Notes, *, limited: bool = False) -> Iterator[bytes]:
    """The messages before any damage. Raises `InputError` if there are none. The content decides the format."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    count, unparsed = 0, None
    with file:
        inflated = _Inflated(file, path, MAX_LOG_BYTES if limited else math.inf)
        reader = io.BufferedReader(inflated, _CHUNK_BYTES)
        try:
            for message in split_log(reader):
                count += 1
                yield message
        except MessageError as error:
            unparsed = str(error)
            while limited and reader.read(_CHUNK_BYTES):  # the limit holds whatever the rest is
                pass
    damage = inflated.damage or unparsed
    if not count:
        raise InputError(f"{path} is not a usable log: {damage or 'it is empty'}")
    if damage:
        notes.warn(f"{path} is damaged ({damage}); using the {count} messages before that")


class _Inflated(io.RawIOBase):
    """All that can be decompressed. It ends at the first damage."""

    def __init__(self, file: io.BufferedReader, path: Path, limit_bytes: float) -> None:
        self._chunks, self._path, self._left_bytes = filter(None, _chunks(file)), path, limit_bytes
        self._chunk = memoryview(b"")
        self.damage: str | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            self._chunk = self._chunk or memoryview(next(self._chunks, b""))
        except EOFError:
            self.damage = "it is cut off"
        except (OSError, zstandard.ZstdError) as error:
            self.damage = first_line(error)
        size = min(len(buffer), len(self._chunk))
        buffer[:size], self._chunk = self._chunk[:size], self._chunk[size:]
        self._left_bytes -= size
        if self._left_bytes < 0:
            raise OverLimit(f"{self._path} inflates past {MAX_LOG_BYTES >> 20} MiB, the limit for one log; split it")
        return size


def _chunks(file: io.BufferedReader) -> Iterator[bytes]:
    """Raises `EOFError` if the compressed stream is unfinished."""
    magic = file.peek(4)[:4]
    if magic != b"\x28\xb5\x2f\xfd":
        stream = bz2.BZ2File(file) if magic.startswith(b"BZh") else file
        yield from iter(lambda: stream.read1(_CHUNK_BYTES), b"")
        return
    # zstandard's own stream reader takes a cut for the end.
    frame, left = None, b""
    while compressed := left or file.read(_ZSTD_STEP_BYTES):
        frame = frame or zstandard.ZstdDecompressor().decompressobj()
        yield frame.decompress(compressed)
        frame, left = (None, frame.unused_data) if frame.eof else (frame, b"")
    if frame:
        raise EOFError
