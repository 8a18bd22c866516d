"""Which models were chosen and which served well. It is kept in our home, because openpilot clears the params."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Literal

from modeld.store.catalogs import upgraded
from modeld.store.documents import Document, parse_json, read_limited, validated
from modeld.store.entry import Model
from modeld.store.task import explain
from modeld.util.errors import InputError
from modeld.util.files import lock, write_durably

_REMEMBERED = 4

log = logging.getLogger(__name__)


class Selection(Document):
    request: str
    model: Model
    chosen: bool = True
    """False for a model that only one run was started with. `rollback` can return to it, but no restart does."""
    served: bool = False


class Choice(Document):
    format: Literal[1] = 1
    history: tuple[Selection, ...] = ()
    """The newest is last."""
    rejected: tuple[str, ...] = ()
    """Requests that failed, one of which may still be in the params."""

    def find(self, request: str) -> Selection | None:
        return next((selection for selection in self.history if selection.request == request), None)

    def asked(self, selection: Selection) -> "Choice":
        if (known := self.find(selection.request)) and known.served:  # a fork repeats a request, byte for byte
            selection = known
        history = [*(old for old in self.history if not _repeats(old, selection)), selection]
        return Choice(history=_trimmed(history), rejected=tuple(r for r in self.rejected if r != selection.request))

    def served(self, request: str) -> "Choice":
        """Earlier choices that never served were superseded."""
        if not (selection := self.find(request)):
            return self
        at = self.history.index(selection)
        earlier = [old for old in self.history[:at] if old.served or not selection.chosen]
        history = [*earlier, selection.model_copy(update={"served": True}), *self.history[at + 1 :]]
        return Choice(history=_trimmed(history), rejected=self.rejected)

    def failed(self, request: str, *, reverted: bool = False, serving: str | None = None) -> "Choice":
        """A proved model is not forgotten because it once would not start: its GPU may be back next time.

        Earlier choices that were never proved are dropped too, as it superseded them, unless one is `serving`.
        """
        others = any(old.served and old.chosen and old.request != request for old in self.history)
        if (selection := self.find(request)) and selection.served and not (reverted and others):
            return self
        at = self.history.index(selection) if selection and selection.chosen else 0
        earlier = (old for old in self.history[:at] if old.served or old.request == serving)
        history = (*earlier, *(old for old in self.history[at:] if old.request != request))
        return Choice(history=history, rejected=(*self.rejected, request)[-_REMEMBERED:])

    def candidates(self, selected: Selection | None) -> list[Selection]:
        """What to start with, best first, given what the params select."""
        chosen = [selection for selection in self.history if selection.chosen]
        if selected and selected.request not in self.rejected:
            known = self.find(selected.request)
            chosen.append(selected.model_copy(update={"served": bool(known and known.served)}))
        proved = _newest_first(selection for selection in chosen if selection.served)
        return [*(selection for selection in chosen[-1:] if not selection.served), *proved]

    @property
    def previous(self) -> Selection | None:
        """Where `rollback` goes."""
        return next(iter(_newest_first(self.history)[1:]), None)

    @property
    def needed(self) -> list[Selection]:
        """For a restart or for `rollback`, whether or not what is pending comes to serve."""
        served = _newest_first(selection for selection in self.history if selection.served)
        return [*_newest_first(self.history)[:2], *served[:2], *self.candidates(None)[:2]]


def _repeats(old: Selection, new: Selection) -> bool:
    return old.request == new.request or (not old.chosen and not new.chosen and old.model.key == new.model.key)


def _newest_first(selections: Iterable[Selection]) -> list[Selection]:
    """One for each model."""
    newest: dict[str, Selection] = {}
    for selection in reversed(list(selections)):
        newest.setdefault(selection.model.key, selection)
    return list(newest.values())


def _trimmed(history: list[Selection]) -> tuple[Selection, ...]:
    """Each kind has its own allowance, so that no run of requests pushes out the last model that served."""
    kinds, models, kept = Counter[object](), Counter[object](), []
    for selection in reversed(history):
        kind = selection.chosen, selection.served
        models[kind, selection.model.key] += 1
        kinds[kind] += models[kind, selection.model.key] == 1
        if kinds[kind] <= _REMEMBERED and models[kind, selection.model.key] <= 2:  # the newer may yet be reverted
            kept.append(selection)
    return tuple(reversed(kept))


def read_choice(home: Path) -> Choice:
    try:
        choice = validated(Choice, parse_json(read_limited(home / "choice.json")))
        history = (old.model_copy(update={"model": upgraded(old.model)}) for old in choice.history)
        return choice.model_copy(update={"history": tuple(history)})
    except (FileNotFoundError, NotADirectoryError):
        return Choice()
    except (OSError, InputError) as error:
        log.warning("ignoring %s: %s; `modeld models use` writes it anew", home / "choice.json", explain(error))
        return Choice()


def update_choice(home: Path, change: Callable[[Choice], Choice], then: Callable[[], None] = lambda: None) -> None:
    """`then` is called under the lock, after the write. If either fails, the file is put back as it was."""
    with lock(home / "store" / "locks" / "choice"):
        before = read_choice(home)
        try:
            if (after := change(before)) != before:
                write_durably(home / "choice.json", after.encode())
            then()
        except OSError:
            if read_choice(home) != before:
                write_durably(home / "choice.json", before.encode())
            raise
