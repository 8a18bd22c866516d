"""Notices changes to some of the params."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from inotify_simple import INotify, flags

from modeld.bus.params import Params

_POLL_S, _POLL_BESIDE_INOTIFY_S = 0.1, 1.0
_FINISHED_WRITES = flags.MOVED_TO | flags.MOVED_FROM | flags.CLOSE_WRITE | flags.DELETE


@dataclass(frozen=True)
class Value:
    data: bytes | None = None
    written_ns: int = 0
    """By the wall clock."""
    error: str | None = None
    """Why it could not be read."""

    @property
    def unset(self) -> bool:
        return not self.data and not self.error


class ParamsWatcher:
    """inotify ends a wait early. Polling covers the rest: no inotify left, a folder not yet made, a network disk."""

    def __init__(self, params: Params, keys: Iterable[str]) -> None:
        self._params = params
        self._stamps: dict[str, object] = dict.fromkeys(keys, ())
        self._inotify: INotify | None = None
        self._poll_s = _POLL_S
        with suppress(OSError):
            self._inotify = INotify()

    def changes(self) -> dict[str, Value]:
        """The keys written or removed since the last call, even if with the same bytes. At first, all of them."""
        self._poll_s = _POLL_S
        if self._inotify:
            with suppress(OSError):  # each time, because the folder may be another by now
                self._inotify.add_watch(self._params.folder, _FINISHED_WRITES)
                self._poll_s = _POLL_BESIDE_INOTIFY_S
        return {key: value for key in self._stamps if (value := self._changed(key))}

    def wait(self, timeout_s: float | None = None) -> None:
        """Until there may be changes."""
        timeout_s = self._poll_s if timeout_s is None else timeout_s
        if self._inotify:
            self._inotify.read(round(timeout_s * 1000))
        else:
            time.sleep(timeout_s)

    def close(self) -> None:
        if self._inotify:
            self._inotify.close()

    def _changed(self, key: str) -> Value | None:
        stamp: object
        try:
            status = os.stat(f"{self._params.folder}/{key}")  # noqa: PTH116 - making a path costs more than the call
            if (stamp := (status.st_ino, status.st_ctime_ns, status.st_size)) == self._stamps[key]:
                return None
            value = Value(self._params.get(key), status.st_mtime_ns)
        except (FileNotFoundError, NotADirectoryError):
            stamp, value = None, Value()
        except OSError as error:
            stamp, value = error.errno, Value(error=error.strerror)
        previous, self._stamps[key] = self._stamps[key], stamp
        return value if stamp != previous else None
