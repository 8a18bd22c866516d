"""The three files that a comparison leaves."""

import fcntl
import json
import logging
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

from modeld.compare.gate import Limit, judge
from modeld.compare.job import RECORDED, SIDES
from modeld.compare.report import SIGNATURE, write_report
from modeld.compare.results import results
from modeld.compare.series import Series
from modeld.compare.table import COLUMNS, Table
from modeld.compare.tally import Fields, Tally
from modeld.compare.wording import left_out_text
from modeld.core.errors import InputError, printable
from modeld.models.files import replacing
from modeld.replay.batch import Batch
from modeld.replay.notes import Notes
from modeld.replay.sources import Drive

SUMMARY, TABLE, REPORT, SEGMENTS = "summary.json", "frames.csv", "report.html", "segments"
_FORMAT = 1
_SIGNATURES = {SUMMARY: '"kind": "modeld compare"', TABLE: ",".join(COLUMNS[:5]), REPORT: SIGNATURE}

log = logging.getLogger(__name__)


@contextmanager
def claimed(out: Path) -> Iterator[None]:
    """An earlier comparison may be replaced. Anything else may not, and neither may one that is under way."""
    for name, signature in _SIGNATURES.items():
        with suppress(FileNotFoundError), (out / name).open("rb") as file:
            if signature.encode() not in file.read(500):
                raise InputError(f"{out / name} is not from `modeld compare`; choose another --out")
    out.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(out, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another comparison is writing to {out}; wait for it, or choose another --out") from None
        except OSError:
            pass  # some network file systems cannot lock a folder
        yield
    finally:
        os.close(descriptor)


def write_outputs(
    out: Path, names: Sequence[str], drives: Sequence[Drive], batch: Batch, limits: Sequence[Limit], notes: Notes
) -> Fields:
    """`names` are the two sides as the user gave them. No file appears until all are whole, and the summary last."""
    with ExitStack() as stack:
        summary_path, table_path, report_path = (stack.enter_context(replacing(out / name)) for name in _SIGNATURES)
        tally, table = Tally(stack), Table(stack.enter_context(table_path.open("w", encoding="utf-8", newline="")))
        frames = sum(receipt.frames for receipt in batch.receipts.values())
        series = Series(stack.enter_context(tempfile.TemporaryFile()), frames)
        for result in results(drives, batch.receipts, batch.job.out):
            for sink in (tally, table, series):
                sink.add(result)
        summary = _summary(names, batch, tally, limits, notes)
        with summary_path.open("w") as file:
            json.dump(summary, file, indent=2, allow_nan=False)
        write_report(report_path, summary, tally, series)
    return summary


def _summary(names: Sequence[str], batch: Batch, tally: Tally, limits: Sequence[Limit], notes: Notes) -> Fields:
    frames, signals, errors = tally.frames(), tally.signals(), batch.errors
    if not frames["compared"] and batch.receipts:
        errors.append(f"no frame could be compared ({left_out_text(frames)}); give a longer drive")
        log.error("%s", errors[-1])
    not_finite = frames["left_out"]["not_finite"]
    doubt = "the comparison is incomplete" if errors else "a model's output was not finite" if not_finite else None
    differing = any(signal["differing"] for name, signal in signals.items() if name != "step_time")
    return {
        "kind": "modeld compare",
        "format": _FORMAT,
        "modeld": version("modeld"),
        **{side: _side(side, name, batch) for side, name in zip(SIDES, names, strict=True)},
        "complete": not errors,
        "identical": not doubt and not differing,
        "frames": frames,
        "signals": signals,
        "closer": tally.closer(),
        "gate": judge(limits, signals, doubt),
        "segments": tally.segments,
        "failed_segments": list(map(printable, batch.failures)),
        "errors": list(map(printable, errors)),
        "warnings": list(map(printable, notes.warnings)),
        "assumptions": list(map(printable, notes.assumptions)),
        "skipped_segments": len(batch.skipped),
        **batch.pace,
    }


def _side(side: str, name: str, batch: Batch) -> Fields:
    if not (choice := batch.job.choices.get(side)):
        return {"name": RECORDED, **dict.fromkeys(("model", "toy", "sha256", "behaviour", "engine"))}
    contract, at = choice.contract, list(batch.job.choices).index(side)
    engines = dict.fromkeys(receipt.engines[at] for receipt in batch.receipts.values())
    return {
        "name": printable(name),
        "model": printable(contract.name),
        "toy": contract.toy and printable(contract.toy),
        "sha256": contract.sha256,
        "behaviour": str(contract.behaviour),
        "engine": printable(", ".join(engines)) or None,
    }
