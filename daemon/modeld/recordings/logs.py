"""Reads openpilot's log files, damaged ones included."""

import bz2
import io
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import capnp
import zstandard

from modeld.bus.inputs import INPUT_SLOTS, apply_event, read_event
from modeld.bus.outputs import OUTPUT_SERVICES
from modeld.core.geometry import Stream
from modeld.core.inputs import VehicleState
from modeld.recordings.base import SETUP, Diagnostics, InputEvent
from modeld.recordings.event_table import EventTable, Head
from modeld.recordings.frame_index import FrameMeta, IndexEntry
from modeld.recordings.recorded import Recorded
from modeld.recordings.setups import LoggedSetup, with_setups
from modeld.recordings.sources import LOCK, QLOGS, RLOGS, Segment
from modeld.util.errors import InputError, first_line, printable
from modeld.util.memory import building_many_objects
from modeld_msgs import MessageError, decode, decode_car_params, service_of, split_log

SIGNATURE = "modeld "
"""How `initData.version` begins in a log that modeld wrote."""
FORMAT_KEY, FORMAT = "ModeldRecordingFormat", 1
"""The entry of `initData.params` that marks a segment which modeld recorded, and its newest value."""
INDEX_SERVICES = {Stream.NARROW: "roadEncodeIdx", Stream.WIDE: "wideRoadEncodeIdx", Stream.DRIVER: "driverEncodeIdx"}

MAX_LOG_BYTES = 512 << 20
MAX_MESSAGES = 2_000_000
"""A real segment's log inflates to under 100 MiB, and holds about 100,000 messages."""
_CHUNK_BYTES = 1 << 16
_ZSTD_STEP_BYTES = 1 << 10  # it can inflate to 32 MiB at most, and is lost whole if it is damaged

_INDEXES = (*INDEX_SERVICES.values(), "qRoadEncodeIdx")
_STATES = ("roadCameraState", "wideRoadCameraState", "driverCameraState")
_DRIVER_TYPE, _OTHER_TYPES = 5, (2, 4)
"""Until 2020, the road camera's index also listed the driver video, and videos that we do not read."""
_NOT_ENCODED = 2**32 - 1
_MAX_LOGGING_DELAY_NS = 10_000_000_000
"""A frame time that is further from its message's is on another clock, as a simulator's or a webcam's is."""
_OUR_OWN = "modeldOptics"  # other forks put other structs in its slot
_USED = frozenset((*_INDEXES, *_STATES, *INPUT_SLOTS, *OUTPUT_SERVICES, SETUP, "initData"))
_SCALAR = frozenset((*_INDEXES, *_STATES, *OUTPUT_SERVICES, "carState", "carControl", "driverMonitoringState"))
"""The frequent services. Only their numbers, flags and enums are read."""


class RefusedSegment(InputError):
    """What describes a segment cannot be read. The other segments go on."""


class OverLimit(RefusedSegment):
    pass


def read_log(path: Path, diagnostics: Diagnostics) -> EventTable:
    """As `stream_log`, but it is held in memory, and so refused past the limits. It raises when it is called."""
    return _table(path, *_inflate(path), diagnostics)


def stream_log(path: Path, diagnostics: Diagnostics) -> Iterator[bytes]:
    """The messages before any damage. Raises `InputError` if there are none. The content decides the format."""
    count, unparsed = 0, None
    with _open(path) as file:
        inflated = _Decompressed(file)
        try:
            for message in split_log(io.BufferedReader(inflated, _CHUNK_BYTES)):
                count += 1
                yield message
        except MessageError as error:
            unparsed = str(error)
    _report_end(path, count, inflated.damage or unparsed, diagnostics)


def _open(path: Path) -> io.BufferedReader:
    try:
        return path.open("rb")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def _inflate(path: Path) -> tuple[bytes, str | None]:
    """What comes before any damage, and that damage."""
    with _open(path) as file:
        inflated, whole = _Decompressed(file), io.BytesIO()
        while whole.write(inflated.next_chunk()):
            if whole.tell() > MAX_LOG_BYTES:
                raise OverLimit(f"{path} inflates past {MAX_LOG_BYTES >> 20} MiB, the limit for one log; split it")
    return whole.getvalue(), inflated.damage


def _table(path: Path, data: bytes, damage: str | None, diagnostics: Diagnostics) -> EventTable:
    if len(table := EventTable(data, MAX_MESSAGES + 1)) > MAX_MESSAGES:
        raise OverLimit(f"{path} holds over {MAX_MESSAGES:,} messages, the limit for one log; split it")
    _report_end(path, len(table), damage or table.damage, diagnostics)
    return table


def _report_end(path: Path, count: int, damage: str | None, diagnostics: Diagnostics) -> None:
    if not count:
        raise InputError(f"{path} is not a usable log: {damage or 'it is empty'}")
    if damage:
        diagnostics.warn(f"{path} is damaged ({damage}); using the {count} messages before that")


class _Decompressed(io.RawIOBase):
    """All that can be decompressed. It ends at the first damage."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._chunks, self._chunk = filter(None, _chunks(file)), memoryview(b"")
        self.damage: str | None = None

    def next_chunk(self) -> bytes:
        """Empty at the end."""
        try:
            return next(self._chunks, b"")
        except EOFError:
            self.damage = "it is cut off"
        except (OSError, zstandard.ZstdError) as error:
            self.damage = first_line(error)
        return b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._chunk = self._chunk or memoryview(self.next_chunk())
        size = min(len(buffer), len(self._chunk))
        buffer[:size], self._chunk = self._chunk[:size], self._chunk[size:]
        return size


def _chunks(file: io.BufferedReader) -> Iterator[bytes]:
    """Raises `EOFError` if the compressed stream is unfinished."""
    magic = file.peek(4)[:4]
    if magic != b"\x28\xb5\x2f\xfd":
        stream = bz2.BZ2File(file) if magic.startswith(b"BZh") else file
        yield from iter(lambda: stream.read1(_CHUNK_BYTES), b"")
        return
    # zstandard's own stream reader takes a cut for the end.
    frame, left = None, b""
    while compressed := left or file.read(_ZSTD_STEP_BYTES):
        frame = frame or zstandard.ZstdDecompressor().decompressobj()
        yield frame.decompress(compressed)
        frame, left = (None, frame.unused_data) if frame.eof else (frame, b"")
    if frame:
        raise EOFError


@dataclass
class SegmentLog:
    """What a segment's log says about its frames and the daemon's inputs."""

    events: list[InputEvent] = field(default_factory=list)
    """The valid input messages, in order of time."""
    at_start: list[InputEvent] = field(default_factory=list)
    """The state before the route began, from `initData`."""
    indexes: dict[str, list[IndexEntry]] = field(default_factory=lambda: defaultdict(list))
    states: dict[str, dict[int, FrameMeta]] = field(default_factory=lambda: defaultdict(dict))
    untimed: set[str] = field(default_factory=set)
    """The camera states that have no frame times, and use the time of logging."""
    recorded: Recorded = field(default_factory=Recorded)
    latest_ns: int = -1
    is_ours: bool = False
    """Whether modeld recorded it. Then it lists every whole picture."""
    setups: dict[int, LoggedSetup] = field(default_factory=dict)
    """By the time from which each holds."""

    def extend(self, path: Path, diagnostics: Diagnostics) -> list[str]:
        """Adds what this log has after all that is here. Returns the fault of each message that it cannot use."""
        faults, after_ns, inflated = [], self.latest_ns, _inflate(path)
        with building_many_objects():
            table = _table(path, *inflated, diagnostics)
            self.latest_ns = max(after_ns, table.latest_ns)
            for data, head in table.select(_USED, _SCALAR):
                try:
                    self._add(data, head, after_ns)
                except (MessageError, capnp.KjException, UnicodeDecodeError) as error:
                    faults.append(str(error) if isinstance(error, MessageError) else "it is damaged")
        return faults

    def _add(self, data: bytes, head: Head | None, after_ns: int) -> None:
        time_ns, name, message = head or ((event := decode(data)).logMonoTime, service_of(event), None)
        if time_ns <= after_ns:
            return
        if time_ns > self.latest_ns:
            self.latest_ns = time_ns
        if name not in _USED or (name in (SETUP, _OUR_OWN) and not self.is_ours):
            return
        message = message or getattr(decode(data), name)
        if name in _INDEXES:
            if message.type.raw not in _OTHER_TYPES and message.segmentId != _NOT_ENCODED:
                meta = _frame_meta(message, time_ns) or FrameMeta(message.frameId, 0, 0)
                entry = IndexEntry(message.segmentNum, message.segmentId, meta, time_ns)
                self.indexes["driverEncodeIdx" if message.type.raw == _DRIVER_TYPE else name].append(entry)
        elif name in _STATES:
            if not (own := _frame_meta(message, time_ns)):
                self.untimed.add(name)
            self.states[name][message.frameId] = own or FrameMeta.ending(message.frameId, time_ns)
        elif name == "initData":
            self._add_start(message)
        elif name == SETUP and message.setup.timestampEof:
            setup = LoggedSetup.of(message.setup, data)
            self.setups.setdefault(setup.settings.time_ns, setup)
        elif name == _OUR_OWN:
            self.at_start.append(InputEvent(time_ns, name, data, read_event(name, data, message)))
        if (service := INPUT_SLOTS.get(name)) and service != _OUR_OWN:
            self.events.append(InputEvent(time_ns, service, data, read_event(service, data, message)))
        self.recorded.add(name, message, data)  # last, so that it gets no invalid speed

    def apply_setups(self) -> None:
        setups = [self.setups[time_ns] for time_ns in sorted(self.setups)]
        self.events = list(with_setups(self.events, setups))
        self.at_start.insert(0, setups[-1].optics)  # a camera may declare itself only after its first frames
        self.at_start.append(InputEvent.made(0, "carState", {"vEgo": 0}))  # what a daemon takes if none comes
        calibrations = [event.data for event in self.events if event.service == "liveCalibration"]
        self.recorded.set_up(calibrations, setups[-1].camera_offset_m)

    def _add_start(self, start: Any) -> None:
        self.at_start.append(InputEvent.made(0, "deviceState", {"deviceType": start.deviceType.raw}))
        for entry in start.params.entries:
            if entry.key == FORMAT_KEY:
                if entry.value != b"%d" % FORMAT:
                    named = printable(entry.value[:20].decode(errors="replace"))
                    raise RefusedSegment(f"it was recorded in format {named}, which needs a newer modeld")
                self.is_ours = True
            elif entry.key == "CalibrationParams" and entry.value[:1] not in (b"", b"{"):  # early releases kept JSON
                apply_event(VehicleState(), "liveCalibration", entry.value)
                self.at_start.append(InputEvent(0, "liveCalibration", entry.value))
            elif entry.key in ("CarParams", "CarParamsPersistent") and entry.value:
                car = decode_car_params(entry.value)
                delays = {name: getattr(car, name) for name in ("longitudinalActuatorDelay", "steerActuatorDelay")}
                self.at_start.append(InputEvent.made(0, "carParams", delays))


def _frame_meta(message: Any, logged_ns: int) -> FrameMeta | None:
    """None unless the message has times on the log's clock."""
    if not message.timestampEof or abs(message.timestampEof - logged_ns) > _MAX_LOGGING_DELAY_NS:
        return None
    return FrameMeta.ending(message.frameId, message.timestampEof, message.timestampSof)


def read_segment_log(segment: Segment, diagnostics: Diagnostics) -> SegmentLog:
    """From the best log, continued by the qlog where that goes on for longer. With no log, it is empty."""
    log = SegmentLog()
    if os.path.exists(segment.folder / LOCK):  # noqa: PTH110 (False, not an error, if it cannot be read)
        diagnostics.warn(f"{segment.name} has an {LOCK}, so it is still being written or was cut off")
    for path in segment.find((*RLOGS, *QLOGS)):
        try:
            faults = log.extend(path, diagnostics)
        except OverLimit:
            raise
        except RefusedSegment as error:
            raise RefusedSegment(f"cannot read {path}: {error}") from error
        except InputError as error:
            diagnostics.warn(f"{error}; going on without it")
            continue
        if faults:
            diagnostics.warn(f"{path}: ignoring {len(faults)} unusable messages (of the first, {faults[0]})")
    log.events.sort(key=lambda event: event.time_ns)
    if log.setups:
        log.apply_setups()
    return log
