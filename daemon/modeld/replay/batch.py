"""Runs a job over drives: finds what is finished, hands out the rest, and gathers the outcomes."""

import logging
import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from modeld.recordings.drives import OUT_OF_RANGE
from modeld.recordings.notes import Notes
from modeld.recordings.sources import Clip, Drive
from modeld.recordings.ticks import DriveFrame
from modeld.replay.pieces import Split, pieces_of
from modeld.replay.pool import Abandoned, LocalPool, Pool
from modeld.replay.ray_setup import connected
from modeld.replay.receipts import Keys, Receipt, digest, program_digest, read_receipt
from modeld.replay.worker import Job, Order, Outcomes, Worker
from modeld.util.errors import InputError, ModeldError

log = logging.getLogger(__name__)

Outcoming = Generator[tuple[str, Receipt | Notes], None, None]
Progress = Callable[[str, float], None]
"""Takes a segment's name, and how many segments are done."""


@dataclass(frozen=True)
class Spread:
    """How the work is to be shared out."""

    jobs: int | None = None
    ray: str | None = None
    exact: bool = False
    redo: bool = False


@dataclass
class Batch:
    job: Job[Any]
    """With its engines and devices decided."""
    receipts: dict[str, Receipt] = field(default_factory=dict)
    skipped: set[str] = field(default_factory=set)
    """The segments that an earlier run had finished."""
    failures: dict[str, str] = field(default_factory=dict)
    crashed: bool = False
    """Whether one of them is the work of a dying worker, and so perhaps not the input's fault."""
    seconds: float = 0.0

    @property
    def pace(self) -> dict[str, float]:
        """Of this run alone. A lead-in costs time, and its frames are not counted."""
        frames = sum(receipt.frames for name, receipt in self.receipts.items() if name not in self.skipped)
        rate = frames / self.seconds if frames else 0.0
        return {"replayed_frames": frames, "seconds": round(self.seconds, 3), "frames_per_second": round(rate, 1)}

    @property
    def exit_code(self) -> int:
        return ModeldError.exit_code if self.crashed else InputError.exit_code if self.failures else 0

    @property
    def errors(self) -> list[str]:
        return list(self.failures.values()) if self.receipts or self.failures else [OUT_OF_RANGE]

    def check_range(self) -> None:
        if self.errors == [OUT_OF_RANGE]:
            raise InputError(OUT_OF_RANGE)


def check_drives(drives: Sequence[Drive], out: Path) -> None:
    """Refuses, before any work is done, what would lose something."""
    for drive in drives:
        if isinstance(drive, Clip) and (isinstance(drive.source, str) or drive.source.is_char_device()):
            raise InputError(f"{drive.source} is a live source; play it with `modeld feed`, or save it to a file first")
    if blocked := next((path for path in (out, *out.parents) if path.exists() and not path.is_dir()), None):
        raise InputError(f"{blocked} cannot be a folder, because a file is in the way; choose another --out")


def run_batch(job: Job[Any], drives: Sequence[Drive], spread: Spread, notes: Notes, progress: Progress) -> Batch:
    """A segment that fails is logged, and does not stop the others."""
    with _pool(job, spread) as pool:
        choices = {role: choice.placed(pool.device if pool else "auto") for role, choice in job.choices.items()}
        batch = Batch(job := replace(job, out=job.out.absolute(), choices=choices))
        exact = spread.exact or job.calibrates  # a calibrator remembers minutes
        split = Split.ROUTES if exact else Split.SEGMENTS if pool else Split.RUNS
        recipe = digest(job.recipe)
        orders = [order for drive in drives for order in _orders(batch, drive, recipe, split, notes, redo=spread.redo)]
        if batch.skipped:
            log.info("skipping %d segments that are finished; --redo does them again", len(batch.skipped))
        if orders:
            outcomes = _in_pool(batch, orders, pool) if pool else _here(batch, orders, notes, progress)
            with closing(outcomes):
                for name, outcome in outcomes:
                    _gather(batch, name, outcome, notes)
                    progress(name, len(batch.receipts) + len(batch.failures))
    return batch


@contextmanager
def _pool(job: Job[Any], spread: Spread) -> Iterator[Pool | None]:
    if spread.ray is None:
        yield LocalPool(spread.jobs) if spread.jobs and spread.jobs > 1 else None
        return
    for options in (choice.options for choice in job.choices.values()):
        if numbered := next((name for name in (options.device, options.warp_device) if name and ":" in name), None):
            raise InputError(f"Ray chooses each worker's GPU, so the device cannot be {numbered}; leave out the number")
    with connected(spread.ray):
        from modeld.replay.ray_pool import RayPool

        yield RayPool(spread.jobs, job.out.absolute())


def _orders(batch: Batch, drive: Drive, recipe: str, split: Split, notes: Notes, *, redo: bool) -> list[Order]:
    job, keys = batch.job, Keys(recipe, drive)
    for at, name in enumerate(() if redo else drive.names):
        if (receipt := read_receipt(job.out / name)) and keys.fit(receipt, at, exact=split is Split.ROUTES):
            batch.skipped.add(name)
            _gather(batch, name, receipt, notes)
    return [Order(piece, keys) for piece in pieces_of(drive, batch.skipped, split)]


def _here(batch: Batch, orders: Sequence[Order], notes: Notes, progress: Progress) -> Outcoming:
    done, last = float(len(batch.skipped)), None

    def on_tick(tick: DriveFrame) -> None:
        nonlocal done, last
        done = (done if tick.segment == last else math.ceil(done)) + 1 / (1 + (tick.expected_frames or math.inf))
        progress(last := tick.segment, done)

    with closing(Worker(batch.job, program_digest(), None, notes, on_tick)) as worker:
        started_s = time.monotonic()
        for order in orders:
            yield from worker(order).items()
        batch.seconds = time.monotonic() - started_s


def _in_pool(batch: Batch, orders: Sequence[Order], pool: Pool) -> Outcoming:
    started_s, on_gpu = time.monotonic(), any(choice.needs_gpu for choice in batch.job.choices.values())
    make = partial(Worker, batch.job, program_digest())
    with closing(pool.run(make, orders, lambda order: ", ".join(order.piece.names), on_gpu=on_gpu)) as results:
        for order, result in results:
            batch.crashed |= isinstance(result, Abandoned)
            yield from (_abandoned(order, result) if isinstance(result, Abandoned) else result).items()
    batch.seconds = time.monotonic() - started_s


def _abandoned(order: Order, abandoned: Abandoned) -> Outcomes:
    outcomes: Outcomes = {}
    for name in order.piece.names:
        outcomes[name] = notes = Notes()
        notes.failure = (
            f"{name} was given up: {abandoned.reason}; check for free memory, or try it alone without --jobs"
        )
    return outcomes


def _gather(batch: Batch, name: str, outcome: Receipt | Notes, notes: Notes) -> None:
    for text in outcome.assumptions:
        notes.assume(text)
    for text in outcome.warnings:
        notes.warn(text)
    if isinstance(outcome, Receipt):
        batch.receipts[name] = outcome
    elif outcome.failure:
        batch.failures[name] = outcome.failure
        log.error("%s", outcome.failure)
