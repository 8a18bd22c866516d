"""The processor time of a process with all its descendants."""

import os
import time
from collections.abc import Collection
from pathlib import Path

_CPUCLOCK_SCHED = 2  # as clock_getcpuclockid, which Python lacks, makes a process's clock
_GLANCE_S, _GLANCES, _QUIET_SHARE = 0.2, 100, 0.1


def cpu_ns(pid: int) -> int:
    """Descendants that have ended count too, in their parents."""
    try:
        folder = Path(f"/proc/{pid}")
        children = [child for thread in folder.glob("task/*") for child in _children(thread)]
        reaped_ticks = sum(map(int, (folder / "stat").read_text().rpartition(")")[2].split()[13:15]))
        own_ns = time.clock_gettime_ns(~pid << 3 | _CPUCLOCK_SCHED)
    except OSError:  # it has just ended
        return 0
    return own_ns + reaped_ticks * 10**9 // os.sysconf("SC_CLK_TCK") + sum(map(cpu_ns, children))


def _children(thread: Path) -> list[int]:
    try:
        return [int(child) for child in (thread / "children").read_text().split()]
    except OSError:  # it has just ended, but its process goes on
        return []


def wait_until_quiet(pids: Collection[int]) -> None:
    """Helpers may still be starting when the first frames are served."""
    for _ in range(_GLANCES):
        before_ns = sum(map(cpu_ns, pids))
        time.sleep(_GLANCE_S)
        if sum(map(cpu_ns, pids)) - before_ns < _QUIET_SHARE * _GLANCE_S * 1e9:
            return
