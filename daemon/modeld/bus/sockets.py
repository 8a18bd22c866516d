"""Publishers and subscribers on ZeroMQ or msgq, with openpilot's socket options."""

import errno
import logging
import resource
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Self

import zmq

from modeld.bus.msgq import MsgqContext, MsgqSocket
from modeld.util.errors import InputError, ModeldError, NotPresent
from modeld_msgs import Bus

Socket = zmq.Socket[bytes] | MsgqSocket
Poller = zmq.Poller

MAX_SOCKET_PATH_BYTES = 107
_MAX_RECONNECT_MS = 500
_BACKLOG = 1000  # ZeroMQ's default
_WANTED_DESCRIPTORS = 8192
_MAX_CLIENT_MESSAGE_BYTES = 4096  # a subscriber sends only its greeting and its topics

log = logging.getLogger(__name__)


def claim_path(path: Path, kind: socket.SocketKind, what: str, request: bytes = b"") -> None:
    """Removes a stale Unix socket at `path`. Raises if a live process listens there.

    `request` is sent to that process, for servers that fail when a client disconnects without a request.
    """
    if len(bytes(path)) > MAX_SOCKET_PATH_BYTES:
        raise InputError(f"{path} is over {MAX_SOCKET_PATH_BYTES} bytes, too long for a socket; use a shorter folder")
    with socket.socket(socket.AF_UNIX, kind) as probe:
        probe.setblocking(False)
        if probe.connect_ex(str(path)) in (0, errno.EAGAIN):
            if request:
                with suppress(OSError):
                    probe.send(request)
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


def has_message(subscriber: Socket) -> bool:
    """Returns True if a message is waiting. It costs a third of a `receive` that finds none."""
    return (
        subscriber.ready() if isinstance(subscriber, MsgqSocket) else bool(zmq.zmq_poll([(subscriber, zmq.POLLIN)], 0))
    )


def has_more_parts(subscriber: Socket) -> bool:
    """Returns True if the last `receive` gave only the first part of a multipart message.

    A `latest_only` subscriber must then be discarded: ZeroMQ aborts if the next part has not arrived yet.
    """
    return isinstance(subscriber, zmq.Socket) and bool(subscriber.getsockopt(zmq.RCVMORE))


def _raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _WANTED_DESCRIPTORS)), hard))


def _drop_excess_clients(monitor: zmq.Socket[bytes], service: str) -> None:
    """Disconnects each new client while half of the process's descriptors are in use.

    ZeroMQ cannot limit its clients, and aborts when it has no descriptor for one. This sleeps until one connects.
    """
    warned = False
    with monitor, suppress(zmq.ContextTerminated):
        while True:
            descriptor = int.from_bytes(monitor.recv_multipart()[0][2:], sys.byteorder)
            limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            if descriptor < limit // 2:  # the kernel gives out the lowest free number
                continue
            with suppress(OSError):
                client = socket.socket(fileno=descriptor)
                try:
                    # If the client has left, the number may be another socket's by now. A socket pair has no name.
                    if client.type == socket.SOCK_STREAM and client.getsockname():
                        client.shutdown(socket.SHUT_RDWR)
                finally:
                    client.detach()  # ZeroMQ closes it
            if not warned:
                warned, remedy = True, "stop some, or raise the limit with LimitNOFILE or `ulimit -n`"
                log.warning("too many clients for %d descriptors; dropping new ones of %s; %s", limit, service, remedy)


class Sockets:
    """Makes a process's sockets, and closes them together."""

    def __init__(self, bus: Bus, *, listen_only: bool = False) -> None:
        """With `listen_only`, it leaves no msgq file behind, because the bus's own user might be unable to open it."""
        self.bus = bus
        self._msgq = MsgqContext(listen_only=listen_only) if bus.transport == "msgq" else None
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._sockets: list[zmq.Socket[bytes]] = []
        self.files: set[Path] = set()
        """Socket files to remove on exit. Add each before creating it: a signal can end the process at any line."""

    def publisher(self, service: str, endpoint: str | None = None, *, backlog: int = _BACKLOG) -> Socket:
        """ZeroMQ keeps `backlog` messages for a slow subscriber, and drops the rest."""
        endpoint = endpoint or self.bus.endpoint(service)
        if self._msgq:
            return self._msgq.publisher(endpoint)
        if path := Path(endpoint.removeprefix("ipc://")) if self.bus.folder else None:
            claim_path(path, socket.SOCK_STREAM, service)  # ZeroMQ would take the path from its owner
            self.files.add(path)
        publisher = self._open(zmq.PUB)
        publisher.setsockopt(zmq.SNDHWM, backlog)
        publisher.setsockopt(zmq.MAXMSGSIZE, _MAX_CLIENT_MESSAGE_BYTES)
        _raise_descriptor_limit()
        monitor = publisher.get_monitor_socket(zmq.EVENT_ACCEPTED)
        threading.Thread(target=_drop_excess_clients, args=(monitor, service), daemon=True).start()
        try:
            publisher.bind(endpoint)
        except zmq.ZMQError as error:
            if error.errno == errno.EADDRINUSE:
                remedy = "stop the process that has it, or give the service another port in the `ports` setting"
                raise ModeldError(f"cannot publish {service}: {endpoint} is in use; {remedy}") from error
            raise (NotPresent if error.errno in (errno.EADDRNOTAVAIL, errno.ENODEV) else InputError)(
                f"cannot publish {service} at {endpoint}: {zmq.strerror(error.errno or 0)}; check --bus"
            ) from error
        return publisher

    def subscriber(
        self,
        service: str,
        endpoint: str | None = None,
        *,
        latest_only: bool = True,
        backlog: int = _BACKLOG,
        also: Bus | None = None,
    ) -> Socket:
        """On ZeroMQ, `also` connects it to the same service on a second bus."""
        endpoint = endpoint or self.bus.endpoint(service)
        if self._msgq:
            return self._msgq.subscriber(endpoint, latest_only=latest_only)
        subscriber = self._open(zmq.SUB)
        subscriber.setsockopt(zmq.CONFLATE, latest_only)
        subscriber.setsockopt(zmq.RCVHWM, backlog)
        subscriber.setsockopt(zmq.RECONNECT_IVL_MAX, _MAX_RECONNECT_MS)
        # A subscriber never sends, so without keepalives it would not notice that a remote publisher rebooted.
        subscriber.setsockopt(zmq.TCP_KEEPALIVE, True)
        for option in (zmq.TCP_KEEPALIVE_IDLE, zmq.TCP_KEEPALIVE_INTVL, zmq.TCP_KEEPALIVE_CNT):
            subscriber.setsockopt(option, 2)
        subscriber.subscribe(b"")
        for source in {endpoint, also.endpoint(service) if also else endpoint}:
            try:
                subscriber.connect(source)
            except zmq.ZMQError as error:
                cause = zmq.strerror(error.errno or 0)
                raise InputError(f"cannot subscribe to {service} at {source}: {cause}; check the address") from error
        return subscriber

    def discard(self, subscriber: Socket) -> None:
        subscriber.close()
        self._sockets = [opened for opened in self._sockets if opened is not subscriber]

    def poller(self) -> Poller:
        """A poller for subscribers and plain descriptors."""
        return self._msgq.poller() if self._msgq else Poller()

    def _open(self, kind: int) -> zmq.Socket[bytes]:
        self._sockets.append(self._context.socket(kind))
        return self._sockets[-1]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for opened in self._sockets:
            opened.close(linger=100 if opened.type == zmq.PUB else 0)  # time to send the last messages
        self._context.term()
        if self._msgq:
            self._msgq.close()
        for path in self.files:
            with suppress(OSError):
                if path.is_socket():  # a file that was in the way is not ours
                    path.unlink()
