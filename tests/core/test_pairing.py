from collections import deque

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
    assert len(pairs) >= 8
    assert all(main == extra for main, extra in pairs)


def test_a_wide_camera_alone_is_the_main_one():
    pairer = Pairer(two_cameras=False)
    pairer.add(frame(Stream.WIDE, 0))
    assert ids(pairer.take()) == (0, 0)
