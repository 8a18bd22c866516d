"""The daemon's pipeline, run on ticks as fast as it goes."""

import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from modeld.bus.driver_state import driver_state
from modeld.bus.inputs import apply_event
from modeld.bus.outputs import Messages
from modeld.core.calibrator import Calibrator
from modeld.core.driver import driver_inputs
from modeld.core.inputs import World
from modeld.core.pipeline import Pipeline
from modeld.engines.base import Engine
from modeld.models.contract import Contract
from modeld.replay.notes import Notes
from modeld.replay.ticks import Logged, Tick
from modeld.settings import Settings

_PUBLISHED_AFTER_NS = 20_000_000
"""Outputs are stamped this long after their frame, as in openpilot's own replay."""


class Model(NamedTuple):
    contract: Contract
    engine: Engine


class Moment(NamedTuple):
    """A tick, with what was known when its frame ended."""

    tick: Tick
    world: World
    """The same object for every tick, so it holds only until the next."""
    outputs: tuple[bytes, ...] = ()
    """What the driving model published, `modelV2` first."""
    driver_states: tuple[bytes, ...] = ()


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
    moments: Iterable[Moment], model: Model, settings: Settings, calibrator: Calibrator | None, notes: Notes
) -> Iterator[Moment]:
    """One drive, from an empty history."""
    (contract, engine), clock = model, time.monotonic_ns
    pipeline = Pipeline(contract.heads, contract.behaviour, settings.optics, view=contract.view)
    messages = Messages.of(contract, pipeline, with_raw=settings.raw_predictions)
    engine.reset()
    for moment in moments:
        tick, world, pair, started_ns = moment.tick, moment.world, moment.tick.pair, clock()
        step = tick.shots[0].image, tick.shots[-1].image, pipeline.prepare(pair, world)
        if pipeline.skips(pair):
            notes.warn(f"{tick.segment}: the frame after each gap has no output, as in behaviour {contract.behaviour}")
            engine.skip(*step)
            yield moment
            continue
        prepared_ns = clock()
        raw = engine.step(*step)
        stepped_ns = clock()
        if (result := pipeline.conclude(pair, world, raw)) is None:
            notes.warn(
                f"{tick.segment}: the model's output was not finite; such frames are left out and empty the history"
            )
            engine.reset()
            yield moment
            continue
        decoded_ns, stamp_ns = clock(), pair.main.eof_ns + _PUBLISHED_AFTER_NS
        outputs = [bytes(data) for _, data in messages.outputs(result, stamp_ns, (decoded_ns - prepared_ns) / 1e9)]
        # There is no camera to wait for, and no worker to wake.
        marks = (started_ns, started_ns, prepared_ns, prepared_ns, stepped_ns, stepped_ns, decoded_ns, clock())
        yield moment._replace(outputs=(*outputs, bytes(messages.timing(result, stamp_ns, marks))))
        if calibrator:
            calibrator.update(world, result.prediction.pose, result.prediction.pose_std)


def monitor_driver(moments: Iterable[Moment], model: Model, settings: Settings, notes: Notes) -> Iterator[Moment]:
    heads = model.contract.heads
    for moment in moments:
        states = []
        for frame, image in moment.tick.driver_shots:
            started_s = time.monotonic()
            raw = model.engine.step(image, image, driver_inputs(frame.layout, moment.world))
            times = frame.eof_ns + _PUBLISHED_AFTER_NS, time.monotonic() - started_s
            if state := driver_state(raw, heads, frame.frame_id, *times, with_raw=settings.raw_predictions):
                states.append(state)
            else:
                notes.warn(f"{moment.tick.segment}: driver frames whose output was not finite are left out")
        yield moment._replace(driver_states=tuple(states))
