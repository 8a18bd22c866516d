"""The daemon's signals. A thread sorts them, so that only a stop ever interrupts the loop. It is quick to import."""

import functools
import os
import signal
import socket
import threading
from collections.abc import Callable

_HANDLED = signal.SIGTERM, signal.SIGINT, signal.SIGHUP


@functools.cache
def _had_terminal() -> bool:
    return os.isatty(2)


def hold_signals() -> None:
    """Call it first of all: by default these end a process. A SIGHUP now waits for `Signals`."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # Python already ignores SIGPIPE
        signal.signal(number, signal.SIG_IGN)
    _had_terminal()


class Signals:
    def __init__(self) -> None:
        self.stop = os.eventfd(0)
        """Becomes readable when the daemon is told to stop."""
        self._hung_up, self._had_terminal = threading.Event(), _had_terminal()
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        signal.set_wakeup_fd(self._writer.fileno())
        for number in _HANDLED:
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])
        self._sorter = threading.Thread(target=self._sort, daemon=True)
        self._sorter.start()

    def on_reload(self, reload: Callable[[], None]) -> None:
        """It is called in a thread of its own, where it may take its time."""

        def serve() -> None:
            while self._hung_up.wait():
                self._hung_up.clear()
                reload()

        threading.Thread(target=serve, daemon=True).start()

    def close(self) -> None:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Python puts back the default for a handler as it exits
        signal.set_wakeup_fd(-1)
        self._writer.close()
        self._sorter.join()
        self._reader.close()
        os.close(self.stop)

    def _sort(self) -> None:
        while number := self._reader.recv(1):
            # SIGHUP also has its first meaning: a daemon should not outlive the terminal that it was run in.
            if number[0] == signal.SIGHUP and os.isatty(2) == self._had_terminal:
                self._hung_up.set()
            elif number[0] in _HANDLED:
                os.eventfd_write(self.stop, 1)
