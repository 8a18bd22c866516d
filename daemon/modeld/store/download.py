"""Downloads a model's files.

`pin` reads their hashes from the Git LFS pointers in a repository. `Download` then fetches each blob by its hash, from
a mirror or through the LFS batch API, and resumes a partial file.
"""

import errno
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

from pydantic import Field

from modeld.store import web
from modeld.store.entry import MAX_FILE_BYTES, Blob, Entry, File
from modeld.store.operation import Operation, Unavailable
from modeld.store.sources import Sources, fill
from modeld.util.documents import Document, parse_json, validated
from modeld.util.errors import InputError, ModeldError

_FOLDERS = ("selfdrive/modeld/models", "openpilot/selfdrive/modeld/models")
_BLOCK_BYTES = 1 << 20
_MAX_POINTER_BYTES = 1024  # the specification's limit
_MAX_REPLY_BYTES = 1 << 16
_JSON = dict.fromkeys(("Accept", "Content-Type"), "application/vnd.git-lfs+json")

_Reader = Callable[[str], bytes | None]
"""Returns a file from one folder of a repository, or None if it is missing."""


def parse_pointer(name: str, data: bytes) -> Blob:
    version, *lines = data.decode("utf-8-sig", "replace").splitlines() or [""]
    fields = dict(line.partition(" ")[::2] for line in lines)
    pointed = re.fullmatch(r"sha256:([0-9a-f]{64}) ([1-9][0-9]{0,17})", f"{fields.get('oid')} {fields.get('size')}")
    if version != "version https://git-lfs.github.com/spec/v1" or not pointed:
        raise web.WrongContent(f"{name} is not a Git LFS pointer in its repository, so nothing could verify it")
    if int(pointed[2]) > MAX_FILE_BYTES:
        raise web.WrongContent(f"{name} is over the limit of {MAX_FILE_BYTES >> 30} GiB for an ONNX file")
    return Blob(name=name, sha256=pointed[1], size=int(pointed[2]))


def pin(entry: Entry, sources: Sources, operation: Operation) -> tuple[str, tuple[File, ...]]:
    """Returns the folder that has the entry's files at its ref, and the files with their hashes."""

    def read(repository: str, folder: str, name: str) -> bytes | None:
        operation.advance("fetching", f"the LFS pointers of {entry.id}")
        try:
            url = fill(repository, ref=entry.ref, path=f"{folder}/{name}") or ""
            return web.read(url, sources.download_timeout, _MAX_POINTER_BYTES)
        except web.WrongContent:
            return b"too long for a pointer"
        except web.AccessDenied:  # if it counted as missing, other files would be pinned instead
            raise
        except web.NotFound:
            return None

    failures: list[ModeldError] = []
    for repository, folder in product(sources.repositories, [entry.folder] if entry.folder else _FOLDERS):
        try:
            if files := _find_files(entry, partial(read, repository, folder)):
                return folder, files
        except (Unavailable, web.NotFound) as error:
            failures.append(error)
    raise web.best_error([*failures, web.NotFound(f"none of the `repositories` has its ONNX files at {entry.ref}")])


def _find_files(entry: Entry, read: _Reader) -> tuple[File, ...]:
    if entry.files:
        found = [file if file.pinned else _find_file(file.name, read) for file in entry.files]
        return tuple(filter(None, found)) if all(found) else ()

    def find(stem: str) -> File | None:
        return _find_file(f"{'big_' if entry.big else ''}{stem}.onnx", read)

    # In the order of sunnypilot's own build.
    if vision := find("driving_vision"):
        off_policy, names = find("driving_off_policy"), ("driving_policy", "driving_on_policy")
        if policy := next(filter(None, map(find, reversed(names) if off_policy else names)), None):
            return tuple(filter(None, (vision, off_policy, policy)))
    merged = find("supercombo") or find("driving_supercombo")
    return (merged,) if merged else ()


def _find_file(name: str, read: _Reader) -> File | None:
    if (pointer := read(name)) is not None:
        return File(**parse_pointer(name, pointer).model_dump())
    if (manifest := read(f"{name}.chunkmanifest")) is None:
        return None
    count = int(manifest) if re.fullmatch(rb"\s*\d{1,2}\s*", manifest) else 0
    chunks = []
    for chunk in (f"{name}.chunk{number:02}of{count:02}" for number in range(1, count + 1)):
        if (pointer := read(chunk)) is None:
            raise web.WrongContent(f"{chunk} is missing from its repository")
        if pointer:  # the count can be an over-estimate, which leaves empty chunks
            chunks.append(parse_pointer(chunk, pointer))
    if not 0 < (size := sum(chunk.size or 0 for chunk in chunks)) <= MAX_FILE_BYTES:
        raise web.WrongContent(f"{name}.chunkmanifest does not describe a file of at most {MAX_FILE_BYTES >> 30} GiB")
    return File(name=name, size=size, chunks=tuple(chunks))


class _Link(Document):
    href: str
    header: dict[str, str] = Field(default={})


class _BatchError(Document):
    code: int
    message: str = ""


class _BatchObject(Document):
    actions: dict[str, _Link] = Field(default={})
    error: _BatchError = _BatchError(code=404, message="no download was offered")


class _BatchResponse(Document):
    objects: list[_BatchObject] = Field(min_length=1)


def _batch_link(server: str, blob: Blob, timeout_s: float) -> _Link:
    """Asks the batch API for a download link. Links expire soon, so each attempt gets a new one."""
    request = {"operation": "download", "transfers": ["basic"], "objects": [{"oid": blob.sha256, "size": blob.size}]}
    url = f"{server.rstrip('/')}/objects/batch"
    reply = web.read(url, timeout_s, _MAX_REPLY_BYTES, _JSON, json.dumps(request).encode())
    try:
        found = validated(_BatchResponse, parse_json(reply)).objects[0]
    except InputError as error:
        raise Unavailable(f"{web.redacted(url)} sent a bad reply: {error}") from error
    if "download" not in found.actions:
        code, message = found.error.code, found.error.message[:100]
        raise web.error_for(code, f"{web.redacted(url)} answered {code}: {message}")
    return found.actions["download"]


def sha256_of(path: Path, name: str, operation: Operation) -> str:
    digest, size = hashlib.sha256(), path.stat().st_size
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
            operation.advance("verifying", name, file.tell(), size)
    return digest.hexdigest()


class Download:
    def __init__(self, blob: Blob, ref: str | None, folder: str | None, sources: Sources, operation: Operation) -> None:
        self._blob, self._operation, self._timeout_s = blob, operation, sources.download_timeout
        path = f"{folder}/{blob.name}" if folder else None
        urls = (fill(mirror, sha256=blob.sha256, ref=ref, path=path) for mirror in sources.mirrors)
        self._mirrors = [url for url in urls if url]
        self._servers = sources.lfs_servers if blob.size else ()  # the batch API wants the size
        self._wrong: dict[str, web.WrongContent] = {}

    def attempt(self, partial: Path) -> None:
        """Tries each source once. If it returns, `partial` has the right hash."""
        partial.touch()
        if self._is_complete(partial):  # an earlier download was killed just before it finished
            return
        failures: list[ModeldError] = []
        for source in (*self._mirrors, *self._servers):
            if source in self._wrong:  # it would only send the same again
                failures.append(self._wrong[source])
                continue
            try:
                self._operation.advance("fetching", self._blob.name, partial.stat().st_size, self._blob.size)
                if source in self._mirrors:
                    self._resume(partial, _Link(href=source))
                else:
                    self._resume(partial, _batch_link(source, self._blob, self._timeout_s))
                return
            except (Unavailable, web.NotFound) as error:
                if isinstance(error, web.WrongContent):
                    self._wrong[source] = error
                failures.append(error)
                self._operation.note(web.best_error(failures))
        raise web.best_error(failures)

    def _resume(self, partial: Path, link: _Link) -> None:
        if self._blob.size and partial.stat().st_size >= self._blob.size:
            os.truncate(partial, 0)
        while True:
            kept = partial.stat().st_size
            try:
                self._append(partial, link, kept)
                if self._is_complete(partial):
                    return
                os.truncate(partial, 0)
                if not kept:  # otherwise the resumed bytes may be the wrong ones
                    raise web.WrongContent(f"{web.redacted(link.href)} sent a file with the wrong SHA-256")
            except web.WrongContent:
                # If the size is unknown, the resumed bytes may be what is too long.
                os.truncate(partial, kept if self._blob.size else 0)
                if self._blob.size or not kept:
                    raise

    def _append(self, partial: Path, link: _Link, have: int) -> None:
        source, headers = web.redacted(link.href), link.header | ({"Range": f"bytes={have}-"} if have else {})
        with web.request(link.href, self._timeout_s, headers) as response, partial.open("ab", buffering=0) as file:
            size = self._blob.size or response.total
            if response.total not in (None, size) or (size or 0) > MAX_FILE_BYTES:
                raise web.WrongContent(f"{source} has a file of the wrong size, {response.total} bytes")
            if response.offset > have:
                raise Unavailable(f"{source} sent another part of the file than was asked for")
            if size and size - have > shutil.disk_usage(partial).free:
                reason = f"no space for {(size - have) / 1e6:.0f} MB more; free some, as with `modeld models prune`"
                raise OSError(errno.ENOSPC, reason, str(partial.parent))
            position = response.offset
            for block in response.body:
                start, position = position, position + len(block)
                if position > (limit := size or MAX_FILE_BYTES):
                    raise web.WrongContent(f"{source} sent more than the {limit} bytes that the file can have")
                while have < position:  # a server that ignores Range starts again at 0
                    have += os.write(file.fileno(), block[have - start :])
                self._operation.advance("fetching", self._blob.name, have, size)
        if size and have < size:
            raise Unavailable(f"{source} stopped after {have} of {size} bytes")

    def _is_complete(self, partial: Path) -> bool:
        possible = self._blob.size in (None, partial.stat().st_size)
        return possible and sha256_of(partial, self._blob.name, self._operation) == self._blob.sha256
