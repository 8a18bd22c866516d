"""Loads a job's models once, and then does one piece of work after another."""

import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from modeld.core.calibrator import Calibrator
from modeld.recordings.drives import OutOfRange, ticks_of
from modeld.recordings.lead_in import LeadIn, find_lead_in
from modeld.recordings.notes import Notes
from modeld.recordings.sources import Clip, Drive, Route
from modeld.recordings.ticks import ALL_FRAMES, DriveFrame, Footage
from modeld.replay.choice import Choice
from modeld.replay.lockstep import Model, Moment, moments_of
from modeld.replay.pieces import Piece
from modeld.replay.receipts import Keys, Receipt, hashes, input_files, library_versions, program_digest, write_receipt
from modeld.settings import Settings
from modeld.util.errors import InputError, first_line

_IGNORED_SETTINGS = {
    # Each model's own recipe covers these.
    *("model", "driver_model", "behaviour", "engine", "device", "warp_device", "home"),
    # Only the daemon, the store and the bus read these.
    *("manager", "swap_while_engaged", "probation", "fallback", "fallback_engine", "fallback_device", "spare_worker"),
    *("step_deadline", "load_deadline", "fault_seconds", "fault_files", "latency_budget", "params_root"),
    *("cores", "realtime_priority", "metrics_port", "fork_manager", "check_interval", "download_timeout"),
    *("catalog", "bundle_catalog", "repositories", "mirrors", "lfs_servers"),
    *("transport", "bus", "remote_camera", "port_scheme", "renamed_services", "ports"),
}
"""A change to any other setting makes a rerun start again, so a new setting is safe without being listed."""


class Unusable(InputError):
    """A segment lacks what the job needs."""


class Ticked(Protocol):
    @property
    def tick(self) -> DriveFrame: ...


Item = TypeVar("Item", bound=Ticked)


@dataclass(frozen=True)
class Job(ABC, Generic[Item]):
    """What is to be made of each segment. It is plain data, so that it can be sent to a worker."""

    out: Path
    """It gets a folder for each segment."""
    settings: Settings
    footage: Footage
    choices: Mapping[str, Choice]
    """The models, by their role."""

    @property
    def recipe(self) -> Mapping[str, object]:
        """All that decides the results, except the input files. A subclass's fields are part of it."""
        return vars(self) | {
            "out": None,
            "settings": self.settings.model_dump(exclude=_IGNORED_SETTINGS),
            "footage": asdict(self.footage),
            "choices": {role: choice.recipe for role, choice in self.choices.items()},
            "job": type(self).__name__,
            "program": program_digest(),
            "libraries": library_versions(),
        }

    @property
    def calibrates(self) -> bool:
        return self.settings.calibrate and bool(self.choices)

    @abstractmethod
    def run(
        self, moments: Iterator[Moment], models: Mapping[str, Model], calibrator: Calibrator | None, notes: Notes
    ) -> Iterator[Item]:
        """One item for each moment, those of the lead-in included."""

    @abstractmethod
    def write(self, drive: Drive, items: Iterator[Item], notes: Notes) -> list[Path]:
        """One segment's files. Raises `Unusable` if there can be none."""


class Order(NamedTuple):
    piece: Piece
    keys: Keys


Outcomes = dict[str, Receipt | Notes]
"""By segment. Notes without a failure mean that it has no frame in the range."""


class Worker:
    def __init__(
        self,
        job: Job[Any],
        program: str,
        cores: int | None,
        notes: Notes | None = None,
        on_tick: Callable[[DriveFrame], None] = lambda _: None,
    ) -> None:
        """`program` is the coordinator's digest. `cores` limits the threads of an engine on the CPU."""
        if program != program_digest():
            raise InputError(f"{socket.gethostname()} has another modeld than the command; install the same everywhere")
        self._job, self._notes, self._on_tick = job, notes, on_tick
        with ExitStack() as stack:
            self._models = {role: stack.enter_context(choice.open(cores)) for role, choice in job.choices.items()}
            self.close = stack.pop_all().close

    def __call__(self, order: Order) -> Outcomes:
        (piece, keys), notes, written = order, Notes(self._notes), dict[str, Receipt]()
        while piece.wanted:
            try:
                for name, receipt in self._receipts(piece, keys, notes):
                    write_receipt(self._job.out / name, receipt)
                    written[name] = receipt
                break
            except OSError:
                raise  # a full disk would fail every other segment too
            except Exception as error:  # whatever is wrong with one recording, the others go on
                piece = _after_failure(piece, error, written, notes)
        return {name: written.get(name) or self._unwritten(name, notes.about(name)) for name in order.piece.names}

    def _unwritten(self, name: str, notes: Notes) -> Notes:
        found = Notes()
        found.warnings, found.failure = notes.warnings, notes.failure
        if not found.failure and self._job.footage.frames == ALL_FRAMES:
            found.failure = f"{name} has no video that can be decoded"
        return found

    def _receipts(self, piece: Piece, keys: Keys, notes: Notes) -> Iterator[tuple[str, Receipt]]:
        """Yields each once its segment's files are in place."""
        job, names = self._job, piece.drive.names
        stretch, lead_in = self._stretch(piece, notes)
        calibrator = Calibrator() if job.calibrates else None
        vehicle = replace(job.settings.vehicle, calibration=None)  # a fixed one comes with the ticks
        origin = -1 if lead_in.from_start else names.index(stretch.names[0])

        with closing(self._ticks(stretch, lead_in, notes)) as ticks:
            items = job.run(moments_of(ticks, vehicle, calibrator), self._models, calibrator, notes)
            for name, segment in groupby(items, lambda item: item.tick.segment):
                if (at := names.index(name)) not in piece.wanted:
                    continue
                own, frame_ids = notes.about(name), list[int]()
                try:
                    files = job.write(piece.drive, self._counted(segment, frame_ids), own)
                except Unusable as error:
                    own.failure = str(error)
                    continue
                if calibrator and not calibrator.count and name == names[-1]:
                    own.warn(
                        f"{names[0]}: the model saw no straight, fast driving, so there is no calibration estimate"
                    )
                yield (
                    name,
                    Receipt(
                        key=keys.key(at, at - origin),
                        reach=at - origin,
                        files=dict(zip((file.name for file in files), hashes(files), strict=True)),
                        engines=[model.engine.description for model in self._models.values()],
                        frames=len(frame_ids),
                        first_frame_id=frame_ids[0],
                        last_frame_id=frame_ids[-1],
                        estimated_calibration=calibrator.estimate if calibrator and calibrator.count else None,
                        assumptions=own.assumptions,
                        warnings=own.warnings,
                    ),
                )

    def _stretch(self, piece: Piece, notes: Notes) -> tuple[Drive, LeadIn]:
        """All that is read for a piece."""
        if isinstance(piece.drive, Clip):
            return piece.drive, LeadIn()
        segments, first = piece.drive.segments, 0 if piece.exact else piece.wanted[0]
        history_steps = max((model.contract.history_steps for model in self._models.values()), default=0)
        lead_in = find_lead_in(segments[:first], history_steps, notes) if self._models else LeadIn(from_start=not first)
        stretch = Route((*lead_in.segments, *segments[first : piece.wanted[-1] + 1]))
        # The readers would go on without a file, and the result would pass for that of the whole segment.
        if absent := next((path for files in input_files(stretch) for path in files if not path.exists()), None):
            raise InputError(f"{socket.gethostname()} does not have {absent}; keep it on a path that all nodes see")
        return stretch, lead_in

    def _ticks(self, stretch: Drive, lead_in: LeadIn, notes: Notes) -> Generator[DriveFrame, None, None]:
        """They end quietly, so that the segment being written is kept."""
        own = notes.about(stretch.names[0]) if isinstance(stretch, Clip) else notes
        try:
            yield from ticks_of(stretch, self._job.footage, own, lead_in)
        except OutOfRange:
            pass
        except InputError as error:
            own.failure = str(error)  # a route's segments have each been given their own

    def _counted(self, items: Iterator[Item], frame_ids: list[int]) -> Iterator[Item]:
        for item in items:
            frame_ids.append(item.tick.pair.main.frame_id)
            yield item
            self._on_tick(item.tick)


def _after_failure(piece: Piece, error: Exception, written: Collection[str], notes: Notes) -> Piece:
    """Blames the segment that was under way, and returns the rest. An exact piece could not get past it."""
    names = piece.drive.names
    left = [at for at in piece.wanted if names[at] not in written and not notes.about(names[at]).failure]
    cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {first_line(error)}"
    for at in (blamed := left if piece.exact else left[:1]):
        notes.about(names[at]).failure = f"{names[at]} could not be replayed: {cause}"
    return replace(piece, wanted=tuple(left[len(blamed) :]))
