"""Validates a build: it must survive reloading bit for bit, and agree with onnxruntime on a synthetic drive."""

from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from modeld.core.arrays import Floats
from modeld.core.nv12 import Image, Size
from modeld.core.synthetic import head_errors, synthetic_steps
from modeld.engines.base import Engine
from modeld.models.contract import Contract
from modeld.util.errors import ModeldError

_STEPS_WITH_FULL_HISTORY = 8
_SKIPPED_STEP = 2

_NOISE = "noise"
_SCENES: dict[str, Callable[[NDArray[Any], NDArray[Any]], NDArray[Any]]] = {
    "night": lambda luma, noise: luma // 6 + noise // 16,
    "glare": lambda luma, noise: 2 * luma,
    _NOISE: lambda luma, noise: noise,
}
"""The brightness of each further picture, from that of the road by day and uniform noise."""


class BrokenModel(ModeldError):
    """The reference itself fails, so no build can pass."""


class ValidationFailed(ModeldError):
    """A build failed validation. One with other kernels or more precision may pass."""

    def __init__(self, message: str, error: float | None = None) -> None:
        super().__init__(message)
        self.error = error
        """The worst head's, if only that was at fault."""


class TrialOutputs(NamedTuple):
    outputs: Floats
    """One row for each step of the trial drive."""
    other_first: Floats
    """The first step's output again, with another picture."""
    scenes: Mapping[str, Floats]
    """Two steps of each scene, from an empty history."""


class ValidationResult(NamedTuple):
    heads: dict[str, float]
    """Each head's error against the reference."""
    warnings: list[str]


def default_limit(*, float32: bool) -> float:
    return 1e-3 if float32 else 2e-2


def trial_run(engine: Engine, contract: Contract, cameras: Sequence[Size]) -> TrialOutputs:
    outputs, count = [], contract.history_steps + max(_STEPS_WITH_FULL_HISTORY, len(cameras))
    for number, step in enumerate(synthetic_steps(contract.view, cameras, count)):
        if number == _SKIPPED_STEP:
            engine.skip(*step)
        outputs.append(engine.step(*step).copy())
    engine.reset()
    first, second = steps = list(islice(synthetic_steps(contract.view, cameras, count), 2))
    other_first, scenes = engine.step(*second[:2], first[2]).copy(), {}
    for scene in _SCENES:
        engine.reset()
        shown = ((_in_scene(narrow, scene), _in_scene(wide, scene), inputs) for narrow, wide, inputs in steps)
        scenes[scene] = np.array([engine.step(*step).copy() for step in shown])
    engine.reset()
    return TrialOutputs(np.array(outputs), other_first, scenes)


def _in_scene(image: Image, scene: str) -> Image:
    luma, _ = image.layout.planes(pixels := image.pixels.copy())
    noise = np.random.default_rng(0).integers(0, 256, luma.shape, np.uint8)
    luma[:] = _SCENES[scene](luma.astype(np.uint16), noise).clip(0, 255)
    return Image(pixels, image.layout)


def check_reference(reference: TrialOutputs, contract: Contract) -> None:
    if fault := _fault(reference, "onnxruntime"):
        raise BrokenModel(f"{contract.name} {fault}; fetch it again, or check its export")


def validate(
    reloaded: TrialOutputs, in_memory: TrialOutputs, reference: TrialOutputs, contract: Contract, limit: float
) -> ValidationResult:
    remedy = "use --engine onnxruntime, on which it does not"
    for run, engine in ((in_memory, "the JIT"), (reloaded, "the reloaded artifact")):
        if fault := _fault(run, engine):
            raise ValidationFailed(f"{contract.name} {fault}; {remedy}")

    compared, warnings = [], []
    for scene, expected in reference.scenes.items():
        if not np.isfinite(expected).all():  # the model's own fault, which no other build would fix
            warnings.append(f"on {scene} pictures the output is not finite, even on onnxruntime in float32")
        elif np.isfinite(reloaded.scenes[scene]).all():
            compared += [] if scene == _NOISE else [scene]
        elif scene == _NOISE:  # no working camera gives it, so it is no reason to slow down every frame
            warnings.append("on pure noise the output is not finite in float16, though it is on road pictures")
        else:
            raise ValidationFailed(f"{contract.name} gives a non-finite output on {scene} pictures; {remedy}")
    ours, again, theirs = (
        np.concatenate([run.outputs, *(run.scenes[scene] for scene in compared)])
        for run in (reloaded, in_memory, reference)
    )
    if not (np.array_equal(ours, again) and np.array_equal(reloaded.other_first, in_memory.other_first)):
        reason = f"{contract.name} computes other outputs once it is reloaded"
        raise ValidationFailed(f"{reason}; that is a fault in modeld or the device, so use --engine onnxruntime")

    errors = _errors(ours, theirs, contract)
    if errors[worst := max(errors, key=errors.__getitem__)] > limit:
        reason = f"{contract.name} differs from onnxruntime by {errors[worst]:.3g} in its {worst} head"
        remedy = "if its weights are that noisy, accept it with `modeld compile --max-error`"
        raise ValidationFailed(f"{reason}, over the limit of {limit:g}; {remedy}", errors[worst])
    return ValidationResult(errors, warnings)


def _fault(run: TrialOutputs, engine: str) -> str | None:
    if not (finite := np.isfinite(run.outputs).all(axis=1)).all():
        return f"gives a non-finite output on {engine} at step {np.flatnonzero(~finite)[0]}"
    if np.array_equal(run.outputs[0], run.other_first):
        return f"gives the same output for different pictures on {engine}"
    return None


def _errors(ours: Floats, theirs: Floats, contract: Contract) -> dict[str, float]:
    """Every network's heads count, also one that another's of the same name hides."""
    errors: dict[str, float] = {}
    start = 0
    for network in contract.networks:
        own = slice(start, start := start + network.output_size)
        for name, error in head_errors(ours[:, own], theirs[:, own], network.heads).items():
            errors[name] = max(error, errors.get(name, 0))
    return errors
