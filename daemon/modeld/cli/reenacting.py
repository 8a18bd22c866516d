"""`modeld replay` of fault recordings."""

import json
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

from modeld.cli.fetching import fetch_model
from modeld.engines.registry import open_engine
from modeld.models.model_files import is_stored, model_files
from modeld.models.reader import read_contract
from modeld.recordings.fault_file import SUFFIX, read_recording
from modeld.replay.replay import FaultReport, replay_fault
from modeld.replay.steps import Model
from modeld.settings import Settings
from modeld.util.errors import InputError, printable
from modeld.util.files import user_path


def replay_faults(sources: Sequence[str], out: Path, model: str | None, settings: Settings, *, as_json: bool) -> None:
    """Without `model`, each runs on the one that failed."""
    if others := [source for source in sources if not source.endswith(SUFFIX)]:
        raise InputError(f"{others[0]} is not a fault recording; replay it on its own")
    reports = []
    for path in map(user_path, sources):
        recording = read_recording(path)
        if not model and not all(map(is_stored, model_files([Path(recording.model.path)]))):
            raise InputError(f"{recording.model.name} is not at {recording.model.path} here; name it with --model")
        contract = read_contract(files := fetch_model(model or recording.model.path, settings), driver=False)
        own = recording.model.behaviour if contract.sha256 == recording.model.sha256 else ""
        contract = read_contract(files, behaviour=settings.behaviour or own, driver=False)
        with closing(open_engine(contract, settings.engine_options)) as engine:
            reports.append(replay_fault(recording, Model(contract, engine), out / path.stem))
        if not as_json:
            print(*map(printable, _summary(reports[-1], recording.model.name, recording.model.engine)), sep="\n")
    if as_json:
        print(json.dumps({"faults": [asdict(report) for report in reports]}, indent=2, default=str))


def _summary(report: FaultReport, name: str, engine: str) -> list[str]:
    def listed(frame_ids: list[int]) -> str:
        return f"from frame {frame_ids[0]}" if frame_ids else "in no frame"

    difference = f"{report.compared} frames with their whole history differ by at most {report.difference:.2g}"
    return [
        f"{name}, with {engine}, failed: {report.fault}",
        f"{report.frames} frames{'' if report.same_model else ' through another model'}: {report.log}",
        difference if report.compared else "no frame can be compared with the recorded outputs",
        f"the output was not finite {listed(report.not_finite_then)} then, and {listed(report.not_finite_now)} now",
    ]
