"""Tunes a process's allocator and garbage collector, and forks a pool of processes."""

import ctypes
import gc
import multiprocessing
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager

from modeld.util.process import ChildDied, become_child

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_libc = ctypes.CDLL(None)
_building = threading.Lock()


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
    """Collects if Python itself would have. That never happens after steps that leave no cycles."""
    if gc.get_count()[0] > gc.get_threshold()[0]:
        gc.collect()


@contextmanager
def building_many_objects() -> Iterator[None]:
    """For pure Python that makes no garbage. The collector pauses, or it would walk the objects again and again.

    Threads take turns. Together they would take no less time, and the first would finish as late as the last.
    """
    with _building:
        was_on = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_on:
                gc.enable()


def core_count() -> int:
    return len(os.sched_getaffinity(0))


@contextmanager
def process_pool(title: str) -> Iterator[ProcessPoolExecutor]:
    """Forks on entry. A child inherits other threads' locks but not the threads, so tasks must only compute.

    These are the only children that are not a `Child`. They need what this process has loaded, tinygrad and NVRTC,
    which each new interpreter would load again. multiprocessing's spawned pool also leaves a tracker process and named
    semaphores behind when it is killed.
    """
    pool = ProcessPoolExecutor(core_count(), multiprocessing.get_context("fork"), become_child, (title, os.getpid()))
    gc.freeze()  # or a child would finalise our garbage, which may wait for a thread that only we have
    try:
        pool.submit(int)  # the first task forks all the processes
        yield pool
    except BrokenProcessPool as error:
        raise ChildDied(f"a {title} process was killed; check for free memory, and the lines above") from error
    finally:
        gc.unfreeze()
        pool.shutdown(cancel_futures=True)
