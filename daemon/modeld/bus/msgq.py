"""msgq, openpilot's shared-memory transport, behind the part of ZeroMQ's interface that modeld uses.

Each queue is a file: a header and then a circular buffer. The msgq library resizes any file that it opens and trusts
its content, so this module checks each file first.
"""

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

_SHM = "/dev/shm"
_HEADER = struct.Struct("<8xI4xI4x")
"""Two fields of the header: the write offset, and the writer's thread id."""
_FIXED_HEADER_BYTES = _BYTES_PER_READER = 24
_SIZE_UNIT = 1024
"""openpilot's buffer sizes are multiples of this, and its headers are smaller, so a file's size gives its layout."""
_SMALL_BUFFER_BYTES, _BIG_BUFFER_BYTES = 256_000, 10 << 20
_RECHECK_MS = 100
"""A new publisher drops its readers without a signal. They register again on their next read."""
_RECORD_BYTES = 16  # a message's length and padding
_SIGSET_WORDS, _SIGINFO_BYTES = 16, 128

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MsgqLibrary:
    """The installed `msgq` module and its file layout. The layout differs between releases, so `find` probes it."""

    module: Any
    path_prefix: str
    """A queue's path is this plus its name."""
    header_bytes: int
    default_buffer_bytes: int
    resizable: bool
    """Before December 2025, every buffer had the default size."""

    @classmethod
    def find(cls, *, clean_up: bool = False) -> Self:
        """With `clean_up`, a folder that was created for the probe is removed again."""
        try:
            module = importlib.import_module("msgq")
            resizable = "segment_size" in module.pub_sock.__code__.co_varnames
        except (ImportError, AttributeError) as error:
            remedy = "install modeld's msgq-ipc extra, or put a built openpilot checkout on PYTHONPATH"
            raise InputError(f"--transport msgq needs comma's msgq ({first_line(error)}); {remedy}") from error
        prefix = os.environ.get("OPENPILOT_PREFIX")
        path_prefixes = [f"{_SHM}/{mark}{'' if prefix is None else f'{prefix}/'}" for mark in ("msgq_", "")]
        name = f"modeld_probe_{secrets.token_hex(4)}"
        folder = Path(path_prefixes[not resizable] + name).parent
        clean_up = clean_up and not folder.exists()
        try:
            folder.mkdir(exist_ok=True)
            module.pub_sock(name)
        except (OSError, module.IpcError) as error:
            raise ModeldError(f"cannot make msgq's files: {first_line(error)}; check OPENPILOT_PREFIX") from error
        for path_prefix in path_prefixes:
            if (probe := Path(path_prefix + name)).exists():
                size = probe.stat().st_size
                probe.unlink()
                if clean_up:
                    with suppress(OSError):
                        folder.rmdir()
                return cls(module, path_prefix, size % _SIZE_UNIT, size - size % _SIZE_UNIT, resizable)
        raise InputError(f"{module.__file__} keeps no queues in {_SHM}; unset ZMQ, or use --transport zmq")

    def buffer_bytes(self, name: str, file_bytes: int) -> int:
        """The buffer size to open a queue with: its current size, or openpilot's size for a new queue."""
        if not file_bytes:
            if not self.resizable or name.startswith("visionipc_"):
                return self.default_buffer_bytes
            big = name in ("modelV2", "modelManagerSP") or name.endswith("EncodeData")
            return _BIG_BUFFER_BYTES if big else _SMALL_BUFFER_BYTES

        path = self.path_prefix + name
        remedy = "put that peer's own msgq first on PYTHONPATH, or delete the file if it is left over"
        theirs, ours = _readers(file_bytes % _SIZE_UNIT), _readers(self.header_bytes)
        if theirs and theirs != ours:
            raise InputError(f"{path} is laid out for {theirs} readers, and our msgq for {ours}; {remedy}")
        buffer = file_bytes - self.header_bytes
        if not (_SIZE_UNIT <= buffer < 2**31 if self.resizable else buffer == self.default_buffer_bytes):
            raise InputError(f"{path} has {file_bytes} bytes, which our msgq cannot share; {remedy}")
        return buffer


def _readers(header_bytes: int) -> int | None:
    count, rest = divmod(header_bytes - _FIXED_HEADER_BYTES, _BYTES_PER_READER)
    return count if count > 0 and not rest else None


def _live_writer(path: Path, descriptor: int) -> int | None:
    """The thread that publishes to the queue. The header can name a dead thread, whose id may have been reused."""
    thread = _read_header(descriptor)[1]
    try:
        return thread if f" {path.resolve()}\n" in Path(f"/proc/{thread}/maps").read_text(errors="replace") else None
    except PermissionError:  # it belongs to another user, so assume that it publishes
        return thread
    except OSError:
        return None


def _reset_write_offset(descriptor: int, buffer_bytes: int) -> None:
    """Resets the write offset if it is past the end, as it can be after a peer shrinks the file."""
    if _read_header(descriptor)[0] + 8 > buffer_bytes:
        os.pwrite(descriptor, bytes(8), 8)


def _read_header(descriptor: int) -> tuple[int, ...]:
    return _HEADER.unpack(os.pread(descriptor, _HEADER.size, 0).ljust(_HEADER.size, b"\0"))


class MsgqContext:
    """The msgq sockets of one thread.

    A publisher wakes a reader with SIGUSR2. That signal is blocked and read from a signalfd, so it interrupts nothing,
    cannot be missed just before a wait, and can be polled with other descriptors.
    """

    def __init__(self, *, listen_only: bool = False) -> None:
        self.library, self.listen_only = MsgqLibrary.find(clean_up=listen_only), listen_only
        self.thread = threading.get_ident()
        self._sockets: list[MsgqSocket] = []
        self._blocked_before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
        signals = (ctypes.c_uint64 * _SIGSET_WORDS)(1 << signal.SIGUSR2 - 1)
        self.signal_fd: int = ctypes.CDLL(None, use_errno=True).signalfd(-1, signals, os.O_NONBLOCK | os.O_CLOEXEC)
        if self.signal_fd < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def publisher(self, name: str) -> "MsgqSocket":
        self._sockets.append(MsgqSocket(self, name, writes=True))
        return self._sockets[-1]

    def subscriber(self, name: str, *, latest_only: bool) -> "MsgqSocket":
        self._sockets.append(MsgqSocket(self, name, latest_only=latest_only))
        return self._sockets[-1]

    def publisher_of(self, name: str) -> int | None:
        """The process that publishes `name`, found without changing the queue."""
        with suppress(FileNotFoundError), (path := Path(self.library.path_prefix + name)).open("rb") as file:
            return _live_writer(path, file.fileno())
        return None

    def poller(self) -> "MsgqPoller":
        return MsgqPoller(self)

    def close(self) -> None:
        for queue in self._sockets:
            queue.close()
        os.close(self.signal_fd)
        if signal.SIGUSR2 not in self._blocked_before:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR2])


class MsgqSocket:
    """One end of a queue. Each use checks the file: a peer can resize or delete it, and an access would then crash."""

    def __init__(self, context: MsgqContext, name: str, *, writes: bool = False, latest_only: bool = False) -> None:
        self._context, self._library, self._name = context, context.library, name
        self._writes, self._latest_only = writes, latest_only
        self._path = Path(self._library.path_prefix + name)
        self._socket: Any = None
        self._file = -1
        self._pending: bytes | None = None
        self._warned = False
        self._open()

    def send(self, data: bytes | bytearray) -> None:
        # A file that has grown is harmless, and reopening it would drop the readers.
        if (file := os.fstat(self._file)).st_size < self._file_bytes or not file.st_nlink:
            self._open()
        limit = self._buffer_bytes // 3 - _RECORD_BYTES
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
        """Never blocks, because signal handlers cannot run while the library waits."""
        data, self._pending = self._pending, None
        if data is None or self._latest_only:
            data = self._read() or data
        if data is None:
            raise zmq.Again
        return data

    def poll(self, timeout: int | None = None, flags: int = zmq.POLLIN) -> int:
        (poller := self._context.poller()).register(self, flags)
        return flags if poller.poll(timeout) else 0

    def ready(self) -> bool:
        self._pending = self._pending or self._read()
        return self._pending is not None

    def close(self) -> None:
        self._socket = None  # this unmaps the buffer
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
        if self._context.listen_only and not self._path.exists():
            return
        try:
            self._path.parent.mkdir(exist_ok=True)
            self._file = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o664)
            self._buffer_bytes = library.buffer_bytes(self._name, os.fstat(self._file).st_size)
            self._file_bytes = self._buffer_bytes + library.header_bytes
            size = {"segment_size": self._buffer_bytes} if library.resizable else {}
            if not self._writes:
                self._socket = library.module.sub_sock(self._name, conflate=self._latest_only, **size)
            elif thread := _live_writer(self._path, self._file):  # the library would take the queue over
                raise ModeldError(
                    f"process {thread} already publishes {self._name} on msgq; stop it, or set another OPENPILOT_PREFIX"
                )
            else:
                _reset_write_offset(self._file, self._buffer_bytes)
                self._socket = library.module.pub_sock(self._name, **size)
        except (OSError, library.module.IpcError) as error:
            cause = getattr(error, "strerror", error)
            raise ModeldError(f"cannot open {self._path}: {cause}; run as the user that openpilot runs as") from error
        finally:
            if self._socket is None:
                self.close()


class MsgqPoller(zmq.Poller):
    def __init__(self, context: MsgqContext) -> None:
        super().__init__()
        self._context = context

    def poll(self, timeout: int | None = None) -> list[tuple[Any, int]]:
        signal_fd = self._context.signal_fd
        if threading.get_ident() != self._context.thread:
            raise RuntimeError("msgq wakes only the thread that subscribed")
        queues = [source for source, _ in self.sockets if isinstance(source, MsgqSocket)]
        others = [(signal_fd, zmq.POLLIN), *(entry for entry in self.sockets if not isinstance(entry[0], MsgqSocket))]
        end_s = math.inf if timeout is None or timeout < 0 else time.monotonic() + timeout / 1e3
        wait_ms = 0
        while True:
            events: dict[Any, int] = dict(zmq.zmq_poll(others, wait_ms))
            if events.pop(signal_fd, None):
                with suppress(BlockingIOError):
                    os.read(signal_fd, _SIGINFO_BYTES)
            events |= {queue: zmq.POLLIN for queue in queues if queue.ready()}
            if events or (left_ms := (end_s - time.monotonic()) * 1e3) <= 0:
                return list(events.items())
            wait_ms = math.ceil(min(left_ms, _RECHECK_MS))
