"""Swap and failover under random faults. Each frame's own invariants are checked by the simulation."""

import random
from typing import get_args

import pytest

from modeld.core.causes import Cause
from modeld.core.roster import Verdict
from tests.support.simulation import Model, Simulation


def random_model(dice, name):
    step_s = dice.choice([0.002, 0.002, 0.02, 0.07])
    return Model(name, dice.randint(1, 8), dice.uniform(0.01, 0.4), step_s, sound=dice.random() > 0.15)


def disturb(dice, world, models):
    victim = dice.choice(world.alive or [None])
    match dice.choice(["crash", "hang", "poison", "rot", "offer", "offer", "withdraw", "engage", "camera", "limit"]):
        case "crash" if victim:
            victim.crash()
        case "hang" if victim:
            victim.hung = True
        case "poison" if victim:
            victim.poisoned = True
        case "rot":
            dice.choice(models).sound = dice.random() < 0.5
        case "offer":
            models.append(random_model(dice, str(len(models))))
            world.roster.offer(models[-1])
        case "withdraw":
            world.roster.withdraw()
        case "engage":
            world.engaged = not world.engaged
        case "limit":
            world.exhausted = not world.exhausted
        case "camera":
            world.restart_camera()
            return 1
    return 0


def drive(seed):
    dice = random.Random(seed)
    models = [Model("first"), *[random_model(dice, "spare")] * dice.randint(0, 1)]
    world = Simulation(*models, probation_frames=dice.choice([0, 5, 20]), swap_while_engaged=dice.random() < 0.2)
    if dice.random() < 0.05:  # overtaken while it loads
        world.roster.offer(quick := Model("quick", load_s=0.01))
        models.append(quick)
    world.idle(0.5).run(1)
    restarts = sum(world.run(dice.randint(0, 7)) and disturb(dice, world, models) for _ in range(12))

    if not restarts:  # across one, ids mean nothing
        ledger, first = world.ledger, world.published[0].frame_id
        assert ledger.published + ledger.dropped.total() == world.frame_id - first + 1
        assert set(ledger.dropped) <= {Cause.WORKER}

    world.engaged = world.exhausted = False
    for model in models:
        model.sound, model.step_s = True, 0.002
    for _ in range(40):
        frames, primary = world.run(5).published[-5:], world.roster.primary
        latest = [frame.frame_id for frame in frames] == list(range(world.frame_id - 4, world.frame_id + 1))
        if latest and all(frame.valid and frame.runner.model is primary.model for frame in frames):
            break
        world.idle(2)
    else:
        pytest.fail("the chosen model never came back")
    world.roster.withdraw()
    world.run(21)  # the longest probation
    for name in {name for name, verdict in world.verdicts if verdict == "serving"}:
        assert sum(world.verdicts.count((name, end)) for end in ("done", "reverted", "refused")) == 1
    world.crew.close()
    assert all(runner.closed for runner in world.runners)
    return world


def test_the_invariants_hold_under_random_faults(long):
    verdicts, reasons = set(), set()
    for seed in range(20_000 if long else 700):
        try:
            world = drive(seed)
        except BaseException as error:
            error.add_note(f"seed {seed}")
            raise
        verdicts |= {verdict for _, verdict in world.verdicts}
        reasons |= {fault.reason.partition(" for ")[0] for _, _, fault in world.faults}
    assert verdicts == set(get_args(Verdict))
    assert len(reasons) >= 7, reasons
