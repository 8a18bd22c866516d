"""How much of the segments before a piece of work is replayed, to bring history and filters to where they would be."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from modeld.core.action import STANDSTILL_MPS
from modeld.core.behaviour import STEP_NS
from modeld.recordings.comma2k19 import read_comma2k19
from modeld.recordings.logs import OverLimit
from modeld.recordings.notes import Notes
from modeld.recordings.segment_log import SegmentLog, read_segment_log
from modeld.recordings.sources import NARROW_VIDEOS, WIDE_VIDEOS, Segment
from modeld.recordings.video import extent_of

FILTER_FRAMES = 200
"""On top of the model's history. The confidence class and a lane change remember this long."""
_MAX_STANDING_FRAMES = 2400


class Passed(NamedTuple):
    """The pictures at a segment's start that are left out."""

    video: Path
    pictures: int
    whole: bool


@dataclass
class LeadIn:
    segments: list[Segment] = field(default_factory=list)
    passed: dict[str, Passed] = field(default_factory=dict)
    logs: dict[str, SegmentLog] = field(default_factory=dict)
    """Those that were read to find it, so that they are not read again."""
    from_start: bool = True
    """Whether it begins with the drive's first frame."""


def read_any_log(segment: Segment, notes: Notes) -> SegmentLog:
    return read_comma2k19(segment, notes) or read_segment_log(segment, notes)


def find_lead_in(earlier: Sequence[Segment], history_steps: int, notes: Notes) -> LeadIn:
    """It reaches back to a segment with a log, because those without one take their frame ids and inputs from it."""
    lead_in, lacking, logged = LeadIn(), history_steps + FILTER_FRAMES, False
    standing: int | None = 0
    """For how many frames the car has stood, until that is known in full."""
    for segment in reversed(earlier):
        if lacking <= 0 and logged and standing is None:
            return _passing(lead_in, -lacking, is_all=False)
        lead_in.segments.insert(0, segment)
        try:
            log = lead_in.logs[segment.name] = read_any_log(segment, notes.about(segment.name))
        except OverLimit:
            continue
        pictures = _pictures(segment)[1]
        lacking, logged = lacking - pictures, logged or bool(log.events and pictures)
        if standing is None:
            continue
        # While the car stands, the curvature stays what it was when the car last moved.
        if (since := _frames_since_moving(log)) is not None:
            lacking, standing = lacking + standing + since, None
        elif (standing := standing + pictures) > _MAX_STANDING_FRAMES or not log.recorded.speeds:
            standing = None
    return _passing(lead_in, -lacking, is_all=True)


def _passing(lead_in: LeadIn, surplus: int, *, is_all: bool) -> LeadIn:
    lead_in.from_start = is_all and surplus <= 0
    for segment in lead_in.segments:
        video, pictures = _pictures(segment)
        if surplus > 0 and video and segment.name in lead_in.logs:
            lead_in.passed[segment.name] = Passed(video, min(surplus, pictures), surplus >= pictures)
            surplus -= pictures
    return lead_in


def _frames_since_moving(log: SegmentLog) -> int | None:
    speeds = log.recorded.speeds
    moving_ns = max((time_ns for time_ns, speed in speeds if speed > STANDSTILL_MPS), default=None)
    return None if moving_ns is None else (max(speeds)[0] - moving_ns) // STEP_NS


def _pictures(segment: Segment) -> tuple[Path | None, int]:
    """The video that sets the pace, and its length."""
    for path in segment.find((*NARROW_VIDEOS, *WIDE_VIDEOS)):
        if count := extent_of(path).pictures:
            return path, count
    return None, 0
