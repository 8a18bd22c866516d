"""What commands show: logs and progress on standard error, results on standard output."""

import contextlib
import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from modeld.util.errors import printable

if TYPE_CHECKING:
    from rich.progress import Progress


class StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each line, because a progress bar replaces it to keep lines above the bar."""

    def emit(self, record: logging.LogRecord) -> None:
        line = self.format(record) + "\n"
        with contextlib.suppress(OSError):
            if sys.stderr is not sys.__stderr__:
                sys.stderr.write(line)
            elif sys.stderr:
                # Unbuffered: if nothing reads the log, Python would wait at exit for the buffer's lock.
                os.write(sys.stderr.fileno(), line.encode(sys.stderr.encoding, "backslashreplace"))


def progress_bar() -> "Progress":
    """It shows only on a terminal."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


@contextlib.contextmanager
def segment_progress(total: int) -> Iterator[Callable[[str, float], None]]:
    """Yields a function that takes a segment's name and the number of finished segments."""
    with progress_bar() as bar:
        task = bar.add_task("", total=total)
        yield lambda name, done: bar.update(task, description=printable(name), completed=done)


def pace_line(pace: Mapping[str, Any]) -> str:
    from modeld.core.behaviour import STEP_S

    if not pace["replayed_frames"]:
        return "nothing new was replayed"
    rate = pace["frames_per_second"]
    speed = f"{rate:.0f} a second, {rate * STEP_S:.1f} times real time"
    return f"{pace['replayed_frames']} frames in {pace['seconds']:.1f} s: {speed}"
