"""What a segment's log says about its frames and the daemon's inputs."""

import os
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import capnp

from modeld.bus.inputs import apply_event, input_service
from modeld.core.inputs import VehicleState
from modeld.recordings.logs import OverLimit, read_log
from modeld.recordings.notes import Notes
from modeld.recordings.recorded import Recorded
from modeld.recordings.sources import LOCK, QLOGS, RLOGS, Segment
from modeld.recordings.stamps import IndexEntry, Stamp
from modeld.recordings.ticks import Logged
from modeld.util.errors import InputError
from modeld_msgs import MessageError, decode, decode_car_params, service_of

_INDEXES = ("roadEncodeIdx", "wideRoadEncodeIdx", "qRoadEncodeIdx", "driverEncodeIdx")
_STATES = ("roadCameraState", "wideRoadCameraState", "driverCameraState")
_DRIVER_TYPE, _OTHER_TYPES = 5, (2, 4)
"""Until 2020, the road camera's index also listed the driver video, and videos that we do not read."""
_NOT_ENCODED = 2**32 - 1
_MAX_LOGGING_DELAY_NS = 10_000_000_000
"""A frame time that is further from its message's is on another clock, as a simulator's or a webcam's is."""
_OUR_OWN = "modeldOptics"  # other forks put other structs in its slot


@dataclass
class SegmentLog:
    events: list[Logged] = field(default_factory=list)
    """Sound ones, in order of time."""
    at_start: list[Logged] = field(default_factory=list)
    """What `initData` tells of the time before the route began."""
    indexes: dict[str, list[IndexEntry]] = field(default_factory=lambda: defaultdict(list))
    states: dict[str, dict[int, Stamp]] = field(default_factory=lambda: defaultdict(dict))
    untimed: set[str] = field(default_factory=set)
    """The camera states that have the time of their logging, for lack of their own."""
    recorded: Recorded = field(default_factory=Recorded)
    latest_ns: int = -1

    def add(self, data: bytes, after_ns: int) -> None:
        if (event := decode(data)).logMonoTime <= after_ns:
            return
        self.latest_ns = max(self.latest_ns, event.logMonoTime)
        name = service_of(event)
        if name in _INDEXES:
            index = getattr(event, name)
            if index.type.raw not in _OTHER_TYPES and index.segmentId != _NOT_ENCODED:
                stamp = _stamp(index, event.logMonoTime) or Stamp(index.frameId, 0, 0)
                entry = IndexEntry(index.segmentNum, index.segmentId, stamp, event.logMonoTime)
                self.indexes["driverEncodeIdx" if index.type.raw == _DRIVER_TYPE else name].append(entry)
        elif name in _STATES:
            state = getattr(event, name)
            if not (own := _stamp(state, event.logMonoTime)):
                self.untimed.add(name)
            self.states[name][state.frameId] = own or Stamp.ending(state.frameId, event.logMonoTime)
        elif name == "initData":
            self._add_start(event.initData)
        if (service := input_service(event)) and service != _OUR_OWN:
            apply_event(VehicleState(), service, data)
            self.events.append(Logged(event.logMonoTime, service, data))
        self.recorded.add(name, event, data)  # last, so that it gets no unsound speed

    def _add_start(self, start: Any) -> None:
        self.at_start.append(Logged.made(0, "deviceState", {"deviceType": start.deviceType.raw}))
        for entry in start.params.entries:
            if entry.key == "CalibrationParams" and entry.value[:1] not in (b"", b"{"):  # early releases kept JSON
                apply_event(VehicleState(), "liveCalibration", entry.value)
                self.at_start.append(Logged(0, "liveCalibration", entry.value))
            elif entry.key in ("CarParams", "CarParamsPersistent") and entry.value:
                car = decode_car_params(entry.value)
                delays = {name: getattr(car, name) for name in ("longitudinalActuatorDelay", "steerActuatorDelay")}
                self.at_start.append(Logged.made(0, "carParams", delays))


def _stamp(message: Any, logged_ns: int) -> Stamp | None:
    """None unless the message has times on the log's clock."""
    if not message.timestampEof or abs(message.timestampEof - logged_ns) > _MAX_LOGGING_DELAY_NS:
        return None
    return Stamp.ending(message.frameId, message.timestampEof, message.timestampSof)


def read_segment_log(segment: Segment, notes: Notes) -> SegmentLog:
    """From the best log, continued by the qlog where that goes on for longer. With no log, it is empty."""
    log = SegmentLog()
    if os.path.exists(segment.folder / LOCK):  # noqa: PTH110 (False, not an error, if it cannot be read)
        notes.warn(f"{segment.name} has an {LOCK}, so it is still being written or was cut off")
    for path in segment.find((*RLOGS, *QLOGS)):
        try:
            messages = read_log(path, notes)
        except OverLimit:
            raise
        except InputError as error:
            notes.warn(f"{error}; going on without it")
            continue
        faults, after_ns = [], log.latest_ns
        for data in messages:
            try:
                log.add(data, after_ns)
            except (MessageError, capnp.KjException, UnicodeDecodeError) as error:
                faults.append(str(error) if isinstance(error, MessageError) else "it is damaged")
        if faults:
            notes.warn(f"{path}: ignoring {len(faults)} unusable messages (of the first, {faults[0]})")
    log.events.sort(key=lambda event: event.time_ns)
    return log
