import json
import logging
from contextlib import closing
from typing import Annotated

from typer import Option

from modeld.cli import options
from modeld.cli.terminal import progress_bar
from modeld.engines.base import EngineOptions
from modeld.models.contract import Contract
from modeld.util.errors import InputError, printable

log = logging.getLogger(__name__)


def compile(
    model: options.ModelFiles,
    cameras: Annotated[
        str | None, Option(metavar="WxH,...", help="The frame sizes to prove it on: 1928x1208,1344x760 by default.")
    ] = None,
    max_error: Annotated[
        float | None,
        Option(metavar="RMS", help="How far a head may differ from onnxruntime's, as a share of its size."),
    ] = None,
    chunk: Annotated[bool | None, Option("--chunk/--no-chunk", help="Store it in parts of 45 MiB.")] = None,
    tune: Annotated[
        bool, Option("--tune", help="First search for faster kernels. Stop it at any time; it resumes.")
    ] = False,
    trials: Annotated[int, Option(min=1, help="Candidates to try for each kernel.")] = 150,
    ignore_shipped: Annotated[
        bool, Option("--ignore-shipped", help="Also search kernels with shipped results.")
    ] = False,
    behaviour: options.Behaviour = None,
    engine: options.Engine = None,
    device: options.Device = None,
    as_json: Annotated[bool, Option("--json", help="Print the receipt.")] = False,
    config: options.Config = None,
) -> None:
    """Compile and validate a model ahead of time, so that `run` starts from the cache."""
    from dataclasses import replace

    from modeld.engines.compiling.compiler import Compiler
    from modeld.engines.registry import target_for

    flags = {"cameras": cameras, "max_error": max_error, "behaviour": behaviour, "engine": engine, "device": device}
    settings = options.settings_from(config, **flags)
    contract = options.contract_of(model, settings, behaviour, settings.home)
    wanted = replace(settings.engine_options, chunked=chunk)
    if (target := target_for(contract, wanted)).engine != "tinygrad":
        if flag := "--tune" if tune else "--chunk" if chunk else "--json" if as_json else None:
            raise InputError(f"{flag} is for tinygrad's JIT, but the engine here is onnxruntime; add --engine tinygrad")
        _try_onnxruntime(contract, wanted)
        return
    if tune:
        wanted = replace(wanted, device=target.device)
        _tune(contract, wanted, trials, again=ignore_shipped)
    path, receipt, file = Compiler(contract, target, wanted).artifact(exactly=True)
    file.close()
    validation, artifact = receipt["validation"], receipt["artifact"]
    lines = [
        f"{contract.name} is ready for the tinygrad JIT on {target.device} ({receipt['architecture']}),"
        f" with {receipt['variant']}",
        f"over {validation['steps']} steps, its worst head differs from onnxruntime's by {validation['error']:.2g}"
        f" (limit {validation['limit']:g})",
        f"{artifact['size'] / 1e6:.1f} MB{f' in {n} chunks' if (n := artifact['chunks']) > 1 else ''}, beside {path}",
    ]
    print(json.dumps(receipt, indent=2) if as_json else "\n".join(map(printable, lines)))


def _try_onnxruntime(contract: Contract, wanted: EngineOptions) -> None:
    from modeld.engines.ort.engine import OrtEngine
    from modeld.engines.registry import warm_up

    with closing(OrtEngine(contract, rewritten=True)) as engine:
        warm_up(engine, contract.view)
    print(f"{printable(contract.name)} is ready for {engine.description}")
    print("onnxruntime runs the ONNX itself, so nothing was built; --engine tinygrad compiles the JIT for this CPU")


def _tune(contract: Contract, wanted: EngineOptions, trials: int, *, again: bool) -> None:
    from modeld.engines.devices import prepare_tinygrad

    prepare_tinygrad(wanted.home)
    from modeld.engines.compiling.tuning import Tuning

    tuning = Tuning(contract, wanted, again=again)
    done = tuning.total - tuning.remaining
    log.info("%d of %d kernels are left to search; results go to %s", tuning.remaining, tuning.total, tuning.tuned.path)
    with progress_bar() as bar:
        task = bar.add_task("searching", total=tuning.total, completed=done)
        for count, tuned in enumerate(tuning.run(trials), done + 1):
            log.info("kernel %d of %d: %.1f -> %.1f us", count, tuning.total, tuned.default_s * 1e6, tuned.best_s * 1e6)
            bar.advance(task)
