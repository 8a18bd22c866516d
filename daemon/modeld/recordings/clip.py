"""The ticks of a plain video, brought to 20 Hz."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from typing import TypeVar

from modeld.core.behaviour import STEP_NS, STEP_S
from modeld.core.geometry import Stream
from modeld.recordings.notes import Notes
from modeld.recordings.opening import opening_events
from modeld.recordings.sources import Clip
from modeld.recordings.stamps import Stamp
from modeld.recordings.ticks import DriveFrame, Footage, Shot
from modeld.recordings.video import Video

_MAX_HOLD_S = 2.0
"""A longer jump in a video's times is a cut, not a picture to repeat."""
_PAUSE_S = 0.25
_RATED_GAPS = 20
_SLOW_HZ, _FAST_HZ = 19, 21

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


def rate_checked(
    timed: Iterable[tuple[float, Item]], source: str, notes: Notes
) -> Generator[tuple[float, Item], None, None]:
    """Passes the items on, and notes the first place where each kind of timing fault shows."""
    gaps: list[tuple[float, float]] = []  # the length of each, and when it began
    told: set[str] = set()

    def first(kind: str) -> bool:
        new = kind not in told
        told.add(kind)
        return new

    def check() -> None:
        lengths_s = sorted(length_s for length_s, _ in gaps if length_s >= 0)
        usual_s = lengths_s[:-1] or lengths_s  # one pause is not a rate
        rate_hz = len(usual_s) / sum(usual_s) if any(usual_s) else 1 / STEP_S
        if rate_hz < _SLOW_HZ and first("slow"):
            since = f" from {gaps[0][1]:.1f} s" if gaps[0][1] else ""
            effect = "pictures are repeated" if rate_hz >= 1 / _MAX_HOLD_S else "each picture is used once"
            notes.warn(
                f"{source} has {rate_hz:.3g} frames a second{since}, and the model needs 20; "
                f"{effect}, so it misjudges motion"
            )
        elif rate_hz > _FAST_HZ and first("fast"):
            notes.assume(f"{source}: {rate_hz:.3g} frames a second; taking the nearest picture for each 50 ms")
        for length_s, at_s in gaps:
            if 0 <= length_s <= max(_PAUSE_S, 2 / rate_hz):
                continue
            if not 0 <= length_s <= _MAX_HOLD_S:
                if first("jump"):
                    notes.warn(f"{source} jumps by {length_s:.3g} s at {at_s:.1f} s; going on without a pause")
            elif first("pause"):
                notes.warn(f"{source} has no picture for {length_s:.2g} s at {at_s:.1f} s; repeating the one before")
        gaps.clear()

    start_s = previous_s = None
    try:
        for time_s, item in timed:
            if start_s is None or previous_s is None:
                start_s = time_s
            else:
                gaps.append((time_s - previous_s, previous_s - start_s))
            previous_s = time_s
            if len(gaps) == _RATED_GAPS:
                check()
            yield time_s, item
    finally:
        check()


def clip_ticks(clip: Clip, footage: Footage, notes: Notes) -> Generator[DriveFrame, None, None]:
    (name,) = clip.names
    with (
        closing(Video(clip.source, notes, footage.size, footage.track)) as video,
        closing(rate_checked(((each.time_s, each) for each in video.pictures()), str(clip.source), notes)) as timed,
    ):
        expected = round(video.duration_s / STEP_S) if video.duration_s else None
        for frame_id, picture in enumerate(resampled(timed)):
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
                yield DriveFrame(name, events, shots, expected_frames=expected, live=video.live)
