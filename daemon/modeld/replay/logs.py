"""Reads openpilot's log files, damaged ones included."""

import bz2
import io
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import zstandard

from modeld.core.errors import InputError, first_line
from modeld.replay.notes import Notes
from modeld_msgs import MessageError, split_log

MAX_LOG_BYTES = 512 << 20
MAX_MESSAGES = 2_000_000
"""A real segment's log inflates to under 100 MiB, and holds about 100,000 messages."""
_CHUNK_BYTES = 1 << 16
_ZSTD_STEP_BYTES = 1 << 10  # which can inflate to 32 MiB at most


class OverLimit(InputError):
    pass


def read_log(path: Path, notes: Notes) -> Iterator[bytes]:
    """The messages before any damage. Raises `InputError` if there are none."""
    data, damage = _inflate(path)
    count = 0
    try:
        for count, _ in enumerate(split_log(data), 1):
            if count > MAX_MESSAGES:
                raise OverLimit(f"{path} holds over {MAX_MESSAGES:,} messages, the limit for one log; split it")
    except MessageError as error:
        damage = damage or str(error)
    if not count:
        raise InputError(f"{path} is not a usable log: {damage or 'it is empty'}")
    if damage:
        notes.warn(f"{path} is damaged ({damage}); using the {count} messages before that")
    data.seek(0)
    return islice(split_log(data), count)


def _inflate(path: Path) -> tuple[io.BytesIO, str | None]:
    """All that can be decompressed, and why the rest cannot. Names lie, so the content decides the format."""
    data, damage = io.BytesIO(), None
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    with file:
        try:
            for chunk in _chunks(file):
                if data.write(chunk) and data.tell() > MAX_LOG_BYTES:
                    raise OverLimit(f"{path} inflates past {MAX_LOG_BYTES >> 20} MiB, the limit for one log; split it")
        except EOFError:
            damage = "it is cut off"
        except (OSError, zstandard.ZstdError) as error:
            damage = first_line(error)
    data.seek(0)
    return data, damage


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
