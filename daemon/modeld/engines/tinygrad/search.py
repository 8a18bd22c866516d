"""Kernel search without tinygrad: the stored results, and the strategy that proposes candidates.

A kernel is known by a hash of its computation, which covers shapes but neither weights nor names. So the results
for one model apply to every model of the same architecture.
"""

import hashlib
import json
import logging
import math
import random
import shlex
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from modeld.models.contract import Contract
from modeld.util.files import replacing

FORMAT = 1
SHIPPED = Path(__file__).with_name("tuned")

Opts = tuple[tuple[str, int, int], ...]
"""tinygrad's optimisations as (name, axis, amount), in order."""

_SAMPLE_SHARE = 0.3
_MAX_UPCAST, _MAX_UNROLL, _MAX_LOCAL = 8, 32, 256
_MAX_THREADS = 1024
_MAX_UNROLLED = 200  # past this, compiling takes seconds and registers spill
_WARP = 32

log = logging.getLogger(__name__)


class TuningResults:
    """Each kernel's fastest optimisations on a target such as `CUDA-sm_90`. The user's override the shipped."""

    def __init__(self, home: Path, target: str) -> None:
        self.target = target
        name = f"{target}-tinygrad-{version('tinygrad')}.json"
        self.path = home / "tuned" / name
        self._shipped, self._own = _read(SHIPPED / name), _read(self.path)

    def __contains__(self, key: str) -> bool:
        return key in self._own or key in self._shipped

    def searched_here(self, key: str) -> bool:
        return key in self._own

    def get(self, key: str) -> Opts | None:
        """None stands for tinygrad's own choice."""
        return self._own.get(key, self._shipped.get(key))

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self._shipped | self._own, sort_keys=True).encode()).hexdigest()

    def save(self, key: str, opts: Opts | None) -> None:
        """Writes through at once, so that an interrupted search loses only the kernels in progress."""
        self._own = _read(self.path) | {key: opts}
        rows = ",\n".join(f"{json.dumps(key)}: {json.dumps(opts)}" for key, opts in sorted(self._own.items()))
        with replacing(self.path) as staged:
            staged.write_text(f'{{"format": {FORMAT}, "kernels": {{\n{rows}\n}}}}\n')


def warn_if_untuned(
    searched: int, total: int, contract: Contract, device: str, target: str, *, general: bool = False
) -> None:
    """`general` says that the build has no hand-written kernels, which a search would assume."""
    if searched < total and device != "CPU":
        # The files and the behaviour both decide which kernels there are.
        model = [*(str(network.path) for network in contract.networks), "--behaviour", str(contract.behaviour)]
        command = shlex.join(["modeld", "compile", "--tune", "--device", device.lower(), *model])
        command = f"MODELD_KERNELS=general {command}" if general else command
        log.warning(
            "%d of %d kernels have no search results for %s and will be slower; run `%s`",
            *(total - searched, total, target, command),
        )


def _read(path: Path) -> dict[str, Opts | None]:
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] != FORMAT:
            raise ValueError(f"format {stored['format']} is not {FORMAT}")
        return {
            key: None if opts is None else tuple((str(name), int(axis), int(amount)) for name, axis, amount in opts)
            for key, opts in stored["kernels"].items()
        }
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        log.warning(
            "ignoring the damaged search results in %s (%s); `modeld compile --tune` makes new ones", path, error
        )
        return {}


class Space(NamedTuple):
    """The axes that are left to split, after choosing whether and where to use tensor cores."""

    outputs: tuple[int, ...]
    reductions: tuple[int, ...]
    tensor_core_axis: int | None = None
    has_threads: bool = True


class _Config(NamedTuple):
    space: Space
    splits: tuple[tuple[int, int], ...]
    """For each output axis, then each reduction: elements per thread, and threads per block."""

    @property
    def threads(self) -> int:
        return math.prod(threads for _, threads in self.splits) * (1 if self.space.tensor_core_axis is None else _WARP)

    @property
    def unrolled(self) -> int:
        return math.prod(each for each, _ in self.splits) * (1 if self.space.tensor_core_axis is None else 4)

    @property
    def fits(self) -> bool:
        return self.threads <= _MAX_THREADS and self.unrolled <= _MAX_UNROLLED

    @property
    def opts(self) -> Opts:
        space, first = self.space, len(self.space.outputs)
        opts = [] if space.tensor_core_axis is None else [("TC", space.tensor_core_axis, 0)]
        # From the last axis to the first: a used-up axis disappears, and the innermost should get adjacent threads.
        reductions = list(zip(space.reductions, self.splits[first:], strict=True))
        opts += [("UNROLL", axis, each) for axis, (_, (each, _)) in reversed(list(enumerate(reductions))) if each > 1]
        left = [threads for size, (each, threads) in reductions if each < size]
        opts += [("GROUP", axis, threads) for axis, threads in reversed(list(enumerate(left))) if threads > 1]
        for axis, split in reversed(list(enumerate(self.splits[:first]))):
            opts += [
                (name, axis, amount) for name, amount in zip(("UPCAST", "LOCAL"), split, strict=True) if amount > 1
            ]
        return tuple(opts)


def _splits(space: Space, axis: int) -> list[tuple[int, int]]:
    reduces = axis >= len(space.outputs)
    size = (*space.outputs, *space.reductions)[axis]
    shared = space.has_threads and not (reduces and space.tensor_core_axis is not None)
    return [
        (each, threads)
        for each in range(1, (_MAX_UNROLL if reduces else _MAX_UPCAST) + 1)
        for threads in range(1, (_MAX_LOCAL if shared else 1) + 1)
        if size % (each * threads) == 0
    ]


class Search:
    """Proposes a random sample of whole configurations, then mutations of the fastest. Several may be open at once.

    tinygrad's beam search adds one optimisation at a time, so it compiles several hundred kernels on the way to a
    configuration of five. Compiling is all of a search's cost.
    """

    def __init__(self, spaces: Sequence[Space], trials: int, seed: str) -> None:
        self._choices = {
            space: [_splits(space, axis) for axis in range(len(space.outputs) + len(space.reductions))]
            for space in spaces
        }
        self._trials, self._random = trials, random.Random(seed)
        self._proposed: dict[Opts, _Config] = {}
        self._timed: list[tuple[float, Opts]] = []

    def propose(self) -> Opts | None:
        """None once the trials, or the configurations, have run out."""
        if len(self._proposed) >= self._trials:
            return None
        for attempt in range(400):
            exploring = not self._timed or len(self._proposed) < self._trials * _SAMPLE_SHARE or attempt > 200
            config = self._sample(usual_size=attempt < 100) if exploring else self._mutate()
            if config and config.fits and config.opts not in self._proposed:
                self._proposed[config.opts] = config
                return config.opts
        return None

    def report(self, opts: Opts, seconds: float) -> None:
        if opts in self._proposed and math.isfinite(seconds):
            self._timed = sorted([*self._timed, (seconds, opts)])

    def _sample(self, *, usual_size: bool) -> _Config | None:
        space = self._random.choice(list(self._choices))

        def pick(axis: int, choices: list[tuple[int, int]]) -> tuple[int, int]:
            # A small network is bound by latency: it wants many threads, and many loads in flight in each.
            power = 0.5 if axis >= len(space.outputs) else -1.5
            return self._random.choices(choices, [each**power for each, _ in choices])[0]

        config = _Config(space, tuple(pick(*item) for item in enumerate(self._choices[space])))
        return None if usual_size and space.has_threads and not _WARP <= config.threads <= 256 else config

    def _mutate(self) -> _Config:
        rank = min(int(self._random.expovariate(0.5)), len(self._timed) - 1)
        space, splits = self._proposed[self._timed[rank][1]]
        changed = list(splits)
        for axis in self._random.sample(range(len(splits)), min(len(splits), self._random.choice((1, 1, 2)))):
            choices = self._choices[space][axis]
            distances = [sum(abs(math.log2(a / b)) for a, b in zip(new, splits[axis], strict=True)) for new in choices]
            changed[axis] = self._random.choices(choices, [0.3**distance for distance in distances])[0]
        return _Config(space, tuple(changed))
