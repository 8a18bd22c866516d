"""Fetching a model while someone watches."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from modeld.cli.terminal import progress_bar
from modeld.settings import Settings
from modeld.store.operation import Operation, OperationStatus
from modeld.store.sources import fetched, local_path

_PATIENCE = 5
"""Rounds of all sources without progress, about eight seconds if each fails at once. The daemon never gives up."""

log = logging.getLogger(__name__)
_in_use = ExitStack()
"""Never closed, so that no other process prunes a model while this one lives."""


@contextmanager
def watched_task() -> Iterator[Operation]:
    """Shows a bar in kB on a terminal, and logs each download and each new reason to wait."""
    said: set[str] = set()

    def report(step: OperationStatus) -> None:
        total = step.total and step.total // 1000
        bar.update(row, description=f"{step.phase} {step.subject}", completed=step.done // 1000, total=total)
        if step.failures and step.error not in said:
            said.add(step.error)
            log.warning("%s; trying again", step.error)
        if step.phase == "fetching" and step.total and step.subject not in said:
            said.add(step.subject)
            log.info("fetching %s (%.1f MB)", step.subject, step.total / 1e6)

    with progress_bar() as bar:
        row = bar.add_task("", total=None)
        yield Operation(report, _PATIENCE)


def fetch_model(name: str, settings: Settings, *, update: bool = False) -> Path:
    """The path that `M` means. A catalog's model is verified first, and fetched if need be."""
    if path := local_path(name):
        return path
    with watched_task() as task:
        return _in_use.enter_context(fetched(name, settings.home, settings.sources, task, update=update))
