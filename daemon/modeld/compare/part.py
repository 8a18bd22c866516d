"""One segment's comparison, as a worker leaves it for the summary. Its receipt has the format's version."""

from dataclasses import dataclass, fields
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from modeld.core.arrays import Doubles, Floats
from modeld.models.files import replacing

PART = "frames.npz"


class LeftOut(IntEnum):
    UNFILLED_HISTORY = 0
    NOT_FINITE = 1
    NO_OUTPUT = 2
    """A side skipped the frame, or the log does not hold its outputs."""


@dataclass(frozen=True)
class Part:
    frame_ids: NDArray[np.int64]
    """Of the frames that were compared."""
    times_s: Doubles
    readings: Floats
    """(frames, signals, A's value, B's and the difference)."""
    plans: Floats
    """(frames, sides, horizons, x, y and speed)."""
    left_out: NDArray[np.int64]
    """How many, for each reason."""
    peaks: NDArray[np.int64]
    """Rows of a signal's index and a frame's."""
    speeds: Doubles
    yaw_rates: Doubles
    """The car's, as rows of time and value."""

    def save(self, path: Path, pictures: dict[int, bytes]) -> None:
        """`pictures` are by a frame's index."""
        arrays: dict[str, Any] = {f"picture{row}": np.frombuffer(data, np.uint8) for row, data in pictures.items()}
        with replacing(path) as staged, staged.open("wb") as file:
            np.savez(file, **vars(self), **arrays)


def load_part(path: Path) -> Part:
    with np.load(path) as arrays:
        return Part(*(arrays[each.name] for each in fields(Part)))


def load_picture(path: Path, row: int) -> bytes:
    with np.load(path) as arrays:
        return bytes(arrays[f"picture{row}"].tobytes())
