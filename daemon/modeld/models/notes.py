"""What a model's files declared when they were last read, so that a start need not import onnx, nor hash them.

A note is sealed with a hash of itself, of the files' identities and of the code that read them. Whatever breaks the
seal only means that the files are read again.
"""

import hashlib
import json
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from modeld.models.chunks import Identity
from modeld.models.contract import Queue, Role
from modeld.models.families import Declared, Port
from modeld.models.opened import Files
from modeld.util.errors import InputError
from modeld.util.files import replacing, source_digest

FORMAT = 1

_PACKAGE = Path(__file__).parents[1]
_MAX_BYTES = 1 << 20
_SECOND_NS = 1_000_000_000
_FINE_TICK_NS, _COARSE_TICK_NS = _SECOND_NS // 10, 3 * _SECOND_NS  # with room to spare: Linux's is 10 ms, FAT's 2 s


def settled(identity: Identity, now_ns: int) -> bool:
    """Whether any write from now on will show. One within the same tick of the file system's clock would not."""
    times_ns = identity.modified_ns, identity.changed_ns
    tick_ns = _FINE_TICK_NS if all(time_ns % _SECOND_NS for time_ns in times_ns) else _COARSE_TICK_NS
    return max(times_ns) + tick_ns < now_ns


class Note:
    """Make it before the files are opened."""

    def __init__(self, home: Path, path: Path) -> None:
        self._path, self._begun_ns, self._unsaved = path, time.time_ns(), ""
        self._file = (
            home / "cache" / "declared" / f"{hashlib.sha256(os.fsencode(path.absolute())).hexdigest()[:16]}.json"
        )

    def recall(self) -> Declared | None:
        with suppress(OSError, InputError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            with self._file.open("rb") as file:
                note = json.loads(file.read(_MAX_BYTES))
            with Files(self._path) as files:
                declared = _decoded(note["declared"], self._path, files)
                if note["format"] == FORMAT and note["seal"] == _seal(note["declared"], files.identities):
                    return declared
        return None

    def take(self, declared: Declared, identities: Sequence[Identity]) -> None:
        """`identities` are from before the files were read, so a write during the reading breaks the seal."""
        if all(settled(identity, self._begun_ns) for identity in identities):
            fields = _encoded(declared)
            self._unsaved = json.dumps({"format": FORMAT, "seal": _seal(fields, identities), "declared": fields})

    def save(self) -> None:
        if self._unsaved:
            with suppress(OSError), replacing(self._file) as staged:  # all goes on without one
                staged.write_text(self._unsaved)


def _seal(fields: dict[str, Any], identities: Sequence[Identity]) -> str:
    reader = source_digest(_PACKAGE / "core", _PACKAGE / "models")
    return hashlib.sha256(json.dumps([fields, identities, reader]).encode()).hexdigest()


def _encoded(declared: Declared) -> dict[str, Any]:
    return vars(declared) | {
        "path": str(declared.path.absolute()),
        "sources": {source.name: source.sha256 for source in declared.sources},
        "heads": {name: (at.start, at.stop) for name, at in declared.heads.items()},
        "operators": sorted(declared.operators),
    }


def _decoded(fields: dict[str, Any], path: Path, files: Files) -> Declared:
    typed: dict[str, Any] = {
        "path": path,
        "sources": tuple(files.source(name, sha256) for name, sha256 in fields["sources"].items()),
        "role": Role(fields["role"]),
        "inputs": {name: Port(tuple(shape), dtype) for name, (shape, dtype) in fields["inputs"].items()},
        "states": {name: queue and Queue(*queue) for name, queue in fields["states"].items()},
        "heads": {name: range(*bounds) for name, bounds in fields["heads"].items()},
        "operators": frozenset(fields["operators"]),
    }
    return Declared(**fields | typed)
