"""The rules of swap and failover, one at a time."""

from dataclasses import replace
from itertools import pairwise

import pytest

from modeld.core.timing import Cause
from modeld.live.failover import TRANSITIONS, Blame, Event, Failover, State
from modeld.live.pool import Fault
from tests.support.data import ROOT
from tests.support.simulation import RULES, Model, Simulation


def serving(primary, fallback=None, **rules):
    return Simulation(primary, fallback, **rules).idle(0.5).run(20)


def lost(sim):
    return sim.tracker.dropped.total()


def test_a_candidate_takes_over_on_the_frame_after_its_history_is_full():
    sim = serving(Model("old"))
    sim.offer(Model("new", history=30))
    first = next(frame for frame in sim.run(60).published if frame.process.model.name == "new")
    assert first.process.frames.index(first.frame_id) == 30
    assert first.process.session.inherited is sim.processes[0].session
    assert sim.outcomes[2:] == [("new", "serving"), ("new", "proved")]
    assert sim.phase("new") == "done"
    assert (lost(sim), len(sim.alive)) == (0, 1)


@pytest.mark.parametrize("while_engaged", [False, True])
def test_it_waits_for_the_car_to_disengage_unless_told_otherwise(while_engaged):
    sim = serving(Model("old"), swap_while_engaged=while_engaged)
    sim.engaged = True
    sim.offer(Model("new"))
    assert sim.run(100).names() == ["old", "new"][: 1 + while_engaged]
    sim.engaged = False
    assert sim.run(1).names() == ["old", "new"]


def test_before_the_first_frame_there_is_nothing_to_shadow():
    sim = Simulation(Model("old")).idle(0.5)
    sim.offer(Model("new"))
    assert [(frame.process.model.name, frame.valid) for frame in sim.idle(0.5).run(1).published] == [("new", True)]
    assert sim.slot("previous")


def test_the_old_model_takes_back_over_on_the_very_frame_even_when_engaged():
    sim = serving(Model("old"))
    sim.offer(Model("new", lasts=9))
    while sim.run(1).names() != ["old", "new"]:
        pass
    sim.engaged = True
    assert sim.run(30).names() == ["old", "new", "old"]
    assert sim.outcomes[-1] == ("new", "reverted")
    assert lost(sim) == 0
    assert all(frame.valid for frame in sim.published)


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
    sim = serving(Model("old"))
    sim.offer(model)
    assert (sim.run(200).names(), lost(sim), sim.outcomes[-1]) == (["old"], 0, ("new", "refused"))
    assert reason in sim.faults[0].reason


def test_a_newer_request_supersedes():
    sim = serving(Model("old"))
    sim.offer(Model("second", history=30))
    sim.run(20).offer(Model("third"))
    assert sim.run(60).names() == ["old", "third"]
    assert sim.processes[1].killed


@pytest.mark.parametrize(("fault", "cost"), [("crash", 0), ("poisoned", 0), ("hung", 1)])
def test_the_fallback_steps_in_and_the_primary_returns(fault, cost):
    sim = serving(primary := Model("primary"), Model("spare", load_s=0.3))
    sim.process(primary).crash() if fault == "crash" else setattr(sim.process(primary), fault, True)
    sim.engaged = True
    assert sim.run(100).names() == ["primary", "spare"]
    sim.engaged = False
    assert sim.run(1).names() == ["primary", "spare", "primary"]
    assert sim.tracker.dropped[Cause.WORKER] == lost(sim) == cost
    assert all(frame.valid for frame in sim.published)


@pytest.mark.parametrize(("load_s", "names"), [(3, ["primary"]), (9, ["spare", "primary"])])
def test_a_quick_fallback_starts_the_drive_only_if_the_primary_takes_long(load_s, names):
    sim = Simulation(Model("primary", load_s=load_s), Model("spare"), load_deadline_s=60).run(300)
    assert sim.names() == names
    assert all(frame.valid for frame in sim.published)


def test_a_fault_that_recurs_does_not_make_service_flap():
    sim = serving(primary := Model("primary", lasts=200), Model("spare", load_s=0.3)).run(20_000)
    assert sim.names() == ["primary", "spare", "primary", "spare"]
    starts = [process.frames[0] for process in sim.processes if process.model is primary and process.frames]
    pauses = [later - earlier for earlier, later in pairwise(starts[1:])]
    assert pauses == sorted(pauses)
    assert pauses[-1] > 2000
    primary.lasts = float("inf")
    assert sim.run(4000).names()[-1] == "primary"


def test_alone_it_restarts_at_once_each_time_and_is_invalid_until_full():
    sim = serving(primary := Model("primary", history=8))
    for _ in range(10):
        before, lost_before = len(sim.published), lost(sim)
        sim.process(primary).crash()
        assert [frame.valid for frame in sim.run(30).published[before:]][:9] == [False] * 8 + [True]
        assert lost(sim) - lost_before <= 4


def test_a_candidate_enters_an_engaged_drive_only_if_the_primary_cannot_be_restarted():
    sim = serving(primary := Model("old"))
    sim.engaged = True
    sim.offer(Model("new"))
    sim.run(20).process(primary).crash()
    assert sim.run(30).names() == ["old"]
    primary.sound = False
    sim.process(primary).crash()
    assert sim.run(30).names() == ["old", "new"]


def test_a_slow_device_gets_a_longer_deadline():
    sim = Simulation(Model("slow", step_s=0.3)).idle(0.01)
    sim.processes[0].pending = 0.02, sim.processes[0].pending[1]._replace(step_s=0.3)
    assert sim.idle(1).run(30).published
    assert sim.faults == []


def shadowing(model, frames=5):
    sim = serving(Model("old"))
    sim.offer(model)
    while not sim.run(1).slot("candidate").steps >= frames:
        pass
    return sim, sim.slot("candidate")


@pytest.mark.parametrize(("step", "frames"), [("sound", 6), ("skipped", 5), ("overwritten", 0)])
def test_only_sound_steps_fill_a_history(step, frames):
    sim, slot = shadowing(new := Model("new", history=30))
    sim.idle(0.01)
    had = slot.history.frames
    sim.process(new).skip_next = step == "skipped"
    sim.overwritten = {sim.frame_id + 1} if step == "overwritten" else set()
    sim.run(1).idle(0.01)
    assert slot.history.frames == (frames and had + frames - 5)


def test_a_step_from_before_a_camera_restart_is_not_counted():
    sim, slot = shadowing(Model("new", history=30))
    assert (sim.pool.swapping, sim.pool.busy_with) == (True, Cause.SWAP)
    sim.restart_camera()
    sim.engaged = True
    assert (sim.idle(0.2).pool.swapping, slot.history.frames) == (False, 0)


def test_lapses_far_apart_are_forgiven():
    sim = serving(Model("primary"), spare := Model("spare", load_s=0.3))
    for _ in range(5):
        spare.step_s = 0.09
        assert not sim.run(11).slot("fallback").history.full
        spare.step_s = 0.002
        assert sim.run(20).slot("fallback").history.full
    assert sim.faults == []


def test_a_model_that_lags_does_not_take_over_until_it_has_caught_up():
    sim = serving(primary := Model("primary"), Model("spare", load_s=0.3))
    sim.engaged = True
    sim.process(primary).crash()
    sim.offer(new := Model("new"))
    sim.run(40)
    primary.step_s = new.step_s = 0.06
    sim.run(3).engaged = False
    assert sim.run(5).names() == ["primary", "spare"]


def test_a_vacancy_goes_to_whichever_has_its_history():
    sim = serving(old := Model("old", history=40), Model("spare", load_s=0.3)).run(30)
    sim.offer(new := Model("new"))
    sim.failover.rules = replace(sim.failover.rules, probation_frames=500)
    sim.run(20).process(old).crash()
    sim.run(35).process(new).crash()
    assert sim.run(2).names() == ["old", "new", "spare"]
    assert all(frame.valid for frame in sim.published)


def test_failures_ten_minutes_apart_count_as_first_ones():
    sim = serving(Model("primary", lasts=12_100), Model("spare", load_s=0.3)).run(24_500)
    assert sim.names() == ["primary", "spare"] * 2 + ["primary"]


def test_it_does_not_go_back_to_a_model_that_cannot_be_loaded():
    sim = serving(old := Model("old"), probation_frames=500)
    sim.offer(new := Model("new"))
    old.sound = False
    sim.run(20).process(old).crash()
    sim.run(60).process(new).crash()
    assert sim.run(30).published[-1].frame_id == sim.frame_id
    assert sim.names() == ["old", "new"]


def test_a_first_model_that_keeps_failing_is_reported_once_and_still_restarted():
    sim = Simulation(model := Model("first", lasts=3)).run(400)
    assert [outcome for _, outcome in sim.outcomes] == ["serving", "failing"]  # short lives do not add up to a proof
    model.lasts = float("inf")
    assert sim.run(400).published[-1].valid
    assert sim.outcomes[-1] == ("first", "proved")


def test_a_worker_that_cannot_be_started_harms_nothing_else():
    sim = serving(Model("old"))
    sim.exhausted = True
    sim.offer(Model("new"))
    assert (sim.run(100).names(), lost(sim), sim.outcomes[-1]) == (["old"], 0, ("new", "refused"))


@pytest.mark.parametrize("choices", [2, 3])
def test_the_proved_model_outlasts_any_number_of_choices_made_while_parked(choices):
    sim = serving(Model("proved"), probation_frames=15).idle(6)
    for number in range(choices):
        sim.offer(Model(f"bad {number}", lasts=12)).idle(1)
    assert sim.run(60).names() == ["proved", f"bad {choices - 1}", "proved"]
    assert [sim.phase(f"bad {number}") for number in range(choices)] == [*["superseded"] * (choices - 1), "reverted"]


def test_a_proved_model_that_is_down_is_kept_too():
    sim = serving(proved := Model("proved"))
    proved.sound = False
    sim.process(proved).crash()
    sim.run(40).offer(Model("bad", lasts=8)).run(20)
    proved.sound = True
    assert sim.run(3000).names()[-1] == "proved"


def test_after_a_drive_has_ended_a_candidate_takes_over_without_frames():
    sim = serving(Model("old")).offer(Model("new", history=30))
    assert sim.idle(4).phase("new") == "shadowing"
    assert sim.idle(2).phase("new") == "probation"
    assert (sim.run(15).phase("new"), sim.published[-15].valid) == ("done", True)


@pytest.mark.parametrize(("errors", "phase"), [(1, "done"), (2, "done"), (3, "refused")])
def test_a_gpu_error_while_loading_is_tried_again(errors, phase):
    sim = serving(Model("old")).offer(Model("new", device_errors=errors))
    assert (sim.run(200).phase("new"), lost(sim)) == (phase, 0)


def test_a_gpu_error_in_a_step_counts_as_a_failure_and_a_refused_file_does_not():
    sim = serving(old := Model("old")).offer(Model("rotten", sound=False)).run(20)
    assert sim.pool.failures == 0
    sim.process(old).crash(Fault("the GPU failed", Blame.DEVICE, ValueError()))
    assert sim.run(20).pool.failures == 1


def test_every_state_can_be_reached_and_every_request_can_end():
    def reachable(*starts):
        found = list(starts)
        for state in found:
            found += {after for after in TRANSITIONS.get(state, {}).values() if after not in found}
        return set(found)

    requested = reachable(State.PREPARING)
    assert requested | reachable(State.FALLBACK_DOWN) == set(State)
    assert all(reachable(state) - TRANSITIONS.keys() for state in requested)
    assert {event for row in TRANSITIONS.values() for event in row} == set(Event)


def test_much_rubbish_pushes_out_neither_a_pending_request_nor_its_end():
    failover = Failover(RULES, None, lambda *_: None)
    slot = failover.requested("wanted", "wanted")
    for number in range(50):
        failover.cancelled(str(number), "rubbish", "it is no model")
    assert (slot.state, len(failover.slots)) == (State.PREPARING, 9)
    failover.cancelled("wanted", "wanted", "cancelled")
    assert (slot in failover.slots, slot.phase) == (True, "refused")


def diagram():
    """The fallback's three states are left to the text."""
    lines = ["stateDiagram-v2", f"    [*] --> {State.PREPARING.name}"]
    for state, row in TRANSITIONS.items():
        for after in dict.fromkeys(row.values()) if state.role != "fallback" else ():
            events = ", ".join(event.name.lower().replace("_", " ") for event in row if row[event] is after)
            lines.append(f"    {state.name} --> {after.name}: {events}")
    return "\n".join(lines)


def test_the_manuals_diagram_is_the_table():
    assert f"```mermaid\n{diagram()}\n```" in (ROOT / "docs" / "swapping.md").read_text(), diagram()


@pytest.mark.parametrize(("lasts", "answer"), [(1000, "serving"), (2, "failing")])
def test_an_offer_of_the_primary_itself_is_answered(lasts, answer):
    sim = Simulation(model := Model("only", lasts=lasts)).idle(0.5).run(100)
    sim.outcomes.clear()
    assert sim.offer(model).outcomes == [("only", answer)]


def test_a_candidate_that_met_gpu_errors_in_the_shadow_still_takes_over_while_parked():
    sim = serving(Model("old"))
    sim.offer(new := Model("new", history=100))
    for _ in range(2):
        sim.run(40).process(new).crash(Fault("the GPU failed", Blame.DEVICE, ValueError()))
    assert sim.idle(10).phase("new") == "probation"
