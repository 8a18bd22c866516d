import logging
from contextlib import closing
from typing import Annotated

from typer import Argument, Option

from modeld.cli.options import MODEL_HELP, Config, Device, Engine, model_path, settings_from
from modeld.cli.terminal import progress_bar
from modeld.core.errors import InputError
from modeld.engines.base import EngineOptions
from modeld.models.contract import Contract

log = logging.getLogger(__name__)


def compile(
    model: Annotated[str, Argument(metavar="M", help=MODEL_HELP)],
    tune: Annotated[
        bool, Option("--tune", help="First search for faster kernels. Stop it at any time; it resumes.")
    ] = False,
    trials: Annotated[int, Option(min=1, help="Candidates to try for each kernel.")] = 150,
    ignore_shipped: Annotated[
        bool, Option("--ignore-shipped", help="Also search kernels with shipped results.")
    ] = False,
    engine: Engine = None,
    device: Device = None,
    config: Config = None,
) -> None:
    """Compile a model ahead of time, so that `run` starts from the cache."""
    from modeld.engines.factory import open_engine, warm_up
    from modeld.models.reader import read_contract

    settings = settings_from(config, model=model, engine=engine, device=device)
    contract, options = read_contract(model_path(settings)), settings.engine_options
    if tune:
        _tune(contract, options, trials, again=ignore_shipped)
    with closing(open_engine(contract, options)) as opened:
        warm_up(opened)
        print(f"{contract.name} is ready for {opened.description}")


def _tune(contract: Contract, options: EngineOptions, trials: int, *, again: bool) -> None:
    from modeld.engines.devices import choose_target
    from modeld.engines.jit.toolchain import prepare_tinygrad

    if choose_target(options).engine != "tinygrad":
        raise InputError(
            "--tune searches tinygrad's kernels, but the engine here is onnxruntime; add --engine tinygrad"
        )
    prepare_tinygrad(options.home)
    from modeld.engines.tuning import Tuning

    tuning = Tuning(contract, options, again=again)
    done = tuning.total - tuning.remaining
    log.info(
        "%d of %d kernels are left to search; results go to %s", tuning.remaining, tuning.total, tuning.winners.path
    )
    with progress_bar() as bar:
        task = bar.add_task("searching", total=tuning.total, completed=done)
        for count, tuned in enumerate(tuning.run(trials), done + 1):
            log.info("kernel %d of %d: %.1f -> %.1f us", count, tuning.total, tuned.default_s * 1e6, tuned.best_s * 1e6)
            bar.advance(task)
