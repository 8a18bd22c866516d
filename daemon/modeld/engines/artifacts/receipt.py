"""What went into an artifact, and whether that is what is here now. docs/compiling.md describes the fields."""

import json
from collections.abc import Mapping
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from modeld.engines.jit.arguments import arguments, ring_slots
from modeld.models.contract import Contract
from modeld.util.files import source_digest

FORMAT = 2

Receipt = Mapping[str, Any]

_PACKAGE = Path(__file__).parents[2]
_SHOWN_CHARACTERS = 120


def recipe(contract: Contract, device: str, architecture: str, tuning: str) -> Receipt:
    """The part of a receipt that must match for its artifact to be run."""
    tinygrad = Path(((spec := find_spec("tinygrad")) and spec.origin) or "").parent
    # A fork's checkout on the path can hide the installed release, so the version is that of the files found.
    release = next(iter(distributions(name="tinygrad", path=[str(tinygrad.parent)])), None)
    fields = {
        "format": FORMAT,
        "source_sha256": [source.sha256 for source in contract.sources],
        "tinygrad": release.version if release else f"the checkout in {tinygrad.parent}",
        "tinygrad_digest": source_digest(tinygrad, without="autogen"),
        # Our own code too, so that no version number has to be remembered when the compiler changes.
        "modeld_digest": source_digest(*(_PACKAGE / part for part in ("core", "engines", "models", "util"))),
        "device": device,
        "architecture": architecture,
        "tuning_digest": tuning[:16],
        "behaviour": contract.behaviour.version,
        "frame_skip": contract.frame_skip,
        "border": contract.view.border,
        "kept_when_skipping": contract.kept_when_skipping,
        "arguments": {name: slot._asdict() for name, slot in arguments(contract, device).items()},
        "queue_depths": {name: slot.shape[0] - 1 for name, slot in ring_slots(contract, device).items()},
    }
    return dict(json.loads(json.dumps(fields)))  # with lists for tuples, as a stored one has


def mismatches(stored: Receipt, wanted: Receipt) -> list[str]:
    """Each names both sides."""
    found: list[str] = []
    for key, value in wanted.items():
        if isinstance(theirs := stored.get(key), dict) and isinstance(value, dict):
            found += (f"{key}: {line}" for line in mismatches(theirs, dict.fromkeys(theirs) | value))
        elif theirs != value:
            found.append(f"{key} was {_shown(theirs)} and is now {_shown(value)}")
    return found


def _shown(value: object) -> str:
    return json.dumps(value)[:_SHOWN_CHARACTERS]
