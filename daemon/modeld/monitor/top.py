"""What `modeld top` draws. Text from the bus is wrapped in `Text`, so that it is never read as markup."""

from collections import Counter, deque
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from rich import box
from rich.columns import Columns
from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from modeld.core.timing import CAUSES, STAGES
from modeld.live.failover import FINAL_PHASES
from modeld.monitor.status import Status, Timing, facts, headline, swap_line

SPAN_S = 10.0
PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}
_TIMES = (*STAGES, "latency")
_MAX_FRAMES = 10_000
_SWAPS_SHOWN = 2
_BAR_WIDTH = 20
_COLOURS = {"problem": "red", "picture": "yellow", "error": "red", "warning": "yellow"}
_AT_TOP = ("problem", "picture")


class _TimedFrame(NamedTuple):
    received_s: float
    seconds: list[float]
    cause: str
    dropped: dict[str, int]


class RecentFrames:
    """The last few seconds of frames, as rates and percentiles."""

    def __init__(self) -> None:
        self._frames: deque[_TimedFrame] = deque(maxlen=_MAX_FRAMES)
        self._now_s = 0.0

    def advance(self, timings: Iterable[Timing], now_s: float) -> None:
        self._now_s = now_s
        for timing in timings:
            seconds = [getattr(timing, name) for name in _TIMES]
            dropped = {cause: getattr(timing.droppedBy, cause) for cause in CAUSES}
            self._frames.append(_TimedFrame(now_s, seconds, timing.cause, dropped))
        while self._frames and self._frames[0].received_s <= now_s - SPAN_S:
            self._frames.popleft()

    @property
    def rate_hz(self) -> float:
        """Up to now, so that it falls as soon as frames stop."""
        span_s = self._now_s - self._frames[0].received_s if self._frames else 0
        return (len(self._frames) - 1) / span_s if span_s else 0.0

    @property
    def percentiles_s(self) -> dict[str, list[float]]:
        """By stage, and for the whole `latency`."""
        if not self._frames:
            return {}
        table = np.percentile([frame.seconds for frame in self._frames], list(PERCENTILES.values()), axis=0)
        return dict(zip(_TIMES, table.T.tolist(), strict=True))

    @property
    def late(self) -> Counter[str]:
        return Counter(frame.cause for frame in self._frames if frame.cause != "none")

    @property
    def dropped(self) -> Counter[str]:
        return Counter({cause: sum(frame.dropped[cause] for frame in self._frames) for cause in CAUSES})


def screen(status: Status, sent_ns: int, window: RecentFrames) -> RenderableType:
    """What is wrong comes first, because a short terminal cuts off the rest."""
    lines = sorted(facts(status, sent_ns), key=lambda line: line[0] not in _COLOURS)
    return Group(
        Text(headline(status), "bold green" if status.healthy else "bold red"),
        _facts(line for line in lines if line[0] in _AT_TOP),
        Text(f"{window.rate_hz:.1f} frames/s, {status.published} published"),
        *_swaps(status),
        Text(),
        Columns([_stages(window), _causes(status, window)], padding=(0, 3)),
        Text(),
        _facts(line for line in lines if line[0] not in _AT_TOP),
    )


def _swaps(status: Status) -> list[Table]:
    rows = []
    for swap in [swap for swap in status.swaps[:_SWAPS_SHOWN] if swap.phase != "done"]:
        moving = 0 <= swap.progress <= 1 and swap.phase not in FINAL_PHASES
        bar = [ProgressBar(1, swap.progress, _BAR_WIDTH)] if moving else []
        rows.append(row := Table.grid(padding=(0, 1)))
        row.add_row(Text(f"swap to {swap_line(swap)}"), *bar)
    return rows


def _table(title: str, *headings: str) -> Table:
    table = Table(title, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=0)
    for heading in headings:
        table.add_column(heading, justify="right", min_width=6)
    return table


def _stages(window: RecentFrames) -> Table:
    table = _table(f"ms, {SPAN_S:.0f} s", *PERCENTILES)
    for stage, seconds in window.percentiles_s.items():
        table.add_row(stage, *(f"{1000 * value:.2f}" for value in seconds), style="bold" if stage == "latency" else "")
    return table


def _causes(status: Status, window: RecentFrames) -> Table:
    table, late, dropped = _table(f"{SPAN_S:.0f} s / total", "late", "dropped"), window.late, window.dropped
    for cause in CAUSES:
        counts = (late[cause], getattr(status.late, cause)), (dropped[cause], getattr(status.dropped, cause))
        cells = (Text(f"{now} / {total}", "yellow" if now else "" if total else "dim") for now, total in counts)
        table.add_row(cause, *cells)
    return table


def _facts(lines: Iterable[tuple[str, str]]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True)
    for label, text in lines:
        table.add_row(label, Text(text, _COLOURS.get(label, "")))
    return table
