"""Starts the first worker's process before the loop has imported anything slow, so that the two import side by side.

The process waits until `child.spawn` is asked for a worker, and is then handed the descriptors that a new one would
have inherited. This module must stay quick to import.
"""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

_WORKER = "modeld.service.worker"

_waiting: list[tuple[subprocess.Popen[bytes], socket.socket]] = []


def start(module: str, descriptors: Sequence[int], *arguments: int) -> subprocess.Popen[bytes]:
    # A group of its own, so that its compilers can be killed with it; not a session, across which niceness may not
    # count. -P keeps the current folder off its path.
    command = [sys.executable, "-P", "-m", module, *map(str, (os.getpid(), *descriptors, *arguments))]
    environment = {name: value for name, value in os.environ.items() if name != "NOTIFY_SOCKET"}  # that is the loop's
    return subprocess.Popen(command, env=environment, pass_fds=descriptors, stdin=subprocess.DEVNULL, process_group=0)


@contextmanager
def worker_ahead(cuda_ordinal: int | None) -> Iterator[None]:
    """`cuda_ordinal` is the device that it will probably be asked to use."""
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with ours:
        with theirs:
            process = start(
                "modeld.service.early_worker", [theirs.fileno()], *([] if cuda_ordinal is None else [cuda_ordinal])
            )
        _waiting.append((process, ours))
        try:
            yield
        finally:
            if _waiting:
                _waiting.clear()
                process.kill()
                process.wait()


def adopt(module: str, descriptors: Sequence[int]) -> subprocess.Popen[bytes] | None:
    """The process that was started ahead, if it is for this module and still lives."""
    if module != _WORKER or not _waiting:
        return None
    process, line = _waiting.pop()
    with line, suppress(OSError):
        socket.send_fds(line, [b"go"], descriptors)
        return process
    process.kill()
    process.wait()
    return None
