"""Throwaway processes, at the lowest priority, that end when their task is cancelled."""

from contextlib import closing
from functools import partial
from pathlib import Path

from modeld.service.manager.probe import Facts, probe
from modeld.settings import Settings
from modeld.store.task import Task
from modeld.util.process import call


def read_facts(path: Path, task: Task) -> Facts:
    task.advance("verifying", "its contract")
    return call("reader", partial(probe, path), niceness=19, check=task.pause)


def compile_model(path: Path, settings: Settings, task: Task) -> None:
    """Fills the cache that a worker will start from."""
    task.advance("compiling", f"for engine {settings.engine} on device {settings.device}")
    call("compile", partial(_compile, path, settings), niceness=19, check=task.pause)


def _compile(path: Path, settings: Settings) -> None:
    from modeld.engines.factory import open_engine, warm_up
    from modeld.models.reader import read_contract

    contract = read_contract(path, behaviour=settings.behaviour, driver=False)
    with closing(open_engine(contract, settings.engine_options)) as engine:
        warm_up(engine, contract.view)
