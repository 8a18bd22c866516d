"""What `modeld top` draws. Whatever comes from the bus goes in as `Text`, in which markup means nothing."""

from rich import box
from rich.columns import Columns
from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from modeld.core.timing import CAUSES
from modeld.live.failover import FINAL_PHASES
from modeld.monitor import summary
from modeld.monitor.watch import Status
from modeld.monitor.window import PERCENTILES, SPAN_S, Window

_SWAPS_SHOWN = 2
_BAR_WIDTH = 20


def screen(status: Status, sent_ns: int, window: Window) -> RenderableType:
    """The most pressing comes first, because a short terminal cuts off the rest."""
    return Group(
        Text(summary.headline(status), "bold green" if status.healthy else "bold red"),
        Text(f"{window.rate_hz:.1f} frames/s, {status.published} published"),
        *_swaps(status),
        Text(),
        Columns([_stages(window), _causes(status, window)], padding=(0, 3)),
        Text(),
        _facts(status, sent_ns),
    )


def _swaps(status: Status) -> list[Table]:
    rows = []
    for swap in [swap for swap in status.swaps[:_SWAPS_SHOWN] if swap.phase != "done"]:
        moving = 0 <= swap.progress <= 1 and swap.phase not in FINAL_PHASES
        bar = [ProgressBar(1, swap.progress, _BAR_WIDTH)] if moving else []
        rows.append(row := Table.grid(padding=(0, 1)))
        row.add_row(Text(f"swap to {summary.swap_line(swap)}"), *bar)
    return rows


def _table(title: str, *headings: str) -> Table:
    table = Table(title, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=0)
    for heading in headings:
        table.add_column(heading, justify="right", min_width=6)
    return table


def _stages(window: Window) -> Table:
    table = _table(f"ms, {SPAN_S:.0f} s", *PERCENTILES)
    for stage, seconds in window.percentiles_s.items():
        table.add_row(stage, *(f"{1000 * value:.2f}" for value in seconds), style="bold" if stage == "latency" else "")
    return table


def _causes(status: Status, window: Window) -> Table:
    table, late, dropped = _table(f"{SPAN_S:.0f} s / ever", "late", "dropped"), window.late, window.dropped
    for cause in CAUSES:
        counts = (late[cause], getattr(status.late, cause)), (dropped[cause], getattr(status.dropped, cause))
        cells = (Text(f"{now} / {ever}", "yellow" if now else "" if ever else "dim") for now, ever in counts)
        table.add_row(cause, *cells)
    return table


def _facts(status: Status, sent_ns: int) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True)
    first = ("error", "warning")
    for label, text in sorted(summary.facts(status, sent_ns), key=lambda fact: fact[0] not in first):
        table.add_row(label, Text(text, {"error": "red", "warning": "yellow"}.get(label, "")))
    return table
