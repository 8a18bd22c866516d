"""What every source becomes: one tick for each frame of the main camera."""

import math
import queue
import sys
import threading
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from modeld.core.geometry import Rpy, Stream
from modeld.core.nv12 import Image, Nv12, Size
from modeld.core.pairing import Frame, FramePair
from modeld.recordings.recorded import Recorded
from modeld.recordings.stamps import Stamp
from modeld.util.errors import InputError
from modeld_msgs import encode

ALL_FRAMES = range(2**32)
_PREFETCH = 2

Item = TypeVar("Item")


class Logged(NamedTuple):
    """A message for one of the daemon's input services."""

    time_ns: int
    service: str
    data: bytes

    @classmethod
    def made(cls, time_ns: int, service: str, fields: Mapping[str, Any]) -> "Logged":
        return cls(time_ns, service, encode(service, fields, time_ns=time_ns))


class Shot(NamedTuple):
    frame: Frame
    image: Image

    @classmethod
    def of(cls, stream: Stream, stamp: Stamp, image: Image) -> "Shot":
        return cls(Frame(stream, image.layout, *stamp, pixels=image.pixels), image)


class DriveFrame(NamedTuple):
    segment: str
    events: list[Logged]
    """Those since the previous tick that were logged before this frame ended."""
    shots: tuple[Shot, ...]
    """The main camera's, then the wide camera's if that is another."""
    recorded: Recorded = Recorded()
    """From the whole segment's log."""
    expected_frames: int | None = None
    """In the whole segment."""
    live: bool = False
    driver_shots: tuple[Shot, ...] = ()
    """Those since the previous tick."""

    @property
    def pair(self) -> FramePair:
        return FramePair(self.shots[0].frame, self.shots[-1].frame)


@dataclass(frozen=True)
class Footage:
    """What the user says about a source, which counts over what it says itself, and which part to read."""

    fov_deg: float | None = None
    focal_px: float | None = None
    pitch_rad: float | None = None
    yaw_rad: float | None = None
    speed_mps: float | None = None
    size: Size | None = None
    frames: range = ALL_FRAMES
    calibration: Rpy | None = None
    """A fixed one from the settings. `pitch_rad` and `yaw_rad` count over it."""
    driver: bool = False
    """Whether to decode the driver camera too."""
    track: int | None = None
    """Which of a plain video's tracks to use, from 1."""

    def __post_init__(self) -> None:
        if self.fov_deg is not None and self.focal_px is not None:
            raise InputError("--fov and --focal say the same thing; give one")
        for flag, value, low, high, unit in (
            ("fov", self.fov_deg, 5, 175, "degrees"),
            ("focal", self.focal_px, 1, 1e5, "pixels"),
            ("pitch", self.pitch_rad, -0.7, 0.7, "radians"),
            ("yaw", self.yaw_rad, -0.7, 0.7, "radians"),
            ("speed", self.speed_mps, 0, 100, "metres a second"),
        ):
            if value is not None and not low <= value <= high:
                raise InputError(f"--{flag} cannot be {value:g}; it is in {unit}, from {low:g} to {high:g}")
        if self.size:
            Nv12.padded(*self.size)

    def focal_for(self, width: int) -> float | None:
        return self.focal_px if self.fov_deg is None else width / 2 / math.tan(math.radians(self.fov_deg) / 2)


def prefetched(items: Generator[Item, None, None]) -> Generator[Item, None, None]:
    """Runs the generator a few items ahead, on a thread. Decoding releases the GIL, so it overlaps other work."""
    ready: queue.Queue[tuple[Item] | BaseException | None] = queue.Queue(_PREFETCH)
    abandoned = threading.Event()

    def produce() -> None:
        try:
            with closing(items):
                for item in items:
                    if abandoned.is_set():
                        break
                    ready.put((item,))
            ready.put(None)
        except BaseException as error:
            ready.put(error)

    def consume() -> Iterator[Item]:
        while isinstance(entry := ready.get(), tuple):
            yield entry[0]
        ready.put(None)  # so that a second call ends too
        if entry and not abandoned.is_set():
            raise entry

    threading.Thread(target=produce, daemon=True).start()
    try:
        yield from consume()
    finally:
        abandoned.set()
        if not sys.is_finalizing():  # by then the thread no longer runs
            for _ in consume():  # frees the thread, and waits until it has closed its files
                pass
