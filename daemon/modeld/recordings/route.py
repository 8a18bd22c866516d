"""The ticks of a recorded route: videos joined with logs."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from operator import attrgetter

from modeld.core.geometry import Stream
from modeld.recordings.cameras import Camera, open_cameras, stamps_of
from modeld.recordings.lead_in import LeadIn, Passed, read_any_log
from modeld.recordings.logs import OverLimit
from modeld.recordings.notes import Notes
from modeld.recordings.opening import opening_events, with_flags
from modeld.recordings.segment_log import SegmentLog
from modeld.recordings.sources import DRIVER_VIDEOS, Route, Segment
from modeld.recordings.stamps import Stamp
from modeld.recordings.ticks import DriveFrame, Footage, Logged, Shot


def route_ticks(
    route: Route, footage: Footage, notes: Notes, lead_in: LeadIn | None
) -> Generator[DriveFrame, None, None]:
    """A segment whose log is over the limit is passed over, and raises once the others are done."""
    reader, refusal, lead_in = _Reader(footage), None, lead_in or LeadIn()
    for segment in route.segments:
        own = notes.about(segment.name)
        try:
            log = lead_in.logs.pop(segment.name, None) or read_any_log(segment, own)
        except OverLimit as error:
            refusal, own.failure = error, str(error)
            reader.lose_count()
            continue
        yield from reader.ticks(segment, log, lead_in.passed.get(segment.name), own)
        if reader.finished:
            break
    if refusal:
        raise refusal


class _Reader:
    """Holds what carries over from one segment to the next."""

    def __init__(self, footage: Footage) -> None:
        self._footage = footage
        self._pending: deque[Logged] = deque()  # a log runs on past its segment's last frame
        self._last: Stamp | None = None
        self._scene = SegmentLog()
        """The log to set the scene from."""
        self._informed = False
        """Whether a log has set it."""

    @property
    def finished(self) -> bool:
        return self._last is not None and self._last.frame_id >= self._footage.frames.stop

    def lose_count(self) -> None:
        """After a segment that gave no frames, one without a log must not seem to follow on from the one before."""
        self._last = None

    def ticks(self, segment: Segment, log: SegmentLog, passed: Passed | None, notes: Notes) -> Iterator[DriveFrame]:
        heard = with_flags(log.events, self._footage)
        self._pending = deque(sorted([*self._pending, *heard], key=attrgetter("time_ns")))
        if not self._informed and (log.events or not self._scene.events):
            self._scene = log
        if passed and passed.whole:
            self._last = stamps_of(segment, Stream.NARROW, passed.video, log, self._last, notes)[passed.pictures - 1]
            return
        first = passed.pictures if passed else 0
        with ExitStack() as stack:
            opened = open_cameras(segment, log, self._last, first, self._footage, notes)
            cameras = [stack.enter_context(closing(camera)) for camera in opened]
            cabin = cameras.pop() if cameras and cameras[-1].stream is Stream.DRIVER else None
            if not cameras:
                notes.failure = f"{segment.name} has no video that can be decoded"
                self.lose_count()
                return
            if self._footage.driver and not cabin:
                notes.warn(f"{segment.name} has no driver video ({' or '.join(DRIVER_VIDEOS)})")
            main, opening = cameras[0], not self._informed
            for stamp, shots in self._shots(cameras, first, notes):
                events = self._events_until(stamp.eof_ns)
                if opening:
                    events, opening = _latest([*self._opening(segment, main, shots, notes), *events]), False
                driver_shots = tuple(cabin.since(stamp.sof_ns)) if cabin else ()
                yield DriveFrame(
                    segment.name, events, shots, log.recorded, main.stamps.count, driver_shots=driver_shots
                )

    def _shots(self, cameras: Sequence[Camera], first: int, notes: Notes) -> Iterator[tuple[Stamp, tuple[Shot, ...]]]:
        """Those in the range of frames, from position `first` on."""
        main, *others = cameras
        if main.stamps.count and main.stamps[0].frame_id + 2 * main.stamps.count < self._footage.frames.start:
            self._pending.clear()
            return
        for stamp, picture in main:
            self._last = stamp
            if self.finished:
                return
            if picture.position < first or stamp.frame_id < self._footage.frames.start:
                continue
            shots = (main.shot(stamp, picture), *(shot for other in others if (shot := other.at(stamp.sof_ns))))
            if len(shots) < len(cameras):
                notes.warn(f"{others[0].path} lacks some frames; the narrow camera stands in for those")
            yield stamp, shots

    def _opening(self, segment: Segment, main: Camera, shots: Sequence[Shot], notes: Notes) -> list[Logged]:
        log, self._scene, self._informed = self._scene, SegmentLog(), bool(self._scene.events)
        logged, size = [*log.events, *log.at_start], main.video.upright_size
        return opening_events(segment.route, logged, shots, size, self._footage, notes, comma=True)

    def _events_until(self, time_ns: int) -> list[Logged]:
        events = []
        while self._pending and self._pending[0].time_ns <= time_ns:
            events.append(self._pending.popleft())
        return events


def _latest(events: list[Logged]) -> list[Logged]:
    """The last of each service. A device state that does not name the device must not hide one that does."""
    latest = {event.service: event for event in events}
    return list((latest | {"deviceState": next(event for event in events if event.service == "deviceState")}).values())
