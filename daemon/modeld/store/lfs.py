"""Git LFS: pointers in a repository give a file's hash, and the batch API gives its address."""

import json
import re
from collections.abc import Callable
from functools import partial
from itertools import product

from pydantic import Field

from modeld.store import web
from modeld.store.documents import Document, parse_json, validated
from modeld.store.entry import MAX_FILE_BYTES, Blob, Entry, File
from modeld.store.sources import Sources, fill
from modeld.store.task import Task, Unavailable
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
        raise web.Wrong(f"{name} is not a Git LFS pointer in its repository, so nothing could verify it")
    if int(pointed[2]) > MAX_FILE_BYTES:
        raise web.Wrong(f"{name} is over the limit of {MAX_FILE_BYTES >> 30} GiB for an ONNX file")
    return Blob(name=name, sha256=pointed[1], size=int(pointed[2]))


def pin(entry: Entry, sources: Sources, task: Task) -> tuple[str, tuple[File, ...]]:
    """The folder that holds the entry's files at its ref, and the files with their hashes."""

    def read(repository: str, folder: str, name: str) -> bytes | None:
        task.advance("fetching", f"the LFS pointers of {entry.id}")
        try:
            url = fill(repository, ref=entry.ref, path=f"{folder}/{name}") or ""
            return web.read(url, sources.download_timeout, _MAX_POINTER_BYTES)
        except web.Wrong:
            return b"too long for a pointer"
        except web.Denied:  # if it counted as missing, other files would be pinned in this one's place
            raise
        except web.Absent:
            return None

    failures: list[ModeldError] = []
    for repository, folder in product(sources.repositories, [entry.folder] if entry.folder else _FOLDERS):
        try:
            if files := _files(entry, partial(read, repository, folder)):
                return folder, files
        except (Unavailable, web.Absent) as error:
            failures.append(error)
    raise web.verdict([*failures, web.Absent(f"none of the `repositories` has its ONNX files at {entry.ref}")])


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
            raise web.Wrong(f"{chunk} is missing from its repository")
        if pointer:  # the count can be an over-estimate, which leaves empty chunks
            chunks.append(parse_pointer(chunk, pointer))
    if not 0 < (size := sum(chunk.size or 0 for chunk in chunks)) <= MAX_FILE_BYTES:
        raise web.Wrong(f"{name}.chunkmanifest does not describe a file of at most {MAX_FILE_BYTES >> 30} GiB")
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
        raise Unavailable(f"{web.shown(url)} sent a bad reply: {error}") from error
    if "download" not in found.actions:
        code, message = found.error.code, found.error.message[:100]
        raise web.error_for(code, f"{web.shown(url)} answered {code}: {message}")
    return found.actions["download"]
