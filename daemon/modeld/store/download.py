"""Git LFS: pointers in a repository give a file's hash, and the batch API gives its address."""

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
_MAX_POINTER_BYTES = 1024  # the specification's limit
_MAX_REPLY_BYTES = 1 << 16
_JSON = dict.fromkeys(("Accept", "Content-Type"), "application/vnd.git-lfs+json")

_Reader = Callable[[str], bytes | None]
"""Gives a file of one folder of a repository, or None if there is none."""


def parse_pointer(name: str, data: bytes) -> Blob:
    version, *lines = data.decode("utf-8-sig", "replace").splitlines() or [""]
    fields = dict(line.partition(" ")[::2] for line in lines)
    pointed = re.fullmatch(r"sha256:([0-9a-f]{64}) ([1-9][0-9]{0,17})", f"{fields.get('oid')} {fields.get('size')}")
    if version != "version https://git-lfs.github.com/spec/v1" or not pointed:
        raise web.WrongContent(f"{name} is not a Git LFS pointer in its repository, so nothing could verify it")
    if int(pointed[2]) > MAX_FILE_BYTES:
        raise web.WrongContent(f"{name} is over the limit of {MAX_FILE_BYTES >> 30} GiB for an ONNX file")
    return Blob(name=name, sha256=pointed[1], size=int(pointed[2]))


def pin(entry: Entry, sources: Sources, task: Operation) -> tuple[str, tuple[File, ...]]:
    """The folder that holds the entry's files at its ref, and the files with their hashes."""

    def read(repository: str, folder: str, name: str) -> bytes | None:
        task.advance("fetching", f"the LFS pointers of {entry.id}")
        try:
            url = fill(repository, ref=entry.ref, path=f"{folder}/{name}") or ""
            return web.read(url, sources.download_timeout, _MAX_POINTER_BYTES)
        except web.WrongContent:
            return b"too long for a pointer"
        except web.AccessDenied:  # if it counted as missing, other files would be pinned in this one's place
            raise
        except web.NotFound:
            return None

    failures: list[ModeldError] = []
    for repository, folder in product(sources.repositories, [entry.folder] if entry.folder else _FOLDERS):
        try:
            if files := _files(entry, partial(read, repository, folder)):
                return folder, files
        except (Unavailable, web.NotFound) as error:
            failures.append(error)
    raise web.best_error([*failures, web.NotFound(f"none of the `repositories` has its ONNX files at {entry.ref}")])


def _files(entry: Entry, read: _Reader) -> tuple[File, ...]:
    if entry.files:
        found = [file if file.pinned else _file(file.name, read) for file in entry.files]
        return tuple(filter(None, found)) if all(found) else ()

    def find(stem: str) -> File | None:
        return _file(f"{'big_' if entry.big else ''}{stem}.onnx", read)

    # In the order of sunnypilot's own build.
    if vision := find("driving_vision"):
        off_policy, names = find("driving_off_policy"), ("driving_policy", "driving_on_policy")
        if policy := next(filter(None, map(find, reversed(names) if off_policy else names)), None):
            return tuple(filter(None, (vision, off_policy, policy)))
    merged = find("supercombo") or find("driving_supercombo")
    return (merged,) if merged else ()


def _file(name: str, read: _Reader) -> File | None:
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


class Link(Document):
    href: str
    header: dict[str, str] = Field(default={})


class _Problem(Document):
    code: int
    message: str = ""


class _Object(Document):
    actions: dict[str, Link] = Field(default={})
    error: _Problem = _Problem(code=404, message="no download was offered")


class _Batch(Document):
    objects: list[_Object] = Field(min_length=1)


def locate(server: str, blob: Blob, timeout_s: float) -> Link:
    """The link soon expires, so each attempt asks for its own."""
    asked = {"operation": "download", "transfers": ["basic"], "objects": [{"oid": blob.sha256, "size": blob.size}]}
    url = f"{server.rstrip('/')}/objects/batch"
    reply = web.read(url, timeout_s, _MAX_REPLY_BYTES, _JSON, json.dumps(asked).encode())
    try:
        found = validated(_Batch, parse_json(reply)).objects[0]
    except InputError as error:
        raise Unavailable(f"{web.redacted(url)} sent a bad reply: {error}") from error
    if "download" not in found.actions:
        code, message = found.error.code, found.error.message[:100]
        raise web.error_for(code, f"{web.redacted(url)} answered {code}: {message}")
    return found.actions["download"]


# Fetches one blob, from whichever sources have it, on top of the bytes that are already there.


_BLOCK_BYTES = 1 << 20


def sha256_of(path: Path, name: str, task: Operation) -> str:
    digest, size = hashlib.sha256(), path.stat().st_size
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
            task.advance("verifying", name, file.tell(), size)
    return digest.hexdigest()


class Download:
    def __init__(self, blob: Blob, ref: str | None, folder: str | None, sources: Sources, task: Operation) -> None:
        self._blob, self._task, self._timeout_s = blob, task, sources.download_timeout
        path = f"{folder}/{blob.name}" if folder else None
        self._mirrors = [
            url for mirror in sources.mirrors if (url := fill(mirror, sha256=blob.sha256, ref=ref, path=path))
        ]
        self._servers = sources.lfs_servers if blob.size else ()  # the batch API wants the size
        self._wrong: dict[str, web.WrongContent] = {}

    def attempt(self, partial: Path) -> None:
        """One round of the sources. If it returns, `partial` has the right hash."""
        partial.touch()
        if self._is_whole(partial):  # its writer was killed at the last moment
            return
        failures: list[ModeldError] = []
        for source in (*self._mirrors, *self._servers):
            if source in self._wrong:  # it would only send the same again
                failures.append(self._wrong[source])
                continue
            try:
                self._task.advance("fetching", self._blob.name, partial.stat().st_size, self._blob.size)
                direct = source in self._mirrors
                self._complete(partial, Link(href=source) if direct else locate(source, self._blob, self._timeout_s))
                return
            except (Unavailable, web.NotFound) as error:
                if isinstance(error, web.WrongContent):
                    self._wrong[source] = error
                failures.append(error)
                self._task.note(web.best_error(failures))
        raise web.best_error(failures)

    def _complete(self, partial: Path, link: Link) -> None:
        if self._blob.size and partial.stat().st_size >= self._blob.size:
            os.truncate(partial, 0)
        while True:
            kept = partial.stat().st_size
            try:
                self._append(partial, link, kept)
                if self._is_whole(partial):
                    return
                os.truncate(partial, 0)
                if not kept:  # otherwise the fault may lie in the bytes that were kept
                    raise web.WrongContent(f"{web.redacted(link.href)} sent a file with the wrong SHA-256")
            except web.WrongContent:
                # Without a size to go by, it may be what was kept that is too long.
                os.truncate(partial, kept if self._blob.size else 0)
                if self._blob.size or not kept:
                    raise

    def _append(self, partial: Path, link: Link, have: int) -> None:
        source, headers = web.redacted(link.href), link.header | ({"Range": f"bytes={have}-"} if have else {})
        with web.request(link.href, self._timeout_s, headers) as reply, partial.open("ab", buffering=0) as file:
            size = self._blob.size or reply.total
            if reply.total not in (None, size) or (size or 0) > MAX_FILE_BYTES:
                raise web.WrongContent(f"{source} has a file of the wrong size, {reply.total} bytes")
            if reply.offset > have:
                raise Unavailable(f"{source} sent another part of the file than was asked for")
            if size and size - have > shutil.disk_usage(partial).free:
                reason = f"no space for {(size - have) / 1e6:.0f} MB more; free some, as with `modeld models prune`"
                raise OSError(errno.ENOSPC, reason, str(partial.parent))
            position = reply.offset
            for piece in reply.body:
                start, position = position, position + len(piece)
                if position > (size or MAX_FILE_BYTES):
                    raise web.WrongContent(
                        f"{source} sent more than the {size or MAX_FILE_BYTES} bytes that the file can have"
                    )
                while have < position:  # a server that ignores Range starts again at 0
                    have += os.write(file.fileno(), piece[have - start :])
                self._task.advance("fetching", self._blob.name, have, size)
        if size and have < size:
            raise Unavailable(f"{source} stopped after {have} of {size} bytes")

    def _is_whole(self, partial: Path) -> bool:
        possible = self._blob.size in (None, partial.stat().st_size)
        return possible and sha256_of(partial, self._blob.name, self._task) == self._blob.sha256
