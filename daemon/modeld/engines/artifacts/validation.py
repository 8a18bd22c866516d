"""What a build must show before it is accepted."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from modeld.core.arrays import Floats
from modeld.core.errors import ModeldError
from modeld.core.nv12 import Size
from modeld.core.trial import head_errors, trial_steps
from modeld.engines.base import Engine
from modeld.models.contract import Contract

_STEPS_WITH_FULL_HISTORY = 8
_SKIPPED_STEP = 2


class Run(NamedTuple):
    outputs: Floats
    """One row for each step of the trial drive."""
    other_first: Floats
    """The first step's output again, with another picture."""


def default_limit(*, float32: bool) -> float:
    return 1e-3 if float32 else 2e-2


def trial_run(engine: Engine, contract: Contract, cameras: Sequence[Size]) -> Run:
    outputs, count = [], contract.history_steps + max(_STEPS_WITH_FULL_HISTORY, len(cameras))
    for number, step in enumerate(trial_steps(contract.view, cameras, count)):
        if number == _SKIPPED_STEP:
            engine.skip(*step)
        outputs.append(engine.step(*step).copy())
    engine.reset()
    first, second = islice(trial_steps(contract.view, cameras, count), 2)
    other_first = engine.step(*second[:2], first[2]).copy()
    engine.reset()
    return Run(np.array(outputs), other_first)


def _check_alive(run: Run, contract: Contract, engine: str, remedy: str) -> None:
    if not np.isfinite(run.outputs).all():
        step = np.flatnonzero(~np.isfinite(run.outputs).all(axis=1))[0]
        raise ModeldError(f"{contract.name} gives a non-finite output on {engine} at step {step}; {remedy}")
    if np.array_equal(run.outputs[0], run.other_first):
        raise ModeldError(f"{contract.name} gives the same output for different pictures on {engine}; {remedy}")


def judge(reloaded: Run, in_memory: Run, reference: Run, contract: Contract, limit: float) -> dict[str, float]:
    """Returns each head's error against the reference."""
    _check_alive(reference, contract, "onnxruntime", "fetch it again, or check its export")
    for run, engine in ((in_memory, "the JIT"), (reloaded, "the reloaded artifact")):
        _check_alive(run, contract, engine, "use --engine onnxruntime, on which it does not")
    if not all(map(np.array_equal, reloaded, in_memory)):
        reason = f"{contract.name} computes other outputs once it is reloaded"
        raise ModeldError(f"{reason}; that is a fault in modeld or the device, so use --engine onnxruntime")
    # Every network's heads count, also one that another's of the same name hides.
    errors: dict[str, float] = {}
    start = 0
    for network in contract.networks:
        ours, theirs = (run.outputs[:, start : start + network.output_size] for run in (reloaded, reference))
        for name, error in head_errors(ours, theirs, network.heads).items():
            errors[name] = max(error, errors.get(name, 0))
        start += network.output_size
    if errors[worst := max(errors, key=errors.__getitem__)] > limit:
        reason = f"{contract.name} differs from onnxruntime by {errors[worst]:.3g} in its {worst} head"
        remedy = "if its weights are that noisy, accept it with `modeld compile --max-error`"
        raise ModeldError(f"{reason}, over the limit of {limit:g}; {remedy}")
    return errors
