"""Who runs when. Each contender sees one frame every 50 ms, and no two run at once."""

from collections.abc import Mapping
from typing import TypeVar

from modeld.core.behaviour import STEP_NS

GAP_NS = 1_000_000
"""After each turn, for what a contender does once it has answered."""

Key = TypeVar("Key")


def share_periods(turns_ns: Mapping[Key, int]) -> list[dict[Key, int]]:
    """Groups whose turns fit in one period, each with the time within it at which every turn begins."""
    groups: list[dict[Key, int]] = []
    for key, turn_ns in turns_ns.items():
        room_ns = turn_ns + GAP_NS
        if (group := next((group for group in groups if sum(group.values()) + room_ns <= STEP_NS), None)) is None:
            groups.append(group := {})
        group[key] = room_ns
    return [_spread(group) for group in groups]


def _spread(rooms_ns: dict[Key, int]) -> dict[Key, int]:
    slack_ns, starts_ns, at_ns = (STEP_NS - sum(rooms_ns.values())) // len(rooms_ns), {}, 0
    for key, room_ns in rooms_ns.items():
        starts_ns[key], at_ns = at_ns, at_ns + room_ns + slack_ns
    return starts_ns
