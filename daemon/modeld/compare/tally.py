"""Adds the segments' results up."""

import tempfile
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from modeld.compare.motion import QUANTITIES
from modeld.compare.part import LeftOut
from modeld.compare.results import Place, Result
from modeld.compare.signals import HORIZONS_S, NAMES, SIGNALS
from modeld.compare.worst import Peak, Worst
from modeld.core.arrays import Floats

PERCENTILES = {"p50": 50, "p95": 95, "p99": 99}
STATISTICS = ("mean", *PERCENTILES, "max")
MOMENTS = 6
_BINS = 32
_TIE = 1e-3
"""In metres, or metres a second. Two engines' rounding must not make one of them the closer."""

Fields = dict[str, Any]


class Found(NamedTuple):
    place: Place
    row: int
    reading: list[float]


def number(value: Any) -> float | None:
    """For JSON, with the digits that a float32 has."""
    return float(str(np.float32(value))) if np.isfinite(value) else None


def closer_side(a_error: float, b_error: float) -> str | None:
    return None if abs(a_error - b_error) < _TIE else "a" if a_error < b_error else "b"


def distribution(differences: Floats) -> Fields:
    """It reorders them."""
    if not len(differences):
        return {"frames": 0, "differing": 0, **dict.fromkeys(STATISTICS), "histogram": []}
    mean, largest = differences.mean(dtype=np.float64), float(differences.max())
    counts, _ = np.histogram(differences, np.linspace(0, largest or 1, _BINS + 1))
    percentiles = np.percentile(differences, list(PERCENTILES.values()), overwrite_input=True)
    return {
        "frames": len(differences),
        "differing": int(np.count_nonzero(differences)),
        **dict(zip(STATISTICS, map(number, (mean, *percentiles, largest)), strict=True)),
        "histogram": counts.tolist(),
    }


class Tally:
    def __init__(self, files: ExitStack) -> None:
        # Exact percentiles need every difference. They wait on disk, and are read back one signal at a time.
        self._spools = [files.enter_context(tempfile.TemporaryFile()) for _ in SIGNALS]  # noqa: SIM115
        self.worst = [Worst[Found](MOMENTS) for _ in SIGNALS]
        self.segments: list[Fields] = []
        self._left_out = np.zeros(len(LeftOut), np.int64)
        self._sums, self._counts = np.zeros((2, len(SIGNALS), 2))
        self._errors, self._wins = np.zeros((2, len(QUANTITIES), len(HORIZONS_S), 2))
        self._judged = np.zeros((len(QUANTITIES), len(HORIZONS_S)), np.int64)

    def add(self, result: Result) -> None:
        place, part, errors = result
        values, differences = part.readings[..., :2], part.readings[..., 2]
        for spool, column in zip(self._spools, differences.T, strict=True):
            spool.write(column[~np.isnan(column)].tobytes())
        for at, row in part.peaks.tolist():
            found = Found(place, row, part.readings[row, at].tolist())
            self.worst[at].offer(Peak(found.reading[2], place.drive_number, int(part.frame_ids[row]), found))
        known = ~np.isnan(values) & ~np.isnan(differences)[..., None]
        self._sums += values.sum(axis=0, where=known, dtype=np.float64)
        self._counts += known.sum(axis=0)
        self._left_out += part.left_out
        self._errors += np.nansum(errors, axis=0)
        self._wins += (errors < errors[..., ::-1]).sum(axis=0)
        self._judged += (~np.isnan(errors[..., 0])).sum(axis=0)
        largest = map(number, np.fmax.reduce(differences, initial=-np.inf))
        self.segments.append(
            {"drive": place.drive, "segment": place.segment}
            | place.receipt.model_dump(include={"frames", "first_frame_id", "last_frame_id"})
            | {"compared": len(differences), "max": dict(zip(NAMES, largest, strict=True))}
        )

    def frames(self) -> Fields:
        compared = sum(segment["compared"] for segment in self.segments)
        left_out = {reason.name.lower(): int(self._left_out[reason]) for reason in LeftOut}
        return {"total": compared + sum(left_out.values()), "compared": compared, "left_out": left_out}

    def signals(self) -> dict[str, Fields]:
        return {signal.name: {"unit": signal.unit} | self._signal(at) for at, signal in enumerate(SIGNALS)}

    def closer(self) -> list[Fields]:
        """Empty where no log has the car's motion."""
        rows = []
        for at, (quantity, unit) in enumerate(QUANTITIES.items()):
            for step, horizon_s in enumerate(HORIZONS_S):
                if frames := int(self._judged[at, step]):
                    (a, b), wins = self._errors[at, step] / frames, self._wins[at, step]
                    rows.append(
                        {"quantity": quantity, "unit": unit, "horizon_s": horizon_s, "frames": frames}
                        | {"a_error": number(a), "b_error": number(b), "closer": closer_side(a, b)}
                        | {"a_closer_frames": int(wins[0]), "b_closer_frames": int(wins[1])}
                    )
        return rows

    def _signal(self, at: int) -> Fields:
        self._spools[at].seek(0)
        means = (
            total / count if count else np.nan for total, count in zip(self._sums[at], self._counts[at], strict=True)
        )
        return (
            distribution(np.fromfile(self._spools[at], np.float32))
            | dict(zip(("a_mean", "b_mean"), map(number, means), strict=True))
            | {"worst": list(map(_moment, self.worst[at].peaks))}
        )


def _moment(peak: Peak[Found]) -> Fields:
    place, _, reading = peak.detail
    where = {"drive": place.drive, "segment": place.segment, "frame": peak.frame_id}
    return where | dict(zip(("a", "b", "difference"), map(number, reading), strict=True))
