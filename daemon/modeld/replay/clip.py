"""The ticks of a plain video, brought to 20 Hz."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from typing import TypeVar

from modeld.core.behaviour import STEP_NS, STEP_S
from modeld.core.geometry import Stream
from modeld.replay.notes import Notes
from modeld.replay.opening import opening_events
from modeld.replay.sources import Clip
from modeld.replay.stamps import Stamp
from modeld.replay.ticks import Footage, Shot, Tick
from modeld.replay.video import Video

_MAX_HOLD_S = 2.0
"""A longer jump in a video's times is a cut, not a picture to repeat."""

Item = TypeVar("Item")


def resampled(timed: Iterable[tuple[float, Item]]) -> Iterator[Item]:
    """For each 50 ms, the item that is nearest in time."""
    previous: tuple[float, Item] | None = None
    due_s = gap_s = 0.0
    for time_s, item in timed:
        if previous is None:
            due_s = time_s
        else:
            if not 0 <= time_s - previous[0] <= _MAX_HOLD_S:
                due_s += time_s - previous[0] - (gap_s or STEP_S)
            else:
                gap_s = time_s - previous[0]
            while due_s < time_s - (gap_s or STEP_S) / 2:
                yield previous[1]
                due_s += STEP_S
        previous = time_s, item
    while previous and due_s < previous[0] + (gap_s or STEP_S) / 2:
        yield previous[1]
        due_s += STEP_S


def clip_ticks(clip: Clip, footage: Footage, notes: Notes) -> Generator[Tick, None, None]:
    (name,) = clip.names
    with closing(Video(clip.source, notes, footage.size)) as video:
        expected = round(video.duration_s / STEP_S) if video.duration_s else None
        for frame_id, picture in enumerate(resampled((picture.time_s, picture) for picture in video.pictures())):
            if frame_id >= footage.frames.stop:
                return
            if frame_id >= footage.frames.start:
                shots = (
                    Shot.of(Stream.NARROW, Stamp.ending(frame_id, (frame_id + 1) * STEP_NS), video.image(picture)),
                )
                first = frame_id == footage.frames.start
                events = (
                    opening_events(name, [], shots, video.upright_size, footage, notes, comma=False) if first else []
                )
                yield Tick(name, events, shots, expected_frames=expected, live=video.live)
