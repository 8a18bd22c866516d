"""Child processes that cannot outlive their parent."""

import ctypes
import multiprocessing
import os
import signal
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

from setproctitle import setproctitle

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


def die_with_parent(how: signal.Signals) -> None:
    _prctl(_PR_SET_PDEATHSIG, how)


def become_child(title: str, parent: int) -> None:
    die_with_parent(signal.SIGKILL)
    if os.getppid() != parent:  # it died before the kernel was told
        os._exit(1)
    setproctitle(title)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def core_count() -> int:
    return len(os.sched_getaffinity(0))


@contextmanager
def process_pool(title: str) -> Iterator[ProcessPoolExecutor]:
    # Forked, because a spawned pool leaves a tracker process and named semaphores behind when it is killed.
    pool = ProcessPoolExecutor(core_count(), multiprocessing.get_context("fork"), become_child, (title, os.getpid()))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
