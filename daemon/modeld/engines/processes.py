"""Setting up processes: their memory, and children that cannot outlive their parent."""

import ctypes
import gc
import multiprocessing
import os
import signal
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from setproctitle import setproctitle

_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_libc = ctypes.CDLL(None)


def die_with_parent(how: signal.Signals) -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, how)


def become_child(title: str, parent: int) -> None:
    die_with_parent(signal.SIGKILL)
    if os.getppid() != parent:  # it died before the kernel was told
        os._exit(1)
    setproctitle(title)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def ending(code: int) -> str:
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    return f"was killed by {name}" if code < 0 else f"exited with code {code}"


def dying_code(pid: int) -> int:
    """The exit code of a child that has begun to die, which with a GPU takes a while. 0 if it has none yet."""
    with suppress(OSError, ValueError):
        return os.waitstatus_to_exitcode(int(Path(f"/proc/{pid}/stat").read_bytes().split()[-1]))
    return 0


def reuse_freed_frames() -> None:
    """By default glibc returns a freed frame to the kernel, and faulting in the next costs ten times its copy."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_MMAP_THRESHOLD, 8 << 20)
        _libc.mallopt(_M_TRIM_THRESHOLD, 32 << 20)
        _libc.mallopt(_M_ARENA_MAX, 1)  # or each segment's new decoder threads would keep frames of their own


def collect_by_hand() -> None:
    """From now on garbage is collected only when asked, between frames, and what exists now is never walked again."""
    gc.collect()
    gc.freeze()
    gc.disable()


def collect_if_due() -> None:
    """When Python itself would have. A step that leaves no cycle behind never makes it due."""
    if gc.get_count()[0] > gc.get_threshold()[0]:
        gc.collect()


def core_count() -> int:
    return len(os.sched_getaffinity(0))


@contextmanager
def process_pool(title: str) -> Iterator[ProcessPoolExecutor]:
    # Forked, because a spawned pool leaves a tracker process and named semaphores behind when it is killed.
    pool = ProcessPoolExecutor(core_count(), multiprocessing.get_context("fork"), become_child, (title, os.getpid()))
    gc.freeze()  # or a child would finalise our garbage, which may wait for a thread that only we have
    try:
        yield pool
    finally:
        gc.unfreeze()
        pool.shutdown(cancel_futures=True)
