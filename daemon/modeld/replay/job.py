"""`modeld replay`: drives in, a folder for each segment out."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import chain, groupby
from pathlib import Path
from typing import Any

from modeld.core.calibrator import Calibrator
from modeld.core.errors import InputError
from modeld.models.contract import Contract
from modeld.replay.drives import ticks_of
from modeld.replay.lockstep import Model, Moment, moments_of, monitor_driver, run_model
from modeld.replay.log_writer import LOG_NAME, check_destination, log_writer
from modeld.replay.notes import Notes
from modeld.replay.sources import OVERLAY, Clip, Drive
from modeld.replay.ticks import Footage, Tick
from modeld.replay.video_writer import video_writer
from modeld.settings import Settings
from modeld_msgs import decode

_HOLD_FRAMES = 40
"""A qlog of 2023 kept one `modelV2` in forty. Each is drawn until the next."""


@dataclass
class Written:
    segment: str
    frames: int = 0
    first_frame_id: int = 0
    last_frame_id: int = 0
    log: Path | None = None
    video: Path | None = None
    estimated_calibration: Sequence[float] | None = None


def check_job(drives: Sequence[Drive], out: Path) -> None:
    """Refuses, before any work is done, what would lose something."""
    for name, count in Counter(name for drive in drives for name in drive.names).items():
        if count > 1:
            raise InputError(
                f"{count} sources would all be written to {out / name}; replay them into different folders"
            )
        check_destination(out / name)
    for drive in drives:
        if isinstance(drive, Clip) and (isinstance(drive.source, str) or drive.source.is_char_device()):
            raise InputError(f"{drive.source} is a live source; play it with `modeld feed`, or save it to a file first")
    if any(folder.exists() and not folder.is_dir() for folder in (out, *out.parents)):
        raise InputError(f"{out} cannot be a folder, because a file is in the way; choose another --out")


def caption_of(contract: Contract) -> str:
    return f"{contract.name}: {contract.toy}" if contract.toy else contract.name


@dataclass(frozen=True)
class Job:
    out: Path
    settings: Settings
    footage: Footage
    notes: Notes
    model: Model | None
    video: bool = False
    recorded: bool = False
    """Whether the video shows the log's own `modelV2`."""
    driver_model: Model | None = None

    def replay(self, drive: Drive, on_tick: Callable[[Tick], None]) -> Iterable[Written]:
        """Yields each segment once its files are in place."""
        calibrator = Calibrator() if self.settings.calibrate and self.model else None
        world = replace(self.settings.world, calibration=None)  # a fixed one comes with the ticks
        failures: list[InputError] = []

        def sound(ticks: Iterable[Tick]) -> Iterator[Tick]:
            try:
                yield from ticks
            except InputError as error:  # held back, so that the segment being written is kept
                failures.append(error)

        with closing(ticks_of(drive, self.footage, self.notes)) as ticks:
            moments = moments_of(sound(ticks), world, calibrator)
            if self.model:
                moments = run_model(moments, self.model, self.settings, calibrator, self.notes)
            if self.driver_model:
                moments = monitor_driver(moments, self.driver_model, self.settings, self.notes)
            for _, segment in groupby(moments, lambda moment: moment.tick.segment):
                written = self._write(drive, segment, on_tick)
                if calibrator and calibrator.count:
                    written.estimated_calibration = calibrator.estimate
                yield written
        if failures:
            raise failures[0]
        if calibrator and not calibrator.count:
            self.notes.warn(
                f"{drive.names[0]}: the model saw no straight, fast driving, so there is no calibration estimate"
            )

    def _write(self, drive: Drive, moments: Iterator[Moment], on_tick: Callable[[Tick], None]) -> Written:
        first = next(moments)
        name = first.tick.segment
        if self.recorded and not first.tick.recorded:
            raise InputError(
                f"{name} has no recorded modelV2 to draw; that needs an rlog, or a qlog from before mid 2024"
            )
        if self.driver_model and isinstance(drive, Clip):
            self.notes.warn(f"{name} is a plain video, so there is no driver camera to monitor")
        written = Written(name, first_frame_id=first.tick.pair.main.frame_id)
        with ExitStack() as files:
            write_log = write_video = None
            if self.model or self.driver_model:
                written.log, ends = self.out / name / LOG_NAME, name == drive.names[-1]
                write_log = files.enter_context(
                    log_writer(written.log, first, starts_route=name == drive.names[0], ends_route=ends)
                )
            if self.video or self.recorded:
                written.video = self.out / name / OVERLAY
                write_video = files.enter_context(video_writer(written.video, first, self.settings.optics))
            elif (self.out / name / OVERLAY).exists():
                self.notes.warn(f"{self.out / name / OVERLAY} is from an earlier run; --video redraws it")
            for moment in chain([first], moments):
                if write_log:
                    write_log(moment)
                if write_video:
                    write_video(moment, *self._shown(moment))
                written.frames, written.last_frame_id = written.frames + 1, moment.tick.pair.main.frame_id
                on_tick(moment.tick)
        return written

    def _shown(self, moment: Moment) -> tuple[Any | None, str]:
        if self.model and not self.recorded:
            return decode(moment.outputs[0]).modelV2 if moment.outputs else None, caption_of(self.model.contract)
        frame_id, recorded = moment.tick.pair.main.frame_id, moment.tick.recorded
        if (held := next((n for n in range(frame_id, frame_id - _HOLD_FRAMES, -1) if n in recorded), None)) is None:
            return None, "recorded: no modelV2 for this frame"
        return decode(recorded[held]).modelV2, f"recorded: the car's own modelV2 of frame {held}"
