"""Reads openpilot's log files, damaged ones included."""

import bz2
import io
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import zstandard

from modeld.core.errors import InputError, first_line
from modeld.replay.notes import Notes
from modeld_msgs import MessageError, split_log

MAX_LOG_BYTES = 512 << 20
MAX_MESSAGES = 2_000_000
"""A real segment's log inflates to under 100 MiB, and holds about 100,000 messages."""
_CHUNK_BYTES = 1 << 16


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
        magic = file.peek(4)[:4]
        stream: Any
        if magic == b"\x28\xb5\x2f\xfd":
            stream = zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True)
        else:
            stream = bz2.BZ2File(file) if magic.startswith(b"BZh") else file
        try:
            while data.write(stream.read1(_CHUNK_BYTES)):
                if data.tell() > MAX_LOG_BYTES:
                    raise OverLimit(f"{path} inflates past {MAX_LOG_BYTES >> 20} MiB, the limit for one log; split it")
        except EOFError:
            damage = "it is cut off"
        except (OSError, zstandard.ZstdError) as error:
            damage = first_line(error)
    data.seek(0)
    return data, damage
