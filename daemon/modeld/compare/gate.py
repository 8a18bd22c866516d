"""`--fail-above`: limits on the differences."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from modeld.compare.signals import NAMES
from modeld.compare.tally import STATISTICS, Fields
from modeld.core.errors import InputError, did_you_mean


class Limit(NamedTuple):
    signal: str
    statistic: str
    limit: float


def parse_limit(text: str) -> Limit:
    if not (match := re.fullmatch(r"([^:=]+)(?::([^=]*))?=(.*)", text)):
        raise InputError(f"--fail-above cannot be {text!r}; write SIGNAL=LIMIT, such as path=0.5 or path:p99=0.2")
    signal, statistic = match[1].strip().lower().replace("-", "_"), (match[2] or "max").strip().lower()
    if signal not in NAMES:
        raise InputError(f"{signal!r} is not a signal; {did_you_mean(signal, NAMES)} There are {', '.join(NAMES)}")
    if statistic not in STATISTICS:
        raise InputError(f"{statistic!r} is not a statistic; write one of {', '.join(STATISTICS)}")
    try:
        limit = float(match[3])
    except ValueError:
        limit = math.nan
    if not 0 <= limit < math.inf:
        raise InputError(f"the limit for {signal} cannot be {match[3]!r}; write one number of at least 0, such as 0.5")
    return Limit(signal, statistic, limit)


def judge(limits: Sequence[Limit], signals: Mapping[str, Fields], doubt: str | None) -> list[dict[str, Any]]:
    """What was not measured in full does not pass. `doubt` says why nothing was."""

    def failure(limit: Limit, value: float | None) -> str | None:
        if value is None:
            return "no frame has it on both sides"
        return "that is above the limit" if value > limit.limit else doubt

    values = [signals[limit.signal][limit.statistic] for limit in limits]
    return [
        limit._asdict() | {"value": value, "passed": not (why := failure(limit, value)), "failure": why}
        for limit, value in zip(limits, values, strict=True)
    ]
