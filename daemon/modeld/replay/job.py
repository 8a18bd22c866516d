"""What `modeld replay` makes of a segment: its log, and perhaps a video."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from modeld.core.calibrator import Calibrator
from modeld.recordings.notes import Notes
from modeld.recordings.sources import OVERLAY, Clip, Drive
from modeld.replay.choice import caption_of
from modeld.replay.lockstep import Model, Moment, monitor_driver, run_model
from modeld.replay.log_writer import LOG_NAME, log_writer
from modeld.replay.video_writer import video_writer
from modeld.replay.worker import Job, Unusable
from modeld_msgs import decode

ROAD, CABIN = "road", "cabin"
"""The roles of the driving and the driver-monitoring model."""
_HOLD_FRAMES = 40
"""A qlog of 2023 kept one `modelV2` in forty. Each is drawn until the next."""


@dataclass(frozen=True)
class Replay(Job[Moment]):
    video: bool = False
    recorded: bool = False
    """Whether the video shows the log's own `modelV2`."""

    @property
    def calibrates(self) -> bool:
        return self.settings.calibrate and ROAD in self.choices

    def run(
        self, moments: Iterator[Moment], models: Mapping[str, Model], calibrator: Calibrator | None, notes: Notes
    ) -> Iterator[Moment]:
        if ROAD in models:
            moments = run_model(moments, models[ROAD], self.settings, calibrator, notes)
        return monitor_driver(moments, models[CABIN], self.settings, notes) if CABIN in models else moments

    def write(self, drive: Drive, items: Iterator[Moment], notes: Notes) -> list[Path]:
        first = next(items)
        name, outputs = first.tick.segment, first.tick.recorded.outputs
        log, video = self.out / name / LOG_NAME, self.out / name / OVERLAY
        if self.recorded and not any("modelV2" in messages for messages in outputs.values()):
            raise Unusable(
                f"{name} has no recorded modelV2 to draw; that needs an rlog, or a qlog from before mid 2024"
            )
        if CABIN in self.choices and isinstance(drive, Clip):
            notes.warn(f"{name} is a plain video, so there is no driver camera to monitor")
        with ExitStack() as files:
            write_log = write_video = None
            if self.choices:
                starts, ends = name == drive.names[0], name == drive.names[-1]
                write_log = files.enter_context(log_writer(log, first, starts_route=starts, ends_route=ends))
            if self.video or self.recorded:
                write_video = files.enter_context(video_writer(video, first, self.settings.intrinsics))
            elif video.exists():
                notes.warn(f"{video} is from an earlier run; --video redraws it")
            for moment in chain([first], items):
                if write_log:
                    write_log(moment)
                if write_video:
                    write_video(moment, *self._shown(moment))
        return [path for path, write in ((log, write_log), (video, write_video)) if write]

    def _shown(self, moment: Moment) -> tuple[Any | None, str]:
        if ROAD in self.choices and not self.recorded:
            model = decode(moment.outputs[0]).modelV2 if moment.outputs else None
            return model, caption_of(self.choices[ROAD].contract)
        frame_id = moment.tick.pair.main.frame_id
        for held in range(frame_id, frame_id - _HOLD_FRAMES, -1):
            if message := moment.tick.recorded.model(held):
                return decode(message).modelV2, f"recorded: the car's own modelV2 of frame {held}"
        return None, "recorded: no modelV2 for this frame"
