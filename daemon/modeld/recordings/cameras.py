"""A segment's videos, with the frame id and times of each picture."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from modeld.core.behaviour import STEP_NS
from modeld.core.geometry import Stream
from modeld.core.pairing import HALF_FRAME_NS
from modeld.recordings.notes import Notes
from modeld.recordings.segment_log import SegmentLog
from modeld.recordings.sources import DRIVER_VIDEOS, NARROW_VIDEOS, SMALL_VIDEO, WIDE_VIDEOS, Segment
from modeld.recordings.stamps import FRAMES_PER_SEGMENT, LOGGED_TIMES, Stamp, Stamps
from modeld.recordings.ticks import Footage, Shot
from modeld.recordings.video import Picture, Video, extent_of
from modeld.util.errors import InputError

_MAX_FRAMES = 1440  # the longest that a segment gets
_OWN_LOGS = {Stream.WIDE: "wideRoad", Stream.DRIVER: "driver"}


class Camera:
    """One video of a segment, read in order."""

    def __init__(self, stream: Stream, path: Path, stamps: Stamps, start: int, footage: Footage, notes: Notes) -> None:
        """The pictures before position `start` may be left out."""
        self.stream, self.path, self.stamps, self._notes = stream, path, stamps, notes
        self._pictures: Iterator[Picture]
        self.video = Video(path, notes, footage.size)
        try:
            pictures = self.video.pictures(by_packet=True, start=start)
            first = next(pictures)
            self._pictures = self._counted(chain([first], pictures), min(first.position, start))
        except InputError:
            self.close()
            raise
        self._next = next(self._pictures, None)

    def __iter__(self) -> Iterator[tuple[Stamp, Picture]]:
        while self._next:
            yield self.stamps[self._next.position], self._next
            self._next = next(self._pictures, None)

    def at(self, sof_ns: int) -> Shot | None:
        """The frame that started at about this time. Earlier ones are passed over."""
        for stamp, picture in self:
            if stamp.sof_ns > sof_ns - HALF_FRAME_NS:
                return self.shot(stamp, picture) if stamp.sof_ns <= sof_ns + HALF_FRAME_NS else None
        return None

    def since(self, sof_ns: int) -> Iterator[Shot]:
        """The frames not yet taken that started by about this time, and at most a step before it."""
        for stamp, picture in self:
            if stamp.sof_ns > sof_ns + HALF_FRAME_NS:
                return
            if stamp.sof_ns > sof_ns - STEP_NS - HALF_FRAME_NS:
                yield self.shot(stamp, picture)

    def shot(self, stamp: Stamp, picture: Picture) -> Shot:
        return Shot.of(self.stream, stamp, self.video.image(picture))

    def close(self) -> None:
        self._pictures, self._next = iter(()), None  # they would keep the decoder alive
        self.video.close()

    def _counted(self, pictures: Iterator[Picture], count: int) -> Iterator[Picture]:
        previous = None
        for picture in pictures:
            position = count if picture.timed else picture.position
            # Pictures that vanished with a damaged stretch of the file show only as a jump in its times.
            if previous and picture.timed and (jump_ns := (picture.time_s - previous.time_s) * 1e9) > 1.5 * STEP_NS:
                due_ns = self.stamps[previous.position].eof_ns + jump_ns - HALF_FRAME_NS
                while self.stamps[position].eof_ns < due_ns and position < count + _MAX_FRAMES:
                    position += 1
            if position > count:
                self._notes.warn(f"{self.path} has lost frames in its middle; the others keep their ids")
            count, previous = position + 1, picture._replace(position=position)
            yield previous
        if (indexed := self.stamps.count or count) != count:
            effect = (
                "the rest get ids and times that continue at 20 Hz"
                if count > indexed
                else "it is cut off, or else later ids are shifted"
            )
            self._notes.warn(f"{self.path} has {count} frames, but its log lists {indexed}; {effect}")


def stamps_of(
    segment: Segment, stream: Stream, video: Path, log: SegmentLog, last: Stamp | None, notes: Notes
) -> Stamps:
    """`last` is the frame before the segment, which is all there is to go by without a log."""
    logged_ns = next((event.time_ns for event in log.events if event.time_ns), None)

    def indexed(name: str, state: str) -> Stamps | None:
        return Stamps.indexed(log.indexes[name], log.states[state], lambda: extent_of(video).pictures)

    def logged(indexes: list[str], state: str) -> Stamps | None:
        found = next(filter(None, (indexed(name, state) for name in indexes)), None)
        if not found and log.states[state]:
            start_ns = last.eof_ns + STEP_NS if last else logged_ns
            found = Stamps.unindexed(log.states[state], *extent_of(video), start_ns)
        if found and state in log.untimed and LOGGED_TIMES not in found.doubts:
            found.doubts.append(LOGGED_TIMES)
        return found

    name = _OWN_LOGS.get(stream)
    if name and (found := logged([f"{name}EncodeIdx"], f"{name}CameraState")):
        return found
    small = video.name.endswith(SMALL_VIDEO)
    if found := logged(["qRoadEncodeIdx", "roadEncodeIdx"][not small :], "roadCameraState"):
        if name:
            found.doubts.append(
                "its log does not list this camera's frames; using the road camera's ids and times, "
                "which are off by a frame for each that only one of them dropped"
            )
        return found
    notes.assume(f"{segment.name}: no log tells of its frames; counting them at 20 Hz")
    first_id = FRAMES_PER_SEGMENT * (segment.number or 0)
    first = last.later(1) if last else Stamp.ending(first_id, logged_ns or (first_id + 1) * STEP_NS)
    doubt = "its log lists no frames, so ids are only counted, and inputs may be a few seconds off"
    return Stamps({0: first}, doubts=[doubt] if logged_ns else [])


def open_cameras(
    segment: Segment, log: SegmentLog, last: Stamp | None, passed: int, footage: Footage, notes: Notes
) -> Iterator[Camera]:
    """The best video of each camera that can be decoded. The first `passed` pictures are not needed."""
    videos = {Stream.NARROW: NARROW_VIDEOS, Stream.WIDE: WIDE_VIDEOS, Stream.DRIVER: DRIVER_VIDEOS * footage.driver}
    needed_ns = None
    for stream, names in videos.items():
        for path in segment.find(names):
            stamps = stamps_of(segment, stream, path, log, last, notes)
            since_ns = needed_ns or _first_needed(stamps, passed, footage.frames).sof_ns - 2 * STEP_NS
            start = next((at for at in range(_MAX_FRAMES) if stamps[at].sof_ns >= since_ns), _MAX_FRAMES)
            try:
                camera = Camera(stream, path, stamps, start, footage, notes)
            except InputError as error:
                notes.warn(f"{error}; going on without it")
            else:
                for doubt in stamps.doubts:
                    notes.warn(f"{path}: {doubt}")
                needed_ns = since_ns
                yield camera
                break


def _first_needed(stamps: Stamps, passed: int, frames: range) -> Stamp:
    positions = range(passed, passed + _MAX_FRAMES)
    return stamps[next((at for at in positions if stamps[at].frame_id >= frames.start), positions.stop)]
