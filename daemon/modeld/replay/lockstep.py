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
from modeld.core.pipeline import Pipeline, Result
from modeld.engines.base import Engine
from modeld.models.contract import Contract
from modeld.replay.notes import Notes
from modeld.replay.ticks import Logged, Tick
from modeld.settings import Settings

_PUBLISHED_AFTER_NS = 20_000_000
"""Outputs are stamped this long after their frame, as in openpilot's own replay."""
_MAX_GAP_FRAMES = 20
"""After a longer gap, the history is of another place."""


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
    filled: bool = True
    """Whether the driving model had its whole history."""
    finite: bool = True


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


class Stepper:
    """One model through one drive, from an empty history."""

    def __init__(self, model: Model, settings: Settings, notes: Notes) -> None:
        (self._contract, self._engine), self._notes = model, notes
        self._pipeline = Pipeline(
            model.contract.heads, model.contract.behaviour, settings.optics, view=model.contract.view
        )
        self._messages = Messages.of(model.contract, self._pipeline, with_raw=settings.raw_predictions)
        self._unfilled = self._history_steps = model.contract.history_steps
        self._last_id: int | None = None
        self._result: Result | None = None
        self._engine.reset()

    def step(self, moment: Moment) -> Moment:
        pipeline, clock, self._result = self._pipeline, time.monotonic_ns, None
        tick, world, pair, started_ns = moment.tick, moment.world, moment.tick.pair, clock()
        moment = moment._replace(filled=self._advance(pair.main.frame_id))
        step = tick.shots[0].image, tick.shots[-1].image, pipeline.prepare(pair, world)
        if pipeline.skips(pair):
            self._warn(tick, f"the frame after each gap has no output, as in behaviour {self._contract.behaviour}")
            self._engine.skip(*step)
            return moment
        prepared_ns = clock()
        raw = self._engine.step(*step)
        stepped_ns = clock()
        if (result := pipeline.conclude(pair, world, raw)) is None:
            self._warn(tick, "the model's output was not finite; such frames are left out and empty the history")
            self._engine.reset()
            self._unfilled = self._history_steps
            return moment._replace(finite=False)
        self._result, decoded_ns, stamp_ns = result, clock(), pair.main.eof_ns + _PUBLISHED_AFTER_NS
        execution_s = (decoded_ns - prepared_ns) / 1e9
        outputs = [bytes(data) for _, data in self._messages.outputs(result, stamp_ns, execution_s)]
        # There is no camera to wait for, and no worker to wake.
        marks = (started_ns, started_ns, prepared_ns, prepared_ns, stepped_ns, stepped_ns, decoded_ns, clock())
        return moment._replace(outputs=(*outputs, bytes(self._messages.timing(result, stamp_ns, marks))))

    def calibrate(self, calibrator: Calibrator | None, world: World) -> None:
        """From the last step's odometry. It changes the world, so call it once that step's moment has been used."""
        if calibrator and self._result:
            calibrator.update(world, self._result.prediction.pose, self._result.prediction.pose_std)

    def _advance(self, frame_id: int) -> bool:
        """Whether the history is full."""
        if self._last_id is not None and not 0 <= frame_id - self._last_id <= _MAX_GAP_FRAMES:
            self._unfilled = self._history_steps
        self._last_id, self._unfilled = frame_id, self._unfilled - 1
        return self._unfilled < 0

    def _warn(self, tick: Tick, text: str) -> None:
        self._notes.about(tick.segment).warn(f"{tick.segment}: {text}")


def run_model(
    moments: Iterable[Moment], model: Model, settings: Settings, calibrator: Calibrator | None, notes: Notes
) -> Iterator[Moment]:
    stepper = Stepper(model, settings, notes)
    for moment in moments:
        yield stepper.step(moment)
        stepper.calibrate(calibrator, moment.world)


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
                name = moment.tick.segment
                notes.about(name).warn(f"{name}: driver frames whose output was not finite are left out")
        yield moment._replace(driver_states=tuple(states))
