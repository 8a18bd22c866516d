"""Fetches one blob, from whichever sources have it, on top of the bytes that are already there."""

import errno
import hashlib
import os
import shutil
from pathlib import Path

from modeld.store import lfs, web
from modeld.store.entry import MAX_FILE_BYTES, Blob
from modeld.store.sources import Sources, fill
from modeld.store.task import Task, Unavailable
from modeld.util.errors import ModeldError

_BLOCK_BYTES = 1 << 20


def sha256_of(path: Path, name: str, task: Task) -> str:
    digest, size = hashlib.sha256(), path.stat().st_size
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
            task.advance("verifying", name, file.tell(), size)
    return digest.hexdigest()


class Download:
    def __init__(self, blob: Blob, ref: str | None, folder: str | None, sources: Sources, task: Task) -> None:
        self._blob, self._task, self._timeout_s = blob, task, sources.download_timeout
        path = f"{folder}/{blob.name}" if folder else None
        self._mirrors = [
            url for mirror in sources.mirrors if (url := fill(mirror, sha256=blob.sha256, ref=ref, path=path))
        ]
        self._servers = sources.lfs_servers if blob.size else ()  # the batch API wants the size
        self._wrong: dict[str, web.Wrong] = {}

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
                self._complete(
                    partial, lfs.Link(href=source) if direct else lfs.locate(source, self._blob, self._timeout_s)
                )
                return
            except (Unavailable, web.Absent) as error:
                if isinstance(error, web.Wrong):
                    self._wrong[source] = error
                failures.append(error)
                self._task.note(web.verdict(failures))
        raise web.verdict(failures)

    def _complete(self, partial: Path, link: lfs.Link) -> None:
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
                    raise web.Wrong(f"{web.shown(link.href)} sent a file with the wrong SHA-256")
            except web.Wrong:
                # Without a size to go by, it may be what was kept that is too long.
                os.truncate(partial, kept if self._blob.size else 0)
                if self._blob.size or not kept:
                    raise

    def _append(self, partial: Path, link: lfs.Link, have: int) -> None:
        source, headers = web.shown(link.href), link.header | ({"Range": f"bytes={have}-"} if have else {})
        with web.request(link.href, self._timeout_s, headers) as reply, partial.open("ab", buffering=0) as file:
            size = self._blob.size or reply.total
            if reply.total not in (None, size) or (size or 0) > MAX_FILE_BYTES:
                raise web.Wrong(f"{source} has a file of the wrong size, {reply.total} bytes")
            if reply.offset > have:
                raise Unavailable(f"{source} sent another part of the file than was asked for")
            if size and size - have > shutil.disk_usage(partial).free:
                reason = f"no space for {(size - have) / 1e6:.0f} MB more; free some, as with `modeld models prune`"
                raise OSError(errno.ENOSPC, reason, str(partial.parent))
            position = reply.offset
            for piece in reply.body:
                start, position = position, position + len(piece)
                if position > (size or MAX_FILE_BYTES):
                    raise web.Wrong(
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
