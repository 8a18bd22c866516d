import random
from collections import deque

import pytest

from modeld.core.geometry import Stream
from modeld.core.nv12 import Nv12
from modeld.core.pairing import Frame, Pairer
from tests.support.data import by_name, golden


def frame(stream, frame_id, sof_ns=None):
    return Frame(stream, Nv12.packed(2, 2), frame_id, frame_id * 50_000_000 if sof_ns is None else sof_ns, 0)


def ids(pair):
    return pair and (pair.main.frame_id, pair.extra.frame_id)


@by_name(golden("pairing")["cases"])
def test_golden(case):
    pairer, pairs, extras = Pairer(two_cameras=case["extra"] is not None), [], deque(case["extra"] or ())
    for main in case["main"]:
        pairer.add(frame(Stream.NARROW, *main))
        # The vectors come from a loop that reads the wide stream only while a main frame waits.
        while not (pair := pairer.take()) and pairer._mains and extras:
            pairer.add(frame(Stream.WIDE, *extras.popleft()))
        pairs += [[*ids(pair), pair.skewed]] if pair else []
    assert pairs == case["pairs"]


def test_the_newest_frame_wins_and_leaves_no_backlog():
    pairer = Pairer(two_cameras=True)
    for frame_id in range(1, 200):
        pairer.add(frame(Stream.NARROW, frame_id))
        pairer.add(frame(Stream.WIDE, frame_id))
    assert ids(pairer.take()) == (199, 199)
    assert pairer.take() is None


def test_a_wide_camera_that_arrives_frames_late_still_finds_partners():
    pairer, pairs = Pairer(two_cameras=True), []
    for frame_id in range(10, 30):
        pairer.add(frame(Stream.NARROW, frame_id))
        pairer.add(frame(Stream.WIDE, frame_id - 2))
        pairs += filter(None, [ids(pairer.take())])
    assert pairs == [(n, n) for n in range(10, 28)]


def test_a_wide_camera_alone_is_the_main_one():
    pairer = Pairer(two_cameras=False)
    pairer.add(frame(Stream.WIDE, 0))
    assert ids(pairer.take()) == (0, 0)


def arriving(stream, frame_id, sof_ns=None, *, at):
    return frame(stream, frame_id, sof_ns)._replace(received_ns=at * 50_000_000)


def step(pairer, *frames):
    """As the loop does when it is woken for each."""
    return [pair for pair in (pairer.add(one) or pairer.take() for one in frames) if pair]


def test_a_wide_camera_that_stops_is_given_up_on_and_taken_back():
    pairer, pairs = Pairer(two_cameras=True), []
    for n in range(1, 13):
        pairs += step(pairer, *(arriving(s, n, at=n) for s in (Stream.NARROW, Stream.WIDE)[: 1 if 3 <= n < 9 else 2]))
    assert [(pair.main.frame_id, pair.extra.stream is Stream.WIDE) for pair in pairs] == [
        *((n, True) for n in (1, 2)),
        *((n, False) for n in (6, 7, 8, 9)),
        *((n, True) for n in (10, 11, 12)),
    ]


def test_a_burst_does_not_use_up_the_patience():
    pairer = Pairer(two_cameras=True)
    assert not step(pairer, *(arriving(Stream.NARROW, n, at=1) for n in range(1, 40)))
    assert ids(*step(pairer, arriving(Stream.WIDE, 39, at=1))) == (39, 39)


@pytest.mark.parametrize("wide_first", [False, True])
def test_a_clock_that_stands_still_leaves_the_order_to_go_by(wide_first):
    pairer, streams = Pairer(two_cameras=True), (Stream.NARROW, Stream.WIDE)[:: -1 if wide_first else 1]
    pairs = [pair for n in range(9) for pair in step(pairer, *(arriving(s, n, 0, at=n) for s in streams))]
    assert list(map(ids, pairs)) == [(n, n) for n in range(9)]


@pytest.mark.parametrize("seed", range(4))
def test_whatever_came_before_sound_frames_are_soon_paired(seed):
    chance = random.Random(seed)
    for _ in range(250):
        pairer = Pairer(two_cameras=True)
        for at in range(chance.randrange(30)):
            sof_ns = chance.choice((0, 2**64 - 1, chance.randrange(4_000_000_000)))
            step(pairer, arriving(chance.choice((Stream.NARROW, Stream.WIDE)), chance.randrange(99), sof_ns, at=at))
        streams = chance.sample((Stream.NARROW, Stream.WIDE), 2)
        pairs = [pair for n in range(30, 50) for pair in step(pairer, *(arriving(s, n, at=n) for s in streams))]
        assert list(map(ids, pairs[-14:])) == [(n, n) for n in range(36, 50)]
