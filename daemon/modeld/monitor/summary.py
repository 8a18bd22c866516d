"""A status in words, for `modeld status` and `modeld top`."""

import re
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from modeld.core.timing import CAUSES
from modeld.live.failover import FINAL_PHASES
from modeld.monitor.watch import Status
from modeld.util.errors import printable


def headline(status: Status) -> str:
    state = re.sub(r"[A-Z]", lambda capital: " " + capital[0].lower(), status.state)
    return printable(f"{'healthy' if status.healthy else 'NOT HEALTHY'} ({state}): {status.summary}")


def facts(status: Status, now_ns: int) -> list[tuple[str, str]]:
    """Labelled lines, safe to print. `now_ns` is on the daemon's monotonic clock."""
    found = [
        ("daemon", f"pid {status.pid}, up {_duration(status.uptime)}, {status.failures} worker failures"),
        *((model.role, _model(model)) for model in status.models),
        ("cameras", status.cameras or "none"),
        *(("inputs", line) for line in _inputs(status.inputs)),
        ("start-up", ", ".join(f"{phase.name} {phase.seconds:.2f} s" for phase in status.startup)),
        ("error", _remark(status.lastError, now_ns - status.lastErrorMonoTime)),
        ("warning", _remark(status.lastWarning, now_ns - status.lastWarningMonoTime)),
    ]
    return [(label, printable(text)) for label, text in found if text]


def counts(status: Status) -> list[tuple[str, str]]:
    return [("published", str(status.published)), ("late", _causes(status.late)), ("dropped", _causes(status.dropped))]


def swap_line(swap: Any) -> str:
    percent = f" {swap.progress:.0%}" if swap.progress >= 0 and swap.phase not in FINAL_PHASES else ""
    return printable(f"{swap.name}: {swap.phase}{percent}{swap.detail and f' ({swap.detail})'}")


def _model(model: Any) -> str:
    parts = [f"{model.name}{model.toy and f' ({model.toy})'}", "serving" if model.serving else model.phase]
    if model.engine:
        parts += [f"{model.engine} on {model.device}", f"history {model.historyFrames}/{model.historyNeeded}"]
    return ", ".join(parts)


def _inputs(inputs: Iterable[Any]) -> list[str]:
    groups: dict[str, list[str]] = {"stale": [], "missing": [], "fresh": []}
    for item in inputs:
        groups[item.state].append(item.service + (f" ({item.age:.0f} s)" if item.state == "stale" else ""))
    return [f"{state}: {', '.join(names)}" for state, names in groups.items() if names]


def _causes(by_cause: Any) -> str:
    found = {cause: count for cause in CAUSES if (count := getattr(by_cause, cause))}
    return f"{sum(found.values())} ({', '.join(f'{c} {count}' for c, count in found.items())})" if found else "0"


def _remark(text: str, age_ns: int) -> str:
    return text and f"{_duration(age_ns / 1e9)} ago: {text}"


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=int(seconds))) if 0 <= seconds < 1e9 else "an unknown time"
