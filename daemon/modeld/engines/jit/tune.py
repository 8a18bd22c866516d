"""Searches kernels: a pool of processes compiles candidates while this one times them."""

import signal
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from operator import methodcaller
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np
from numpy.typing import NDArray

from modeld.engines.jit.internals import Binary, Call, Compiler, Kernel
from modeld.engines.jit.search import Search
from modeld.engines.jit.winners import Opts, Winners
from modeld.util.memory import core_count, process_pool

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


class Proposer(Protocol):
    def propose(self) -> Opts | None: ...

    def report(self, opts: Opts, seconds: float) -> None: ...


class Subject(Protocol):
    """A kernel to search. It is sent to other processes."""

    @property
    def key(self) -> str: ...

    def compile(self, opts: Opts | None) -> Binary:
        """With None, as it would be without a search."""

    def search(self, trials: int) -> Proposer: ...


@dataclass(frozen=True)
class Generated:
    """One of tinygrad's kernels."""

    kernel: Kernel
    compiler: Compiler

    @property
    def key(self) -> str:
        return self.kernel.key

    def compile(self, opts: Opts | None) -> Binary:
        return self.compiler.compile(self.kernel, opts)

    def search(self, trials: int) -> Search:
        return Search(self.compiler.spaces(self.kernel), trials, seed=self.key)


class Tuned(NamedTuple):
    key: str
    default_s: float
    best_s: float


class _Contest:
    """One kernel's search. A candidate only takes the lead if it computes what the unsearched kernel does."""

    def __init__(self, subject: Subject, default: Binary, search: Proposer, rig: Rig) -> None:
        self.subject, self.search, self.rig = subject, search, rig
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
    subjects: Sequence[Subject],
    make_rig: Callable[[Subject], Rig],
    winners: Winners,
    trials: int,
) -> Iterator[Tuned]:
    """Yields each kernel once its winner is saved."""
    with process_pool("modeld.compiler") as pool:
        defaults = pool.map(methodcaller("compile", None), subjects)
        waiting = zip(subjects, defaults, pool.map(methodcaller("search", trials), subjects), strict=True)
        proposing: deque[_Contest] = deque()
        compiling: dict[Future[Binary | None], tuple[_Contest, Opts]] = {}
        unfinished: list[_Contest] = []
        remaining = len(subjects)
        while remaining:
            while len(compiling) < core_count() + 4:
                if len(proposing) < _KERNELS_AT_ONCE and (entry := next(waiting, None)):
                    unfinished.append(_Contest(*entry, make_rig(entry[0])))
                    proposing.appendleft(unfinished[-1])
                if not proposing:
                    break
                contest = proposing.popleft()
                if (opts := contest.search.propose()) is not None:
                    compiling[pool.submit(_try_compile, contest.subject, opts)] = contest, opts
                    contest.open += 1
                    proposing.append(contest)

            for future in wait(compiling, return_when=FIRST_COMPLETED).done:
                contest, opts = compiling.pop(future)
                contest.judge(opts, future.result())
            for contest in [contest for contest in unfinished if not contest.open and contest not in proposing]:
                unfinished.remove(contest)
                remaining -= 1
                contest.rig.close()
                winners.save(contest.subject.key, contest.best)
                yield Tuned(contest.subject.key, contest.default_s, contest.best_s)


def _try_compile(subject: Subject, opts: Opts) -> Binary | None:
    def give_up(*_: object) -> NoReturn:
        raise TimeoutError

    signal.signal(signal.SIGALRM, give_up)
    try:
        signal.alarm(_COMPILE_LIMIT_S)
        binary = subject.compile(opts)
        signal.alarm(0)
    except Exception:  # tinygrad refuses unsuitable optimisations in many ways
        signal.alarm(0)
        return None
    return binary


def random_arguments(call: Call) -> list[NDArray[Any]]:
    random = np.random.default_rng(0)

    def filled(size: int, dtype: str) -> NDArray[Any]:
        if dtype.startswith("float"):
            return (0.3 * random.standard_normal(size, np.float32)).astype(dtype)
        # Other integers are indices, for which only zero is safe.
        return random.integers(0, 256, size, np.uint8) if dtype == "uint8" else np.zeros(size, dtype)

    return [filled(view.size, view.dtype) for view in call.arguments]


def _flat(arrays: Sequence[NDArray[Any]]) -> NDArray[np.float64]:
    return np.nan_to_num(np.concatenate(arrays, dtype=np.float64), nan=0, posinf=0, neginf=0)
