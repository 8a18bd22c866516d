"""msgq's files. Its library resizes any file that it opens and trusts what it finds, so they are looked at first."""

import ctypes
import importlib
import logging
import math
import os
import secrets
import signal
import struct
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import zmq

from modeld.util.errors import InputError, ModeldError, first_line

_MEMORY = "/dev/shm"
_HEAD = struct.Struct("<8xI4xI4x")
"""Of the header: the offset in the write position, and the thread in the writer's id."""
_FIXED_HEADER_BYTES = _BYTES_PER_READER = 24
_GRAIN = 1024
"""openpilot's rings are multiples of this, and its headers are shorter, so a file's size tells its layout."""
_SMALL_RING, _BIG_RING = 256_000, 10 << 20


@dataclass(frozen=True)
class MsgqLibrary:
    """Whichever `msgq` is importable, and what it does to files. That differs between releases, so it is tried out."""

    module: Any
    stem: str
    """A queue's path, but for its name."""
    header_bytes: int
    default_ring: int
    resizable: bool
    """Before December 2025, every ring had the default size."""

    @classmethod
    def find(cls, *, tidy: bool = False) -> Self:
        """With `tidy`, a folder that the probe needed is removed again."""
        try:
            module = importlib.import_module("msgq")
            resizable = "segment_size" in module.pub_sock.__code__.co_varnames
        except (ImportError, AttributeError) as error:
            remedy = "install modeld's msgq-ipc extra, or put a built openpilot checkout on PYTHONPATH"
            raise InputError(f"--transport msgq needs comma's msgq ({first_line(error)}); {remedy}") from error
        prefix = os.environ.get("OPENPILOT_PREFIX")
        stems = [f"{_MEMORY}/{mark}{'' if prefix is None else f'{prefix}/'}" for mark in ("msgq_", "")]
        name = f"modeld_probe_{secrets.token_hex(4)}"
        folder = Path(stems[not resizable] + name).parent
        tidy = tidy and not folder.exists()
        try:
            folder.mkdir(exist_ok=True)
            module.pub_sock(name)
        except (OSError, module.IpcError) as error:
            raise ModeldError(f"cannot make msgq's files: {first_line(error)}; check OPENPILOT_PREFIX") from error
        for stem in stems:
            if (probe := Path(stem + name)).exists():
                size = probe.stat().st_size
                probe.unlink()
                if tidy:
                    with suppress(OSError):
                        folder.rmdir()
                return cls(module, stem, size % _GRAIN, size - size % _GRAIN, resizable)
        raise InputError(f"{module.__file__} keeps no queues in {_MEMORY}; unset ZMQ, or use --transport zmq")

    def ring_bytes(self, name: str, file_bytes: int) -> int:
        """The size to open a queue with: the one that it has, or else the one that openpilot gives it."""
        if not file_bytes:
            if not self.resizable or name.startswith("visionipc_"):
                return self.default_ring
            return _BIG_RING if name in ("modelV2", "modelManagerSP") or name.endswith("EncodeData") else _SMALL_RING

        remedy = "put that peer's own msgq first on PYTHONPATH, or delete the file if it is left over"
        theirs, ours = _readers(file_bytes % _GRAIN), _readers(self.header_bytes)
        if theirs and theirs != ours:
            raise InputError(f"{self.stem}{name} is laid out for {theirs} readers, and our msgq for {ours}; {remedy}")
        ring = file_bytes - self.header_bytes
        if not (_GRAIN <= ring < 2**31 if self.resizable else ring == self.default_ring):
            raise InputError(f"{self.stem}{name} has {file_bytes} bytes, which our msgq cannot share; {remedy}")
        return ring


def _readers(header_bytes: int) -> int | None:
    count, rest = divmod(header_bytes - _FIXED_HEADER_BYTES, _BYTES_PER_READER)
    return count if count > 0 and not rest else None


def live_writer(path: Path, descriptor: int) -> int | None:
    """The thread that publishes there. A header goes on naming one that has ended, whose id may have been reused."""
    thread = _head(descriptor)[1]
    try:
        return thread if f" {path.resolve()}\n" in Path(f"/proc/{thread}/maps").read_text(errors="replace") else None
    except PermissionError:  # another user's, so there is no telling
        return thread
    except OSError:
        return None


def rewind_if_outside(descriptor: int, ring_bytes: int) -> None:
    """A peer that shrinks a file leaves the write position where it was."""
    if _head(descriptor)[0] + 8 > ring_bytes:
        os.pwrite(descriptor, bytes(8), 8)


def _head(descriptor: int) -> tuple[int, ...]:
    return _HEAD.unpack(os.pread(descriptor, _HEAD.size, 0).ljust(_HEAD.size, b"\0"))


# msgq, openpilot's shared-memory bus, behind as much of ZeroMQ's interface as we use.


_LOOK_AGAIN_MS = 100
"""A publisher that starts strikes off its readers without a word. They sign up again when they next look."""
_RECORD_BYTES = 16  # a message's length and padding
_SIGSET_WORDS, _SIGINFO_BYTES = 16, 128

log = logging.getLogger(__name__)


class MsgqContext:
    """One thread's queues.

    A publisher wakes a reader with SIGUSR2. Here that signal is blocked and read from a descriptor, so that it
    interrupts nothing, cannot slip in just before a wait, and can be waited for beside other descriptors.
    """

    def __init__(self, *, listen_only: bool = False) -> None:
        self.library, self.listen_only = MsgqLibrary.find(tidy=listen_only), listen_only
        self.thread = threading.get_ident()
        self._queues: list[MsgqSocket] = []
        self._blocked_before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
        signals = (ctypes.c_uint64 * _SIGSET_WORDS)(1 << signal.SIGUSR2 - 1)
        self.bell: int = ctypes.CDLL(None, use_errno=True).signalfd(-1, signals, os.O_NONBLOCK | os.O_CLOEXEC)
        if self.bell < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def publisher(self, name: str) -> "MsgqSocket":
        self._queues.append(MsgqSocket(self, name, writes=True))
        return self._queues[-1]

    def subscriber(self, name: str, *, latest_only: bool) -> "MsgqSocket":
        self._queues.append(MsgqSocket(self, name, latest_only=latest_only))
        return self._queues[-1]

    def publisher_of(self, name: str) -> int | None:
        """The process that publishes there, found without touching the queue."""
        with suppress(FileNotFoundError), (path := Path(self.library.stem + name)).open("rb") as file:
            return live_writer(path, file.fileno())
        return None

    def poller(self) -> "MsgqPoller":
        return MsgqPoller(self)

    def close(self) -> None:
        for queue in self._queues:
            queue.close()
        os.close(self.bell)
        if signal.SIGUSR2 not in self._blocked_before:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR2])


class MsgqSocket:
    """One end of a queue. Any peer can resize or delete the file, which is fatal to touch then, so each use looks."""

    def __init__(self, owner: MsgqContext, name: str, *, writes: bool = False, latest_only: bool = False) -> None:
        self._owner, self._library, self._name = owner, owner.library, name
        self._writes, self._latest_only = writes, latest_only
        self._path = Path(self._library.stem + name)
        self._socket: Any = None
        self._file = -1
        self._waiting: bytes | None = None
        self._warned = False
        self._open()

    def send(self, data: bytes | bytearray) -> None:
        # A ring that is smaller than its file harms nobody, and opening anew would strike off the readers.
        if (file := os.fstat(self._file)).st_size < self._file_bytes or not file.st_nlink:
            self._open()
        limit = self._ring_bytes // 3 - _RECORD_BYTES
        if not 0 < len(data) <= limit:  # the library would abort
            if not self._warned:
                log.warning("dropping a message of %d bytes: %s takes 1 to %d", len(data), self._path, limit)
            self._warned = True
            return
        try:
            self._socket.send(bytes(data))
        except self._library.module.MultiplePublishersError as error:
            raise ModeldError(f"another process has taken over {self._name} on msgq; run only one of us") from error

    def recv(self, flags: int = zmq.NOBLOCK) -> bytes:
        """Never waits: inside the library, no signal handler would run."""
        data, self._waiting = self._waiting, None
        if data is None or self._latest_only:
            data = self._read() or data
        if data is None:
            raise zmq.Again
        return data

    def poll(self, timeout: int | None = None, flags: int = zmq.POLLIN) -> int:
        (poller := self._owner.poller()).register(self, flags)
        return flags if poller.poll(timeout) else 0

    def ready(self) -> bool:
        self._waiting = self._waiting or self._read()
        return self._waiting is not None

    def close(self) -> None:
        self._socket = None  # which unmaps the ring
        if self._file >= 0:
            os.close(self._file)
            self._file = -1

    def _read(self) -> bytes | None:
        if self._file < 0 or (file := os.fstat(self._file)).st_size != self._file_bytes or not file.st_nlink:
            self._open()
        data: bytes | None = self._socket and self._socket.receive(True)
        return data

    def _open(self) -> None:
        self.close()
        library = self._library
        if self._owner.listen_only and not self._path.exists():
            return
        try:
            self._path.parent.mkdir(exist_ok=True)
            self._file = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o664)
            self._ring_bytes = library.ring_bytes(self._name, os.fstat(self._file).st_size)
            self._file_bytes = self._ring_bytes + library.header_bytes
            size = {"segment_size": self._ring_bytes} if library.resizable else {}
            if not self._writes:
                self._socket = library.module.sub_sock(self._name, conflate=self._latest_only, **size)
            elif thread := live_writer(self._path, self._file):  # the library would let us win
                raise ModeldError(
                    f"process {thread} already publishes {self._name} on msgq; stop it, or set another OPENPILOT_PREFIX"
                )
            else:
                rewind_if_outside(self._file, self._ring_bytes)
                self._socket = library.module.pub_sock(self._name, **size)
        except (OSError, library.module.IpcError) as error:
            cause = getattr(error, "strerror", error)
            raise ModeldError(f"cannot open {self._path}: {cause}; run as the user that openpilot runs as") from error
        finally:
            if self._socket is None:
                self.close()


class MsgqPoller(zmq.Poller):
    def __init__(self, owner: MsgqContext) -> None:
        super().__init__()
        self._owner = owner

    def poll(self, timeout: int | None = None) -> list[tuple[Any, int]]:
        bell = self._owner.bell
        if threading.get_ident() != self._owner.thread:
            raise RuntimeError("msgq wakes only the thread that subscribed")
        queues = [source for source, _ in self.sockets if isinstance(source, MsgqSocket)]
        others = [(bell, zmq.POLLIN), *(entry for entry in self.sockets if not isinstance(entry[0], MsgqSocket))]
        end_s = math.inf if timeout is None or timeout < 0 else time.monotonic() + timeout / 1e3
        wait_ms = 0
        while True:
            events: dict[Any, int] = dict(zmq.zmq_poll(others, wait_ms))
            if events.pop(bell, None):
                with suppress(BlockingIOError):
                    os.read(bell, _SIGINFO_BYTES)
            events |= {queue: zmq.POLLIN for queue in queues if queue.ready()}
            if events or (left_ms := (end_s - time.monotonic()) * 1e3) <= 0:
                return list(events.items())
            wait_ms = math.ceil(min(left_ms, _LOOK_AGAIN_MS))
