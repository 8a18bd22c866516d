"""What `modeld compare` makes of a segment. Both sides get the same decoded frames and the same inputs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from modeld.bus.outputs import OUTPUT_SERVICES
from modeld.compare.outlook import outlooks
from modeld.compare.part import PART, LeftOut, Part
from modeld.compare.picture import View, draw
from modeld.compare.signals import HORIZONS_S, SIGNALS, plan_at_horizons, readings
from modeld.compare.worst import Peak, Worst
from modeld.core.arrays import Doubles
from modeld.core.calibrator import Calibrator
from modeld.core.geometry import NEO
from modeld.replay.lockstep import Model, Moment, Stepper
from modeld.replay.notes import Notes
from modeld.replay.recorded import Samples, Turning
from modeld.replay.sources import Drive
from modeld.replay.ticks import Tick
from modeld.replay.worker import Job, Unusable

SIDES = ("a", "b")
"""The roles. One without a model is what the car recorded."""
RECORDED = "recorded"
PEAKS_IN_A_SEGMENT = 3
_FULL_WIDTH_PX = NEO.narrow.width  # of the smallest camera that a comma device has had


class Both(NamedTuple):
    tick: Tick
    sides: Sequence[Moment]


@dataclass(frozen=True)
class Compare(Job[Both]):
    def run(
        self, moments: Iterator[Moment], models: Mapping[str, Model], calibrator: Calibrator | None, notes: Notes
    ) -> Iterator[Both]:
        steppers = {side: Stepper(model, self.settings, notes) for side, model in models.items()}
        for moment in moments:
            yield Both(moment.tick, [steppers[side].step(moment) if side in steppers else moment for side in SIDES])
            if steppers:  # one calibration for both, or their paths would be in different frames
                next(iter(steppers.values())).calibrate(calibrator, moment.world)

    def write(self, drive: Drive, items: Iterator[Both], notes: Notes) -> list[Path]:
        first = next(items)
        if len(self.choices) < len(SIDES):
            self._check_recorded(first.tick, notes)
        frames, values, plans = list[tuple[int, int]](), list[Doubles](), list[Doubles]()
        left_out, worst = (
            np.zeros(len(LeftOut), np.int64),
            [Worst[tuple[int, View]](PEAKS_IN_A_SEGMENT) for _ in SIGNALS],
        )
        for both in chain([first], items):
            messages = [self._messages(side, moment) for side, moment in zip(SIDES, both.sides, strict=True)]
            if (reason := _unusable(both.sides, messages)) is not None:
                left_out[reason] += 1
                continue
            (frame, image), world = both.tick.shots[0], both.sides[0].world
            sides = outlooks(messages[0], messages[1], [side not in self.choices for side in SIDES])
            view = View(image, self.settings.optics.pinhole(frame, world), world.calibration or (0, 0, 0), sides)
            values.append(np.array(readings(*sides)))
            for each, difference in zip(worst, values[-1][:, 2].tolist(), strict=True):
                each.offer(Peak(difference, 0, frame.frame_id, (len(frames), view)))
            frames.append((frame.frame_id, frame.eof_ns))
            plans.append(np.array([plan_at_horizons(side) for side in sides]))

        peaks = [(at, *peak.detail) for at, each in enumerate(worst) for peak in each.peaks]
        views = {row: view for at, row, view in peaks if SIGNALS[at].pictured}
        Part(
            np.array([frame_id for frame_id, _ in frames], np.int64),
            np.array([time_ns / 1e9 for _, time_ns in frames]),
            np.array(values, np.float32).reshape(-1, len(SIGNALS), 3),
            np.array(plans, np.float32).reshape(-1, len(SIDES), len(HORIZONS_S), 3),
            left_out,
            np.array([(at, row) for at, row, _ in peaks], np.int64).reshape(-1, 2),
            *_motion(first.tick, notes),
        ).save(path := self.out / first.tick.segment / PART, {row: draw(view) for row, view in views.items()})
        return [path]

    def _messages(self, side: str, moment: Moment) -> Mapping[str, bytes]:
        if side in self.choices:
            return dict(zip(OUTPUT_SERVICES, moment.outputs, strict=False))
        return moment.tick.recorded.outputs.get(moment.tick.pair.main.frame_id, {})

    def _check_recorded(self, tick: Tick, notes: Notes) -> None:
        if not tick.recorded.outputs:
            raise Unusable(
                f"{tick.segment} has no log of a model's outputs, so nothing is `{RECORDED}`; compare two models on it"
            )
        if self.choices and (layout := tick.pair.main.layout).width < _FULL_WIDTH_PX:
            notes.warn(
                f"a replay of low-resolution video ({layout.width}x{layout.height}) cannot match `{RECORDED}`, even "
                "with the car's own model; only the full-size videos come near"
            )


def _unusable(sides: Sequence[Moment], messages: Sequence[Mapping[str, bytes]]) -> LeftOut | None:
    if not all(side.finite for side in sides):
        return LeftOut.NOT_FINITE
    if not all(side.filled for side in sides):
        return LeftOut.UNFILLED_HISTORY
    return None if all(messages) else LeftOut.NO_OUTPUT


def _motion(tick: Tick, notes: Notes) -> tuple[Doubles, Doubles]:
    def rows(samples: Samples) -> Doubles:
        return np.array(sorted(samples), np.float64).reshape(-1, 2) / (1e9, 1)

    recorded, turning = tick.recorded, tick.recorded.turning
    if turning is Turning.ODOMETRY:
        notes.assume("a log has no measured yaw rate, so the car's path is from its own model's odometry")
    return rows(recorded.speeds), rows([] if turning is None else recorded.yaw_rates[turning])
