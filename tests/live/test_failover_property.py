"""Swap and failover under random requests, faults, restarts, parking and driving.

The simulation checks each frame's own invariants, and that the last model that proved itself is never dropped.
"""

import math
import random

import pytest

from modeld.core.timing import Cause
from modeld.live import failover
from modeld.live.failover import FINAL_PHASES, TRANSITIONS, Blame, Verdict
from modeld.live.pool import Fault
from modeld.selection import Choice, Selection
from modeld.store.entry import LocalModel
from tests.support.simulation import Model, Simulation

EVENTS = (
    *("request", "offer", "offer", "offer", "cancel", "restart manager"),
    *("crash", "crash", "freeze", "poison", "gpu error", "rot", "limit"),
    *("engage", "restart camera", "park"),
)


def random_model(dice, name):
    step_s, lasts = dice.choice([0.002, 0.002, 0.02, 0.07]), dice.choice([math.inf] * 3 + [dice.randint(0, 12)])
    return Model(name, dice.randint(1, 8), dice.uniform(0.01, 0.4), step_s, dice.random() > 0.15, lasts)


class Remembering(Simulation):
    """It also keeps choice.json's content as the manager does, and can be restarted from that."""

    def __init__(self, *models, choice=Choice(), **rules):  # noqa: B008
        self.choice, self.rules = choice, rules
        super().__init__(*models, **rules)

    def request(self, model):
        if model.name not in self.slots:
            self._remember(model.name)
        super().request(model)

    def restarted(self):
        """It starts with the latest choice, and goes on to the next if that keeps failing."""
        first, *others = (self.models[selection.request] for selection in self.choice.candidates(None))
        sim = Remembering(first, choice=self.choice, **self.rules).run(200)
        for model in others:
            if sim.outcomes[-1][1] in ("failing", "refused"):
                sim.offer(model).run(200)
        return sim

    def _remember(self, name):
        if not self.choice.find(name):
            self.choice = self.choice.asked(Selection(request=name, model=LocalModel(path=f"/{name}")))

    def _report(self, slot, verdict):
        super()._report(slot, verdict)
        serving = self.slot("primary") and self.slot("primary").name
        if verdict == "proved":
            self._remember(slot.request)
            self.choice = self.choice.served(slot.request)
        elif verdict != "serving":
            self.choice = self.choice.failed(slot.request, reverted=verdict == "reverted", serving=serving)
        if self.last_proved:
            assert self.last_proved.request in [selection.request for selection in self.choice.candidates(None)]
            assert self.last_proved.request in [selection.request for selection in self.choice.needed]


def disturb(dice, sim):
    victim, pending = dice.choice(sim.alive or [None]), next(iter(sim.failover.pending), None)
    match event := dice.choice(EVENTS):
        case "request":
            sim.request(random_model(dice, str(len(sim.models))))
        case "offer":
            waiting = pending and pending.phase == "preparing" and sim.models[pending.name]
            sim.offer(model := waiting or random_model(dice, str(len(sim.models))))
            model.device_errors = dice.choice([0, 0, 0, 1, 5])
        case "cancel" if pending:
            sim.failover.cancelled(pending.request, pending.name, "cancelled")
        case "restart manager" if slot := pending or sim.slot("primary"):  # it offers again what it finds
            sim.failover.offered(sim.models[slot.name].offer)
        case "crash" if victim:
            victim.crash()
        case "freeze" if victim:
            victim.hung = True
        case "poison" if victim:
            victim.poisoned = True
        case "gpu error" if victim:
            victim.crash(Fault("the GPU failed", Blame.DEVICE, ValueError()))
        case "rot":
            dice.choice(list(sim.models.values())).sound = dice.random() < 0.5
        case "limit":
            sim.exhausted = not sim.exhausted
        case "engage":
            sim.engaged = not sim.engaged
        case "restart camera":
            sim.restart_camera()
        case "park":
            sim.engaged = False
            sim.idle(6)
    return event


def mend(sim):
    """The machine recovers. Models that always crash stay as they are, unless none has ever proved itself."""
    sim.engaged = sim.exhausted = False
    for model in sim.models.values():
        model.sound, model.step_s, model.device_errors = True, 0.002, 0
        if not sim.failover.rules.probation_frames or model.lasts >= sim.failover.rules.probation_frames:
            model.lasts = math.inf
        if not sim.last_proved:
            model.lasts = math.inf
    for slot in sim.failover.pending:
        sim.failover.offered(sim.models[slot.name].offer)


def until_a_primary_serves_well(sim):
    for _ in range(200):
        frames, primary = sim.run(25).published[-25:], sim.slot("primary")
        latest = [frame.frame_id for frame in frames] == list(range(sim.frame_id - 24, sim.frame_id + 1))
        served = all(frame.valid and frame.process is frames[0].process for frame in frames)
        if latest and served and frames[0].process.model.name == primary.name and not sim.failover.pending:
            return
        sim.idle(2)
    pytest.fail("no chosen model came back")


def drive(seed):
    dice = random.Random(seed)
    models = [Model("first"), *[random_model(dice, "fallback")] * dice.randint(0, 1)]
    sim = Remembering(*models, probation_frames=dice.choice([0, 5, 20]), swap_while_engaged=dice.random() < 0.2)
    if dice.random() < 0.2:  # overtaken while it loads
        models[0].sound, models[0].load_s = dice.random() < 0.5, dice.choice([0.05, 0.2])
        sim.offer(Model("second", load_s=dice.choice([0.01, 0.04, 0.1])))
    sim.idle(0.5).run(1)
    events = {sim.run(dice.randint(0, 7)) and disturb(dice, sim) for _ in range(14)}

    if not events & {"restart camera", "park"}:  # across those, ids mean nothing
        tracker, first = sim.tracker, sim.published[0].frame_id
        assert tracker.published + tracker.dropped.total() == sim.frame_id - first + 1
        assert set(tracker.dropped) <= {Cause.WORKER}

    mend(sim)
    if sim.last_proved and dice.random() < 0.2:
        assert sim.restarted().last_proved, "after a restart, no model proved itself again"
    if dice.random() < 0.3:
        # Every request gets an answer while parked, too. A frozen worker is found out only by its next task.
        sim.restart_camera()
        assert all(slot.phase in (*FINAL_PHASES, "probation") for slot in sim.idle(200).slots.values())
    until_a_primary_serves_well(sim)

    for name, slot in sim.slots.items():
        assert slot.phase in FINAL_PHASES, "a request never ended"
        assert slot.phase != "done" or (name, "serving") in sim.outcomes, "a model that never served is done"
        assert sum(sim.outcomes.count((name, end)) for end in ("refused", "reverted")) <= 1
    assert sim.slot("primary").phase == "done"
    assert not sim.slot("previous")
    sim.pool.close()
    assert all(process.killed for process in sim.processes)
    return sim


def test_the_rules_hold_in_every_order(long, monkeypatch):
    outcomes, reasons, taken, apply = set(), set(), set(), failover.Failover._apply

    def noting(self, slot, event, *reason):
        taken.add((slot.state, event))
        apply(self, slot, event, *reason)

    monkeypatch.setattr(failover.Failover, "_apply", noting)
    for seed in range(20_000 if long else 500):
        try:
            sim = drive(seed)
        except BaseException as error:
            error.add_note(f"seed {seed}")
            raise
        outcomes |= {outcome for _, outcome in sim.outcomes}
        reasons |= {fault.reason.partition(" for ")[0] for fault in sim.faults}
    assert outcomes == set(Verdict)
    assert len(reasons) >= 8, reasons
    if long:
        assert taken == {(state, event) for state, row in TRANSITIONS.items() for event in row}
