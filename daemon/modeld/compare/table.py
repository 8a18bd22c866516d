"""`frames.csv`: a row for each frame that was compared."""

import csv
from itertools import product
from typing import TextIO

import numpy as np

from modeld.compare.job import SIDES
from modeld.compare.motion import QUANTITIES
from modeld.compare.results import Result
from modeld.compare.signals import HORIZONS_S, NAMES
from modeld.replay.dump import as_cell

COLUMNS = (
    *("drive", "segment", "frame", "time_s"),
    *(f"{name}_{kind}" for name, kind in product(NAMES, (*SIDES, "difference"))),
    *(f"{name}_error_{horizon}s_{side}" for name, horizon, side in product(QUANTITIES, HORIZONS_S, SIDES)),
)


class Table:
    def __init__(self, file: TextIO) -> None:
        self._writer = csv.writer(file, lineterminator="\n")
        self._writer.writerow(COLUMNS)

    def add(self, result: Result) -> None:
        place, part, errors = result
        names = as_cell(place.drive), as_cell(place.segment)
        for frame_id, time_s, *values in zip(part.frame_ids, part.times_s, part.readings, errors, strict=True):
            cells = ("" if value != value else f"{value:.7g}" for value in np.concatenate(values, axis=None).tolist())
            self._writer.writerow((*names, frame_id, f"{time_s:.3f}", *cells))
