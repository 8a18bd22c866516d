"""Searches kernels: a pool of processes compiles candidates while this one times them."""

import signal
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np
from numpy.typing import NDArray

from modeld.engines.jit.internals import Binary, Call, Compiler, Kernel
from modeld.engines.jit.search import Search
from modeld.engines.jit.winners import Opts, Winners
from modeld.engines.processes import core_count, process_pool

_KERNELS_AT_ONCE = 4  # enough to keep the pool busy while each search waits to learn from its results
_COMPILE_LIMIT_S = 5
_TOLERANCE = 0.01  # candidates add in different orders; a wrong one is off by far more
_MIN_GAIN = 0.995


class Rig(Protocol):
    """Runs one kernel's candidates on a device, on the arguments that it was made with."""

    def results(self, binary: Binary) -> list[NDArray[Any]]:
        """What the candidate writes, starting from the original arguments."""

    def time(self, binary: Binary) -> float:
        """In seconds; infinite if the device refuses it."""

    def close(self) -> None: ...


class Tuned(NamedTuple):
    key: str
    default_s: float
    best_s: float


class _Contest:
    """One kernel's search. A candidate only takes the lead if it computes what tinygrad's own choice does."""

    def __init__(self, call: Call, default: Binary, search: Search, rig: Rig) -> None:
        self.kernel, self.search, self.rig = call.kernel, search, rig
        self._expected = _flat(rig.results(default))
        self.default_s = self.best_s = rig.time(default)
        self.best: Opts | None = None
        self.open = 0

    def judge(self, opts: Opts, binary: Binary | None) -> None:
        self.open -= 1
        if binary is None:
            return
        if (seconds := self.rig.time(binary)) < self.best_s * _MIN_GAIN:
            error = np.linalg.norm(_flat(self.rig.results(binary)) - self._expected)
            if not error <= _TOLERANCE * np.linalg.norm(self._expected):
                return
            if (seconds := max(seconds, self.rig.time(binary))) < self.best_s:  # again, in case it was luck
                self.best, self.best_s = opts, seconds
        self.search.report(opts, seconds)


def tune(
    calls: Mapping[str, Call],
    compiler: Compiler,
    make_rig: Callable[[Sequence[NDArray[Any]]], Rig],
    winners: Winners,
    trials: int,
) -> Iterator[Tuned]:
    """Yields each kernel once its winner is saved."""
    with process_pool("modeld.compiler") as pool:
        kernels = [call.kernel for call in calls.values()]
        defaults = pool.map(compiler.compile, kernels, [None] * len(kernels))
        waiting = zip(calls.values(), defaults, pool.map(compiler.spaces, kernels), strict=True)
        proposing: deque[_Contest] = deque()
        compiling: dict[Future[Binary | None], tuple[_Contest, Opts]] = {}
        unfinished: list[_Contest] = []
        remaining = len(calls)
        while remaining:
            while len(compiling) < core_count() + 4:
                if len(proposing) < _KERNELS_AT_ONCE and (entry := next(waiting, None)):
                    call, default, spaces = entry
                    search = Search(spaces, trials, seed=call.kernel.key)
                    unfinished.append(_Contest(call, default, search, make_rig(_arguments(call))))
                    proposing.appendleft(unfinished[-1])
                if not proposing:
                    break
                contest = proposing.popleft()
                if (opts := contest.search.propose()) is not None:
                    compiling[pool.submit(_try_compile, compiler, contest.kernel, opts)] = contest, opts
                    contest.open += 1
                    proposing.append(contest)

            for future in wait(compiling, return_when=FIRST_COMPLETED).done:
                contest, opts = compiling.pop(future)
                contest.judge(opts, future.result())
            for contest in [contest for contest in unfinished if not contest.open and contest not in proposing]:
                unfinished.remove(contest)
                remaining -= 1
                contest.rig.close()
                winners.save(contest.kernel.key, contest.best)
                yield Tuned(contest.kernel.key, contest.default_s, contest.best_s)


def _try_compile(compiler: Compiler, kernel: Kernel, opts: Opts) -> Binary | None:
    def give_up(*_: object) -> NoReturn:
        raise TimeoutError

    signal.signal(signal.SIGALRM, give_up)
    try:
        signal.alarm(_COMPILE_LIMIT_S)
        binary = compiler.compile(kernel, opts)
        signal.alarm(0)
    except Exception:  # tinygrad refuses unsuitable optimisations in many ways
        signal.alarm(0)
        return None
    return binary


def _arguments(call: Call) -> list[NDArray[Any]]:
    random = np.random.default_rng(0)

    def filled(size: int, dtype: str) -> NDArray[Any]:
        if dtype.startswith("float"):
            return (0.3 * random.standard_normal(size, np.float32)).astype(dtype)
        # Other integers are indices, for which only zero is safe.
        return random.integers(0, 256, size, np.uint8) if dtype == "uint8" else np.zeros(size, dtype)

    return [filled(view.size, view.dtype) for view in call.arguments]


def _flat(arrays: Sequence[NDArray[Any]]) -> NDArray[np.float64]:
    return np.nan_to_num(np.concatenate(arrays, dtype=np.float64), nan=0, posinf=0, neginf=0)
