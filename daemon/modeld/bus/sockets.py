"""ZeroMQ sockets, set up as openpilot sets them up."""

import errno
import socket
from pathlib import Path
from types import TracebackType
from typing import Self

import zmq

from modeld.core.errors import InputError, ModeldError
from modeld_msgs import Bus

Socket = zmq.Socket[bytes]
Poller = zmq.Poller

MAX_SOCKET_PATH_BYTES = 107
_MAX_RECONNECT_MS = 500


def claim_path(path: Path, kind: socket.SocketKind, what: str) -> None:
    """Clears the way for a Unix socket, unless a live process listens there."""
    if len(bytes(path)) > MAX_SOCKET_PATH_BYTES:
        raise InputError(f"{path} is over {MAX_SOCKET_PATH_BYTES} bytes, too long for a socket; use a shorter folder")
    with socket.socket(socket.AF_UNIX, kind) as probe:
        probe.setblocking(False)
        if probe.connect_ex(str(path)) in (0, errno.EAGAIN):
            raise ModeldError(f"another process already serves {what} at {path}; stop it, or use another --bus")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_socket():
            path.unlink()
    except OSError as error:
        raise ModeldError(f"cannot serve {what} at {path}: {error.strerror}; use another --bus") from error


def receive(subscriber: Socket) -> bytes | None:
    """The next message, if one is waiting."""
    try:
        return subscriber.recv(zmq.NOBLOCK)
    except zmq.Again:
        return None


class Sockets:
    """Makes a process's sockets, and closes them together."""

    def __init__(self, bus: Bus) -> None:
        self.bus = bus
        self._context: zmq.Context[Socket] = zmq.Context()
        self._sockets: list[Socket] = []
        self._files: list[Path] = []

    def publisher(self, service: str, endpoint: str | None = None) -> Socket:
        endpoint = endpoint or self.bus.endpoint(service)
        if path := Path(endpoint.removeprefix("ipc://")) if self.bus.folder else None:
            claim_path(path, socket.SOCK_STREAM, service)  # ZeroMQ would take the path from its owner
        publisher = self._open(zmq.PUB)
        try:
            publisher.bind(endpoint)
        except zmq.ZMQError as error:
            if error.errno == errno.EADDRINUSE:
                remedy = "stop the process that has it, or give the service another port in the `ports` setting"
                raise ModeldError(f"cannot publish {service}: {endpoint} is in use; {remedy}") from error
            raise InputError(
                f"cannot publish {service} at {endpoint}: {zmq.strerror(error.errno or 0)}; check --bus"
            ) from error
        self._files += [path] if path else []
        return publisher

    def subscriber(self, service: str, endpoint: str | None = None, *, latest_only: bool = True) -> Socket:
        endpoint, subscriber = endpoint or self.bus.endpoint(service), self._open(zmq.SUB)
        subscriber.setsockopt(zmq.CONFLATE, latest_only)
        subscriber.setsockopt(zmq.RECONNECT_IVL_MAX, _MAX_RECONNECT_MS)
        subscriber.subscribe(b"")
        try:
            subscriber.connect(endpoint)
        except zmq.ZMQError as error:
            raise InputError(
                f"cannot subscribe to {service} at {endpoint}: {zmq.strerror(error.errno or 0)}; check --bus"
            ) from error
        return subscriber

    def poller(self) -> Poller:
        """For subscribers and plain descriptors."""
        return Poller()

    def _open(self, kind: int) -> Socket:
        self._sockets.append(self._context.socket(kind))
        return self._sockets[-1]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        for opened in self._sockets:
            opened.close(linger=100 if opened.type == zmq.PUB else 0)  # the last messages get a moment to leave
        self._context.term()
        for path in self._files:
            path.unlink(missing_ok=True)
