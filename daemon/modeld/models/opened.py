"""The files of one graph, held open so that what is hashed is what was read."""

from contextlib import ExitStack
from pathlib import Path

from modeld.models.chunks import Identity, Joined, find_parts
from modeld.models.contract import Source
from modeld.util.errors import InputError

_LFS_POINTER = b"version https://git-lfs"


class Files(ExitStack):
    """A graph's file and those of its weights, each opened when it is first asked for."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path, self._opened = path, dict[str, tuple[list[Path], Joined]]()

    def open(self, name: str) -> Joined:
        if name not in self._opened:
            parts = find_parts(self._path) if name == self._path.name else self._weights(name)
            for part in parts:
                with Joined([part]) as file:
                    if opening(file).startswith(_LFS_POINTER):
                        raise InputError(f"{part.name} is a Git LFS pointer; run `git lfs pull` in its checkout")
            self._opened[name] = parts, self.enter_context(Joined(parts))
        return self._opened[name][1]

    def source(self, name: str, sha256: str | None = None) -> Source:
        """It is hashed, unless its hash is given."""
        file = self.open(name)
        return Source(name, tuple(self._opened[name][0]), len(file), sha256 or file.sha256())

    def sources(self) -> tuple[Source, ...]:
        return tuple(map(self.source, self._opened))

    @property
    def identities(self) -> list[Identity]:
        """Of all that have been opened."""
        return [identity for _, file in self._opened.values() for identity in file.identities]

    def _weights(self, name: str) -> list[Path]:
        # Model caches link every file to a folder of blobs, so that folder is the model's too.
        folders = self._path.parent.resolve(), self._path.resolve().parent
        if name.isprintable() and not Path(name).is_absolute() and ".." not in Path(name).parts:
            parts = find_parts(self._path.parent / name)
            if all(any(map(part.resolve().is_relative_to, folders)) for part in parts):
                if not parts[0].exists():
                    raise InputError(f"its weights are in {name}, which is missing; copy that file beside it")
                return parts
        raise InputError(f"its weights are in {name}, outside its folder; save it with its external data beside it")


def opening(file: Joined) -> bytes:
    return file[:256].lstrip(b" \t\r\n\xef\xbb\xbf")
