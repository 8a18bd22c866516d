"""Every model that can be named, with what is known of it here."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from modeld.core.behaviour import Behaviour, overridden
from modeld.models.reader import read_contract
from modeld.store.catalogs import Catalog
from modeld.store.choice import Choice
from modeld.store.entry import Entry, Model
from modeld.store.store import Store
from modeld.util.errors import InputError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Row:
    id: str
    path: str | None
    states: list[str]
    """Of chosen, previous, default and stored."""
    title: str = ""
    purpose: str = "driving"
    index: int | None = None
    ref: str | None = None
    version: str | None = None
    size_bytes: int | None = None
    pin: Literal["catalog", "from LFS pointer", "at first fetch"] | None = None
    """Where its hashes are from."""
    sha256: dict[str, str | None] | None = None
    behaviour: dict[str, Any] | None = None
    """Every rule that it runs under. None if that depends on files which are not here."""


def listing(
    catalog: Catalog, bundles: Sequence[Entry], store: Store, choice: Choice, home: Path, *, rules: bool = True
) -> list[Row]:
    """`rules` can take time, since it reads the files of models that have no version."""
    marked = {"chosen": next(iter(choice.candidates(None)), None), "previous": choice.previous}
    marks = {state: selection.model for state, selection in marked.items() if selection}
    marks["default"] = catalog.default_entry
    stored = store.keys()

    def row(model: Model) -> Row:
        states = [state for state, other in marks.items() if other.key == model.key]
        if not isinstance(model, Entry):
            return Row(
                model.name,
                str(model.path),
                states,
                title=str(model.path),
                behaviour=_rules(model, model.path, home) if rules else None,
            )
        record = store.record(model.key)
        files = record.files if record else model.files
        folder = store.folder(model) if store.folder(model).name in stored else None
        return Row(
            model.id,
            str(folder) if folder else None,
            [*states, "stored"] if folder else states,
            model.title,
            model.purpose,
            catalog.index(model),
            model.ref,
            str(model.behaviour.get("version", "")) or None,
            sum(file.size or 0 for file in files) or None,
            "catalog"
            if model.pinned and not (record and record.former_ref)
            else "from LFS pointer"
            if record
            else "at first fetch",
            {file.name: file.sha256 for file in files},
            _rules(model, folder, home) if rules else None,
        )

    models: dict[str, Model] = {}
    for model in (*catalog.models, *bundles, *store.entries(), *marks.values()):
        models.setdefault(store.folder(model).name if isinstance(model, Entry) else model.key, model)
    return [row(model) for model in models.values()]


def _rules(model: Model, path: Path | None, home: Path) -> dict[str, Any] | None:
    """A version settles every rule. Without one, the files decide."""
    try:
        if isinstance(model, Entry) and "version" in model.behaviour:
            never_skips = {} if model.purpose == "driving" else {"after_drop": "run"}
            return overridden(Behaviour(), {**model.behaviour, **never_skips}).settings
        return read_contract(path, home=home).behaviour.settings if path else None
    except InputError as error:
        log.warning("cannot tell the rules of %s: %s", model.name, error)
        return None
