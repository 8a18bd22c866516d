from itertools import accumulate

import pytest

from modeld.core.behaviour import STEP_NS
from modeld.core.causes import STAGES, Cause, Ledger
from modeld.core.pairing import Frame

MS = 1_000_000


def publish(ledger, frame_id, heard=(), late_ms=0, readings=1, worker=None, overwritten=False, **stages_ms):
    received_ns, ledger.readings = frame_id * STEP_NS + late_ms * MS, readings
    marks = list(accumulate((stages_ms.get(stage, 0.1) * MS for stage in STAGES), initial=received_ns))
    frame = Frame(0, None, frame_id, frame_id * STEP_NS, 0, 0, received_ns)
    return ledger.account(frame, [*heard, frame_id], marks, worker, overwritten=overwritten)


@pytest.fixture
def ledger():
    ledger = Ledger(STEP_NS)
    assert publish(ledger, 10) == (Cause.NONE, {})
    return ledger


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ({"inference": 40, "late_ms": 20}, Cause.NONE),
        ({"late_ms": 30}, Cause.CAMERA),
        ({"pair": 45, "inference": 10}, Cause.PAIRING),
        ({"overwritten": True}, Cause.OVERWRITTEN),
        ({"dispatch": 20, "inference": 20, "pair": 30}, Cause.WORKER),
        ({"publish": 60}, Cause.PUBLISH),
        ({"inference": 60, "worker": Cause.SWAP}, Cause.SWAP),
    ],
)
def test_a_late_frames_cause(ledger, how, cause):
    assert publish(ledger, 11, **how) == (cause, {})
    assert ledger.late[cause] >= 1


def test_a_frame_that_waited_for_the_one_before_shares_its_cause(ledger):
    publish(ledger, 11, inference=90)
    assert publish(ledger, 12, late_ms=40).cause is Cause.WORKER


def test_each_missing_frame_has_its_own_cause(ledger):
    assert publish(ledger, 15, heard=[11, 12], readings=3).dropped == {Cause.PAIRING: 2, Cause.CAMERA: 2}
    publish(ledger, 16, inference=160)
    assert publish(ledger, 19, heard=[17, 18]).dropped == {Cause.WORKER: 2}
    assert publish(ledger, 22, heard=[20, 21]).dropped == {Cause.PUBLISH: 2}  # the loop was stalled while idle
    ledger.unpublished(Frame(0, None, 24, 24 * STEP_NS, 0), [24], None)
    assert publish(ledger, 25).dropped == {Cause.CAMERA: 2}
    assert ledger.published + ledger.dropped.total() == 16


def test_frames_before_the_first_output_and_across_a_restart_are_not_missing(ledger):
    ledger.new_drive()
    ledger.unpublished(Frame(0, None, 500, 0, 0), [500], Cause.WORKER)
    assert publish(ledger, 502).dropped == ledger.dropped == {}
