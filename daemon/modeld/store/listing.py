"""Every model that can be named, with what is known of it here."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from modeld.store.catalogs import Catalog
from modeld.store.choice import Choice
from modeld.store.entry import Entry, Model
from modeld.store.store import Store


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


def listing(catalog: Catalog, bundles: Sequence[Entry], store: Store, choice: Choice) -> list[Row]:
    marked = {"chosen": next(iter(choice.candidates(None)), None), "previous": choice.previous}
    marks = {state: selection.model for state, selection in marked.items() if selection}
    marks["default"] = catalog.default_entry
    stored = store.keys()

    def row(model: Model) -> Row:
        states = [state for state, other in marks.items() if other.key == model.key]
        if not isinstance(model, Entry):
            return Row(model.name, str(model.path), states, title=str(model.path))
        record = store.record(model.key)
        files = record.files if record else model.files
        return Row(
            model.id,
            str(store.folder(model)) if model.key in stored else None,
            [*states, "stored"] if model.key in stored else states,
            model.title,
            model.purpose,
            catalog.index(model),
            model.ref,
            str(model.behaviour.get("version", "")) or None,
            sum(file.size or 0 for file in files) or None,
            "catalog" if model.pinned else "from LFS pointer" if record else "at first fetch",
            {file.name: file.sha256 for file in files},
        )

    models: dict[str, Model] = {}
    for model in (*catalog.models, *bundles, *store.entries(), *marks.values()):
        models.setdefault(model.key, model)
    return [row(model) for model in models.values()]
