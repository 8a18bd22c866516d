"""The signals over time, thinned to a size that does not grow with the number of drives."""

import base64
import math
from collections.abc import Iterator
from typing import IO

import numpy as np

from modeld.compare.part import Part
from modeld.compare.results import Result
from modeld.core.arrays import Floats

MAX_POINTS = 24_000
"""Twenty minutes keep every frame."""


def thinned(part: Part, first_id: int, stride: int) -> Floats:
    """(points, signals, frame from the first, A, B and difference). Each point is its stretch's worst frame."""
    frames, signals, _ = part.readings.shape
    differences = np.nan_to_num(part.readings[..., 2], nan=-1)
    padded = np.pad(differences, ((0, -frames % stride), (0, 0)), constant_values=-2)
    rows = padded.reshape(-1, stride, signals).argmax(axis=1) + np.arange(0, frames, stride)[:, None]
    return np.dstack([part.frame_ids[rows] - first_id, part.readings[rows, np.arange(signals)]]).astype("<f4")


class Series:
    """Waits in `spool` until the report is written."""

    def __init__(self, spool: IO[bytes], frames: int) -> None:
        self._spool, self.stride = spool, max(1, math.ceil(frames / MAX_POINTS))

    def add(self, result: Result) -> None:
        points = thinned(result.part, result.place.receipt.first_frame_id, self.stride)
        self._spool.write(base64.b64encode(points.tobytes()) + b"\n")

    def lines(self) -> Iterator[str]:
        """One for each segment, in base64."""
        self._spool.seek(0)
        return (line.decode() for line in self._spool)
