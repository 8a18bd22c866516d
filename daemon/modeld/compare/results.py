"""Reads the segments' parts back, in order and two at a time, so that memory does not grow with their number."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from modeld.compare.motion import plan_errors
from modeld.compare.part import PART, Part, load_part
from modeld.core.arrays import Doubles
from modeld.core.errors import printable
from modeld.replay.receipts import Receipt
from modeld.replay.sources import Drive, Route


class Place(NamedTuple):
    """A segment. Its names are fit to be shown."""

    drive_number: int
    drive: str
    segment: str
    file: Path
    receipt: Receipt


class Result(NamedTuple):
    place: Place
    part: Part
    errors: Doubles
    """As `plan_errors` gives them."""


def results(drives: Sequence[Drive], receipts: Mapping[str, Receipt], folder: Path) -> Iterator[Result]:
    for number, drive in enumerate(drives):
        route = printable(drive.segments[0].route if isinstance(drive, Route) else drive.names[0])
        places = (
            Place(number, route, printable(name), folder / name / PART, receipts[name])
            for name in drive.names
            if name in receipts
        )
        loaded = ((place, load_part(place.file)) for place in places)
        for current, following in pairwise(chain(loaded, [None])):
            assert current is not None
            place, part = current
            parts = [part, following[1]] if following else [part]  # the last frames' future is in the next log
            speeds, yaw_rates = (
                np.vstack([each.speeds for each in parts]),
                np.vstack([each.yaw_rates for each in parts]),
            )
            yield Result(place, part, plan_errors(part.times_s, part.plans, speeds, yaw_rates))
