"""Keeps a library that starts a thread for every core from doing so in every worker."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def seeing_cores(count: int | None) -> Iterator[None]:
    """Within it the process seems to have only so many. Afterwards each of its threads may run on any."""
    cores = os.sched_getaffinity(0)
    if count is None or count >= len(cores):
        yield
        return
    ring = sorted(cores) * 2
    first = os.getpid() % len(cores)  # so that workers which start together do not all load on the same ones
    os.sched_setaffinity(0, ring[first : first + count])
    try:
        yield
    finally:
        for thread in Path("/proc/self/task").iterdir():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), cores)
