"""`modeld replay` of fault recordings."""

import json
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

from modeld.cli.fetching import fetch_model
from modeld.engines.factory import open_engine
from modeld.models.model_files import is_stored, model_files
from modeld.models.reader import read_contract
from modeld.replay.lockstep import Model
from modeld.replay.reenact import Verdict, reenact
from modeld.settings import Settings
from modeld.store.fault_file import SUFFIX, read_recording
from modeld.util.errors import InputError, printable
from modeld.util.files import user_path


def replay_faults(sources: Sequence[str], out: Path, model: str | None, settings: Settings, *, as_json: bool) -> None:
    """Without `model`, each runs on the one that failed."""
    if others := [source for source in sources if not source.endswith(SUFFIX)]:
        raise InputError(f"{others[0]} is not a fault recording; replay it on its own")
    verdicts = []
    for path in map(user_path, sources):
        recording = read_recording(path)
        if not model and not all(map(is_stored, model_files([Path(recording.model.path)]))):
            raise InputError(f"{recording.model.name} is not at {recording.model.path} here; name it with --model")
        contract = read_contract(files := fetch_model(model or recording.model.path, settings), driver=False)
        own = recording.model.behaviour if contract.sha256 == recording.model.sha256 else ""
        contract = read_contract(files, behaviour=settings.behaviour or own, driver=False)
        with closing(open_engine(contract, settings.engine_options)) as engine:
            verdicts.append(reenact(recording, Model(contract, engine), out / path.stem))
        if not as_json:
            print(*map(printable, _summary(verdicts[-1], recording.model.name, recording.model.engine)), sep="\n")
    if as_json:
        print(json.dumps({"faults": [asdict(verdict) for verdict in verdicts]}, indent=2, default=str))


def _summary(verdict: Verdict, name: str, engine: str) -> list[str]:
    def listed(frame_ids: list[int]) -> str:
        return f"from frame {frame_ids[0]}" if frame_ids else "in no frame"

    difference = f"{verdict.compared} frames with their whole history differ by at most {verdict.difference:.2g}"
    return [
        f"{name}, with {engine}, failed: {verdict.fault}",
        f"{verdict.frames} frames{'' if verdict.same_model else ' through another model'}: {verdict.log}",
        difference if verdict.compared else "no frame can be compared with the recorded outputs",
        f"the output was not finite {listed(verdict.not_finite_then)} then, and {listed(verdict.not_finite_now)} now",
    ]
