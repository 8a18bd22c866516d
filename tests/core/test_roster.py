"""The rules of swap and failover, one at a time."""

from dataclasses import replace
from itertools import pairwise

import pytest

from modeld.core.causes import Cause
from modeld.core.crew import Step
from tests.support.simulation import Model, Simulation


def serving(primary, fallback=None, **rules):
    return Simulation(primary, fallback, **rules).idle(0.5).run(20)


def lost(world):
    return world.ledger.dropped.total()


def test_a_candidate_takes_over_on_the_frame_after_its_history_is_full():
    world = serving(Model("old"))
    world.roster.offer(Model("new", history=30))
    first = next(frame for frame in world.run(60).published if frame.runner.model.name == "new")
    assert first.runner.frames.index(first.frame_id) == 30
    assert first.runner.inherited is world.runners[0]
    assert world.verdicts[3:] == [("new", "serving"), ("new", "proved"), ("new", "done")]
    assert (lost(world), len(world.alive)) == (0, 1)


@pytest.mark.parametrize("while_engaged", [False, True])
def test_it_waits_for_the_car_to_disengage_unless_told_otherwise(while_engaged):
    world = serving(Model("old"), swap_while_engaged=while_engaged)
    world.engaged = True
    world.roster.offer(Model("new"))
    assert world.run(100).names() == ["old", "new"][: 1 + while_engaged]
    world.engaged = False
    assert world.run(1).names() == ["old", "new"]


def test_before_the_first_frame_there_is_nothing_to_shadow():
    world = Simulation(Model("old")).idle(0.5)
    world.roster.offer(Model("new"))
    assert [(frame.runner.model.name, frame.valid) for frame in world.idle(0.5).run(1).published] == [("new", True)]
    assert world.roster.previous


def test_the_old_model_takes_back_over_on_the_very_frame_even_when_engaged():
    world = serving(Model("old"))
    world.roster.offer(Model("new", lasts=9))
    while world.run(1).names() != ["old", "new"]:
        pass
    world.engaged = True
    assert world.run(30).names() == ["old", "new", "old"]
    assert world.verdicts[-1] == ("new", "reverted")
    assert lost(world) == 0
    assert all(frame.valid for frame in world.published)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (Model("new", history=20, step_s=0.06), "cannot keep up"),
        (Model("new", step_s=0.2), "hung in a step"),
        (Model("new", load_s=9), "hung in loading"),
        (Model("new", sound=False), "hash"),
        (Model("new", lasts=2), "crashed"),
    ],
)
def test_an_unfit_candidate_is_refused_at_no_cost(model, reason):
    world = serving(Model("old"))
    world.roster.offer(model)
    assert (world.run(200).names(), lost(world), world.verdicts[-1]) == (["old"], 0, ("new", "refused"))
    assert reason in world.faults[0][2].reason


def test_a_newer_request_supersedes():
    world = serving(Model("old"))
    world.roster.offer(Model("second", history=30))
    world.run(20).roster.offer(Model("third"))
    assert world.run(60).names() == ["old", "third"]
    assert world.runners[1].closed


@pytest.mark.parametrize(("fault", "cost"), [("crash", 0), ("poisoned", 0), ("hung", 1)])
def test_the_fallback_steps_in_and_the_primary_returns(fault, cost):
    world = serving(primary := Model("primary"), Model("spare", load_s=0.3))
    world.runner(primary).crash() if fault == "crash" else setattr(world.runner(primary), fault, True)
    world.engaged = True
    assert world.run(100).names() == ["primary", "spare"]
    world.engaged = False
    assert world.run(1).names() == ["primary", "spare", "primary"]
    assert world.ledger.dropped[Cause.WORKER] == lost(world) == cost
    assert all(frame.valid for frame in world.published)


@pytest.mark.parametrize(("load_s", "names"), [(3, ["primary"]), (9, ["spare", "primary"])])
def test_a_quick_fallback_starts_the_drive_only_if_the_primary_takes_long(load_s, names):
    world = Simulation(Model("primary", load_s=load_s), Model("spare"), load_deadline_s=60).run(300)
    assert world.names() == names
    assert all(frame.valid for frame in world.published)


def test_a_fault_that_recurs_does_not_make_service_flap():
    world = serving(primary := Model("primary", lasts=200), Model("spare", load_s=0.3)).run(20_000)
    assert world.names() == ["primary", "spare", "primary", "spare"]
    starts = [runner.frames[0] for runner in world.runners if runner.model is primary and runner.frames]
    pauses = [later - earlier for earlier, later in pairwise(starts[1:])]
    assert pauses == sorted(pauses)
    assert pauses[-1] > 2000
    primary.lasts = float("inf")
    assert world.run(4000).names()[-1] == "primary"


def test_alone_it_restarts_at_once_each_time_and_is_invalid_until_full():
    world = serving(primary := Model("primary", history=8))
    for _ in range(10):
        before, lost_before = len(world.published), lost(world)
        world.runner(primary).crash()
        assert [frame.valid for frame in world.run(30).published[before:]][:9] == [False] * 8 + [True]
        assert lost(world) - lost_before <= 4


def test_a_candidate_enters_an_engaged_drive_only_if_the_primary_cannot_be_restarted():
    world = serving(primary := Model("old"))
    world.engaged = True
    world.roster.offer(Model("new"))
    world.run(20).runner(primary).crash()
    assert world.run(30).names() == ["old"]
    primary.sound = False
    world.runner(primary).crash()
    assert world.run(30).names() == ["old", "new"]


def test_a_slow_device_gets_a_longer_deadline():
    world = Simulation(Model("slow", step_s=0.3)).idle(0.01)
    world.runners[0].pending = 0.02, world.runners[0].pending[1]._replace(step_s=0.3)
    assert world.idle(1).run(30).published
    assert world.faults == []


def shadowing(model, frames=5):
    world = serving(Model("old"))
    world.roster.offer(model)
    while not world.run(1).roster.candidate.frames >= frames:
        pass
    return world, world.roster.candidate


@pytest.mark.parametrize(("step", "frames"), [(Step.GOOD, 6), (Step.SKIPPED, 5), (Step.OVERWRITTEN, 0)])
def test_only_sound_steps_fill_a_history(step, frames):
    world, _ = shadowing(new := Model("new", history=30))
    world.runner(new).next_step = step
    assert world.run(1).roster.candidate.frames == frames


def test_a_step_from_before_a_camera_restart_is_not_counted():
    world, seat = shadowing(Model("new", history=30))
    assert (world.crew.swapping, world.crew.busy_with) == (True, Cause.SWAP)
    world.restart_camera()
    world.engaged = True
    assert (world.idle(0.2).crew.swapping, seat.frames) == (False, 0)


def test_lapses_far_apart_are_forgiven():
    world = serving(Model("primary"), spare := Model("spare", load_s=0.3))
    for _ in range(5):
        spare.step_s = 0.09
        assert not world.run(11).roster.fallback.full
        spare.step_s = 0.002
        assert world.run(20).roster.fallback.full
    assert world.faults == []


def test_a_model_that_lags_does_not_take_over_until_it_has_caught_up():
    world = serving(primary := Model("primary"), Model("spare", load_s=0.3))
    world.engaged = True
    world.runner(primary).crash()
    world.roster.offer(new := Model("new"))
    world.run(40)
    primary.step_s = new.step_s = 0.06
    world.run(3).engaged = False
    assert world.run(5).names() == ["primary", "spare"]


def test_a_vacancy_goes_to_whichever_has_its_history():
    world = serving(old := Model("old", history=40), Model("spare", load_s=0.3)).run(30)
    world.roster.offer(new := Model("new"))
    world.roster.rules = replace(world.roster.rules, probation_frames=500)
    world.run(20).runner(old).crash()
    world.run(35).runner(new).crash()
    assert world.run(2).names() == ["old", "new", "spare"]
    assert all(frame.valid for frame in world.published)


def test_failures_ten_minutes_apart_count_as_first_ones():
    world = serving(Model("primary", lasts=12_100), Model("spare", load_s=0.3)).run(24_500)
    assert world.names() == ["primary", "spare"] * 2 + ["primary"]


def test_it_does_not_go_back_to_a_model_that_cannot_be_loaded():
    world = serving(old := Model("old"), probation_frames=500)
    world.roster.offer(new := Model("new"))
    old.sound = False
    world.run(20).runner(old).crash()
    world.run(60).runner(new).crash()
    assert world.run(30).published[-1].frame_id == world.frame_id
    assert world.names() == ["old", "new"]


def test_a_first_model_that_keeps_failing_is_reported_once_and_still_restarted():
    world = Simulation(model := Model("first", lasts=3)).run(400)
    assert [verdict for _, verdict in world.verdicts] == ["serving", "done", "failing", "proved"]
    model.lasts = float("inf")
    assert world.run(400).published[-1].valid


def test_a_worker_that_cannot_be_started_harms_nothing_else():
    world = serving(Model("old"))
    world.exhausted = True
    world.roster.offer(Model("new"))
    assert (world.run(20).names(), lost(world), world.verdicts[-1]) == (["old"], 0, ("new", "refused"))
