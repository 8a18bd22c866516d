import pytest

from modeld.core.geometry import Stream
from modeld.core.nv12 import Nv12
from modeld.core.pairing import Frame, StreamChecker, StreamFault


def slips(stamps):
    """Of frames given as ids and milliseconds."""
    cadence, layout = StreamChecker(), Nv12.packed(2, 2)
    frames = (Frame(Stream.NARROW, layout, number, ms * 10**6, 0, at) for at, (number, ms) in enumerate(stamps))
    return [found[0] for found in map(cadence.check, frames) if found]


@pytest.mark.parametrize(
    "stamps",
    [
        [(n, 50 * n + n % 3 * 9) for n in range(60)],
        [(n, 50 * n) for n in range(60) if n % 4],
        [(n, 50 * n + (n > 30) * 9000) for n in range(60)],
        [(2**32 - 1, 0), (0, 50)],
    ],
    ids=["jitter", "drops", "one pause", "ids wrap"],
)
def test_what_is_no_fault(stamps):
    assert slips(stamps) == []


def test_a_camera_that_stamps_nothing_is_not_ignored_for_long():
    assert slips([(0, 0)] * 5) == [StreamFault.DUPLICATE] * 2 + [StreamFault.ID_REPEATS] * 2


def test_a_rate_that_changes_after_a_steady_run():
    steady = [(n, 50 * n) for n in range(100)]
    assert set(slips(steady + [(100 + n, 5000 + 33 * n) for n in range(12)])) == {StreamFault.RATE}


@pytest.mark.parametrize("period_ms", [33, 40, 67, 1000])
def test_another_rate(period_ms):
    assert slips([(n, period_ms * n) for n in range(21)]) == [StreamFault.RATE]
