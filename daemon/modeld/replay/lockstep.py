"""The daemon's pipeline, run on ticks as fast as it goes."""

import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from modeld.bus.inputs import apply_event
from modeld.bus.outputs import Messages
from modeld.core.calibrator import Calibrator
from modeld.core.inputs import World
from modeld.core.optics import Optics
from modeld.core.pipeline import Pipeline
from modeld.engines.base import Engine
from modeld.models.contract import Contract
from modeld.replay.notes import Notes
from modeld.replay.ticks import Logged, Tick

_PUBLISHED_AFTER_NS = 20_000_000
"""Outputs are stamped this long after their frame, as in openpilot's own replay."""


class Moment(NamedTuple):
    """A tick, with what was known when its frame ended."""

    tick: Tick
    world: World
    """The same object for every tick, so it holds only until the next."""
    outputs: tuple[bytes, ...] = ()
    """What the model published, `modelV2` first."""


def moments_of(ticks: Iterable[Tick], world: World, calibrator: Calibrator | None = None) -> Iterator[Moment]:
    """With a calibrator, the recording's calibration only gives the starting point."""
    for tick in ticks:
        if calibrator and world.calibration:
            estimate = Logged.made(tick.pair.main.sof_ns, "liveCalibration", {"rpyCalib": list(world.calibration)})
            others = [event for event in tick.events if event.service != "liveCalibration"]
            tick = tick._replace(events=[*others, estimate])
        for event in tick.events:
            apply_event(world, event.service, event.data)
        yield Moment(tick, world)


def run_model(
    moments: Iterable[Moment],
    contract: Contract,
    engine: Engine,
    optics: Optics,
    calibrator: Calibrator | None,
    notes: Notes,
) -> Iterator[Moment]:
    """One drive, from an empty history."""
    pipeline, clock = Pipeline(contract.heads, contract.behaviour, optics), time.monotonic_ns
    messages = Messages(pipeline.decoder.positions)
    engine.reset()
    for tick, world, _ in moments:
        pair, started_ns = tick.pair, clock()
        inputs = pipeline.prepare(pair, world)
        prepared_ns = clock()
        raw = engine.step(tick.shots[0].image, tick.shots[-1].image, inputs)
        stepped_ns = clock()
        if (result := pipeline.conclude(pair, world, raw)) is None:
            notes.warn(
                f"{tick.segment}: the model's output was not finite; such frames are left out and empty the history"
            )
            engine.reset()
            yield Moment(tick, world)
            continue
        decoded_ns, stamp_ns = clock(), pair.main.eof_ns + _PUBLISHED_AFTER_NS
        outputs = [bytes(data) for _, data in messages.outputs(result, stamp_ns, (decoded_ns - prepared_ns) / 1e9)]
        # There is no camera to wait for, and no worker to wake.
        marks = (started_ns, started_ns, prepared_ns, prepared_ns, stepped_ns, stepped_ns, decoded_ns, clock())
        yield Moment(tick, world, (*outputs, bytes(messages.timing(result, stamp_ns, marks))))
        if calibrator:
            calibrator.update(world, result.prediction.pose, result.prediction.pose_std)
