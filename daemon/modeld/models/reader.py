"""Reads a model's contract from its ONNX files and their sidecar."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from modeld.core.behaviour import overridden, parse_overrides
from modeld.models import families
from modeld.models.contract import Contract, Family, Role
from modeld.models.families import Declared
from modeld.models.locate import model_files
from modeld.models.notes import Note
from modeld.models.opened import Files
from modeld.models.releases import old_names_for, origin_of
from modeld.util.errors import InputError
from modeld.util.files import read_toml

SIDECAR = "behaviour.toml"
SIDECAR_FORMAT = 1

_POLICIES = (Role.OFF_POLICY, Role.POLICY)


def read_contract(*paths: Path, behaviour: str = "", driver: bool | None = None, home: Path | None = None) -> Contract:
    """Of files, or a folder. `behaviour` counts over a sidecar. `driver` says which kind is needed, if only one is.

    With a `home`, files that are unchanged since they were last read are neither parsed nor hashed again.
    """
    notes = {path: Note(home, path) if home else None for path in model_files(paths, driver=bool(driver))}
    graphs = _one_model([_declared(path, note) for path, note in notes.items()])
    origin, (sidecar, stored), given = origin_of(graphs), _sidecar(graphs), parse_overrides(behaviour)
    old_names = old_names_for(graphs, origin)
    try:
        chosen = overridden(origin.fits[0], stored, old_names)
    except InputError as error:
        raise InputError(f"in {sidecar}, {error}") from error
    chosen = overridden(chosen, given, old_names)
    try:
        contract = families.contract_of(graphs, chosen)
        if driver is not None and driver != (contract.family is Family.DRIVER_MONITORING):
            raise InputError(
                "it is a driving model; pass it as --model"
                if driver
                else "it is a driver-monitoring model; pass it as --driver-model"
            )
    except InputError as error:
        name = " + ".join([str(graphs[0].path), *(graph.path.name for graph in graphs[1:])])
        raise InputError(f"cannot use the model {name}: {error}") from error
    for note in filter(None, notes.values()):  # only now, so that a model that is refused leaves nothing
        note.save()
    # No rule of driver monitoring differs between releases that share a file.
    settled = "version" in stored or "version" in given or contract.family is Family.DRIVER_MONITORING
    others = () if settled else tuple(fit.version for fit in origin.fits[1:])
    return replace(contract, catalog_ids=origin.ids, other_versions=others)


def _declared(path: Path, note: Note | None) -> Declared:
    if note and (declared := note.recall()):
        return declared
    from modeld.models.declaration import read_declaration  # onnx is slow to import

    with Files(path) as files:
        declared = read_declaration(path, files)
        if note:
            note.take(declared, files.identities)
    return declared


def _one_model(graphs: Sequence[Declared]) -> list[Declared]:
    """In the order that they run."""
    by_role: dict[Role, Declared] = {}
    for graph in graphs:
        if (rival := by_role.setdefault(graph.role, graph)) is not graph:
            raise InputError(f"{rival.path} and {graph.path} are both {graph.role} networks; name the files to use")
    first, *others = (by_role[role] for role in Role if role in by_role)
    if first.role in _POLICIES:
        raise InputError(f"{first.path} is a policy without its vision network; put driving_vision.onnx beside it")
    if strangers := [graph for graph in others if first.role is not Role.VISION or graph.role not in _POLICIES]:
        raise InputError(f"{first.path} and {strangers[0].path} belong to different models; name the files to use")
    if first.role is Role.VISION and Role.POLICY not in by_role:
        raise InputError(f"{first.path} is a vision network without its policy; put driving_policy.onnx beside it")
    return [first, *others]


def _sidecar(graphs: Sequence[Declared]) -> tuple[Path | None, Mapping[str, object]]:
    """Its path and its overrides. A file's own sidecar overrides its folder's, which is for the driving model there."""
    paths = [graph.path.with_suffix(f".{SIDECAR}") for graph in graphs]
    paths += [graphs[0].path.with_name(SIDECAR)] if graphs[0].role is not Role.DRIVER else []
    _refuse_misnamed([path for path in paths if not path.is_file()])
    if not (path := next((path for path in paths if path.is_file()), None)):
        return None, {}
    overrides = read_toml(path)
    if (version := overrides.pop("format", SIDECAR_FORMAT)) != SIDECAR_FORMAT:
        raise InputError(f"{path} has format {version!r}, and this modeld reads {SIDECAR_FORMAT}; upgrade modeld")
    return path, overrides


def _refuse_misnamed(sidecars: Sequence[Path]) -> None:
    """Passing over one would change the steering without a word. Notepad adds `.txt`, and Explorer hides that."""
    for sidecar in sidecars:
        for path in sidecar.parent.glob("*"):
            name = path.name.lower().removesuffix(".txt").replace("behavior", "behaviour").replace(".onnx.", ".")
            if name == sidecar.name.lower():
                raise InputError(f"cannot read {path} as a sidecar; make it a plain file named {sidecar.name}")
