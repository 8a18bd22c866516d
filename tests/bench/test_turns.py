from itertools import pairwise

import pytest

from modeld.bench.turns import GAP_NS, share_periods
from modeld.core.behaviour import STEP_NS

MS = 1_000_000


@pytest.mark.parametrize(
    ("turns_ms", "expected"),
    [
        ({"a": 3, "b": 1, "c": 14, "d": 7}, ["abcd"]),
        ({"a": 24, "b": 24}, ["ab"]),
        ({"a": 25, "b": 24}, ["a", "b"]),
        ({"a": 30, "b": 30, "c": 5}, ["ac", "b"]),
        ({"a": 200, "b": 1}, ["a", "b"]),
    ],
)
def test_turns_share_a_period_where_they_fit_without_overlapping(turns_ms, expected):
    groups = share_periods({name: ms * MS for name, ms in turns_ms.items()})
    assert ["".join(group) for group in groups] == expected
    for group in groups:
        assert min(group.values()) == 0
        ends = [*group.items(), ("next period", STEP_NS)] if len(group) > 1 else []
        for (name, start_ns), (_, next_ns) in pairwise(ends):
            assert start_ns + turns_ms[name] * MS + GAP_NS <= next_ns
