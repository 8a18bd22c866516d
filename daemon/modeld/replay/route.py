"""The ticks of a recorded route: videos joined with logs."""

from collections import deque
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from itertools import chain
from operator import attrgetter
from pathlib import Path

from modeld.core.behaviour import STEP_NS
from modeld.core.errors import InputError
from modeld.core.geometry import Stream
from modeld.core.pairing import HALF_FRAME_NS
from modeld.replay.comma2k19 import FRAMES_PER_SEGMENT, read_comma2k19
from modeld.replay.logs import OverLimit
from modeld.replay.notes import Notes
from modeld.replay.opening import opening_events, overridden_services
from modeld.replay.segment_log import SegmentLog, read_segment_log
from modeld.replay.sources import DRIVER_VIDEOS, NARROW_VIDEOS, SMALL_VIDEO, WIDE_VIDEOS, Route, Segment
from modeld.replay.stamps import Stamp, Stamps
from modeld.replay.ticks import Footage, Logged, Shot, Tick
from modeld.replay.video import Picture, Video

_MAX_HOLE_FRAMES = 1440  # the longest that a segment gets
_OWN_LOGS = {Stream.WIDE: "wideRoad", Stream.DRIVER: "driver"}


class _Camera:
    """One video of a segment, read in order."""

    def __init__(self, stream: Stream, path: Path, stamps: Stamps, footage: Footage, notes: Notes) -> None:
        self.stream, self.path, self.stamps, self._notes = stream, path, stamps, notes
        self._pictures: Iterator[Picture]
        self.video = Video(path, notes, footage.size)
        try:
            pictures = self.video.pictures(by_packet=True)
            self._pictures = self._counted(chain([next(pictures)], pictures))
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

    def _counted(self, pictures: Iterator[Picture]) -> Iterator[Picture]:
        count, previous = 0, None
        for picture in pictures:
            position = count if picture.timed else picture.position
            # Pictures that vanished with a damaged stretch of the file show only as a jump in its times.
            if previous and picture.timed and (jump_ns := (picture.time_s - previous.time_s) * 1e9) > 1.5 * STEP_NS:
                due_ns = self.stamps[previous.position].eof_ns + jump_ns - HALF_FRAME_NS
                while self.stamps[position].eof_ns < due_ns and position < count + _MAX_HOLE_FRAMES:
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


def route_ticks(route: Route, footage: Footage, notes: Notes) -> Generator[Tick, None, None]:
    """A segment whose log is over the limit is passed over, and raises once the others are done."""
    pending: deque[Logged] = deque()  # a log runs on past its segment's last frame
    overridden, informed, last, refusal = overridden_services(footage), False, None, None
    for segment in route.segments:
        try:
            log = read_comma2k19(segment, notes) or read_segment_log(segment, notes)
        except OverLimit as error:
            refusal = error
            continue
        opened = informed
        ahead = [*log.events, *log.at_start]
        pending = deque(
            sorted(
                [*pending, *(event for event in log.events if event.service not in overridden)],
                key=attrgetter("time_ns"),
            )
        )
        with ExitStack() as stack:
            cameras = [
                stack.enter_context(closing(camera)) for camera in _open_cameras(segment, log, last, footage, notes)
            ]
            cabin = cameras.pop() if cameras and cameras[-1].stream is Stream.DRIVER else None
            if not cameras:
                continue
            if footage.driver and not cabin:
                notes.warn(f"{segment.name} has no driver video ({' or '.join(DRIVER_VIDEOS)})")
            main, *others = cameras
            first_id, count = main.stamps[0].frame_id, main.stamps.count
            if count and first_id + 2 * count < footage.frames.start:
                pending.clear()
                continue
            for last, picture in main:
                if last.frame_id >= footage.frames.stop:
                    break
                if last.frame_id < footage.frames.start:
                    continue
                shots = (main.shot(last, picture), *(shot for other in others if (shot := other.at(last.sof_ns))))
                if len(shots) < len(cameras):
                    notes.warn(f"{others[0].path} lacks some frames; the narrow camera stands in for those")
                events = []
                while pending and pending[0].time_ns <= last.eof_ns:
                    events.append(pending.popleft())
                if not opened:
                    size, opened, informed = main.video.upright_size, True, bool(log.events)
                    opening = opening_events(segment.route, ahead, shots, size, footage, notes, comma=True)
                    events = _latest([*opening, *events])
                driver_shots = tuple(cabin.since(last.sof_ns)) if cabin else ()
                yield Tick(segment.name, events, shots, log.recorded, count, driver_shots=driver_shots)
        if last and last.frame_id >= footage.frames.stop:
            break
    if refusal:
        raise refusal


def _latest(events: list[Logged]) -> list[Logged]:
    """The last of each service. A device state that does not name the device must not hide one that does."""
    latest = {event.service: event for event in events}
    return list((latest | {"deviceState": next(event for event in events if event.service == "deviceState")}).values())


def _open_cameras(
    segment: Segment, log: SegmentLog, last: Stamp | None, footage: Footage, notes: Notes
) -> Iterator[_Camera]:
    """The best video of each camera that can be decoded."""

    def stamps(indexes: list[str], state: str) -> Stamps | None:
        index = next((log.indexes[name] for name in indexes if log.indexes[name]), [])
        return Stamps.of(index, log.states[state])

    def unlogged() -> Stamps:
        notes.assume(f"{segment.name}: no log tells of its frames; counting them at 20 Hz")
        first_id = FRAMES_PER_SEGMENT * (segment.number or 0)
        start_ns = next((event.time_ns for event in log.events if event.time_ns), (first_id + 1) * STEP_NS)
        return Stamps({0: last.later(1) if last else Stamp.ending(first_id, start_ns)})

    videos = {Stream.NARROW: NARROW_VIDEOS, Stream.WIDE: WIDE_VIDEOS, Stream.DRIVER: DRIVER_VIDEOS * footage.driver}
    for stream, names in videos.items():
        for path in segment.find(names):
            small = path.name.endswith(SMALL_VIDEO)
            found = stamps([f"{own}EncodeIdx"], f"{own}CameraState") if (own := _OWN_LOGS.get(stream)) else None
            found = found or stamps(["qRoadEncodeIdx", "roadEncodeIdx"][not small :], "roadCameraState")
            try:
                camera = _Camera(stream, path, found or unlogged(), footage, notes)
            except InputError as error:
                notes.warn(f"{error}; going on without it")
            else:
                yield camera
                break
