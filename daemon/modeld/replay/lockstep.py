"""Steps sessions through a recording, as fast as they go."""

import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from modeld.bus.inputs import apply_event
from modeld.bus.outputs import Messages, driver_state
from modeld.core.calibrator import Calibrator
from modeld.core.inputs import VehicleState
from modeld.core.pairing import FramePair
from modeld.engines.base import Engine, LocalExecutor
from modeld.models.contract import Contract
from modeld.recordings.notes import Notes
from modeld.recordings.ticks import DriveFrame, Logged
from modeld.session import DriverSession, Output, RoadSession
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

    tick: DriveFrame
    vehicle: VehicleState
    """The same object for every tick, so it holds only until the next."""
    outputs: tuple[bytes, ...] = ()
    """What the driving model published, `modelV2` first."""
    driver_states: tuple[bytes, ...] = ()
    filled: bool = True
    """Whether the driving model had its whole history."""
    finite: bool = True


def moments_of(
    ticks: Iterable[DriveFrame], vehicle: VehicleState, calibrator: Calibrator | None = None
) -> Iterator[Moment]:
    """With a calibrator, the recording's calibration only gives the starting point."""
    for tick in ticks:
        if calibrator and vehicle.calibration:
            estimate = Logged.made(tick.pair.main.sof_ns, "liveCalibration", {"rpyCalib": list(vehicle.calibration)})
            others = [event for event in tick.events if event.service != "liveCalibration"]
            tick = tick._replace(events=[*others, estimate])
        for event in tick.events:
            apply_event(vehicle, event.service, event.data)
        yield Moment(tick, vehicle)


class Stepper:
    """Turns a session's outputs into the messages of a log."""

    def __init__(self, model: Model, settings: Settings, notes: Notes) -> None:
        self._executor, self._notes = LocalExecutor(model.engine), notes
        self._session = RoadSession(model.contract, self._executor, settings.intrinsics)
        self._messages = Messages(model.contract, with_raw=settings.raw_predictions)
        self._output: Output | None = None
        self._last_id: int | None = None
        self._since_gap = 0

    def step(self, moment: Moment) -> Moment:
        session, tick, pair, began_ns = self._session, moment.tick, moment.tick.pair, time.monotonic_ns()
        moment = moment._replace(filled=self._is_filled(pair.main.frame_id))
        self._output = output = session.step(pair, moment.vehicle)
        if session.skipped:
            self._warn(tick, f"the frame after each gap has no output, as in behaviour {session.contract.behaviour}")
            return moment
        if not output:
            self._warn(tick, "the model's output was not finite; such frames are left out and empty the history")
            return moment._replace(finite=False)
        (started_ns, finished_ns), decoded_ns = self._executor.marks_ns, time.monotonic_ns()
        stamp_ns = pair.main.eof_ns + _PUBLISHED_AFTER_NS
        outputs = [bytes(data) for _, data in self._messages.outputs(output, stamp_ns, (decoded_ns - started_ns) / 1e9)]
        # There is no camera to wait for, and no worker to wake.
        marks = began_ns, began_ns, started_ns, started_ns, finished_ns, finished_ns, decoded_ns, time.monotonic_ns()
        return moment._replace(outputs=(*outputs, bytes(self._messages.timing(output, stamp_ns, marks))))

    def calibrate(self, calibrator: Calibrator | None, vehicle: VehicleState) -> None:
        """From the last step's odometry. It changes the world, so call it once that step's moment has been used."""
        if calibrator and self._output and self._output.sound:
            calibrator.update(vehicle, self._output.prediction.pose, self._output.prediction.pose_std)

    def _is_filled(self, frame_id: int) -> bool:
        """Whether the history is full, and of this stretch of road."""
        if self._last_id is not None and not 0 <= frame_id - self._last_id <= _MAX_GAP_FRAMES:
            self._since_gap = 0
        self._last_id, self._since_gap = frame_id, self._since_gap + 1
        return self._session.history.full and self._since_gap > self._session.history.needed

    def _warn(self, tick: DriveFrame, text: str) -> None:
        self._notes.about(tick.segment).warn(f"{tick.segment}: {text}")


def run_model(
    moments: Iterable[Moment], model: Model, settings: Settings, calibrator: Calibrator | None, notes: Notes
) -> Iterator[Moment]:
    stepper = Stepper(model, settings, notes)
    for moment in moments:
        yield stepper.step(moment)
        stepper.calibrate(calibrator, moment.vehicle)


def monitor_driver(moments: Iterable[Moment], model: Model, settings: Settings, notes: Notes) -> Iterator[Moment]:
    session = DriverSession(model.contract, LocalExecutor(model.engine))
    for moment in moments:
        states = []
        for frame, _ in moment.tick.driver_shots:
            started_s = time.monotonic()
            if output := session.step(FramePair(frame, frame), moment.vehicle):
                times = frame.eof_ns + _PUBLISHED_AFTER_NS, time.monotonic() - started_s
                states.append(driver_state(output, *times, with_raw=settings.raw_predictions))
            else:
                name = moment.tick.segment
                notes.about(name).warn(f"{name}: driver frames whose output was not finite are left out")
        yield moment._replace(driver_states=tuple(states))
