"""What both kinds of pool have in common."""

import logging
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from modeld.core.errors import InputError, ModeldError, first_line

ATTEMPTS = 3
"""A task that takes down so many workers is taken to be the cause."""

Task = TypeVar("Task")
Result = TypeVar("Result")
Make = Callable[[int], Callable[[Task], Result]]
"""Called once in each worker, with its share of the cores. It, the tasks and the results are pickled."""

log = logging.getLogger(__name__)


class Lost(NamedTuple):
    reason: str


class Pool(Protocol):
    @property
    def device(self) -> str:
        """What `--device auto` means for its workers."""

    def run(
        self, make: Make[Task, Result], tasks: Sequence[Task], name: Callable[[Task], str], *, on_gpu: bool
    ) -> Generator[tuple[Task, Result | Lost], None, None]:
        """In the order that they end. An error that a worker raises ends the run; its death only the attempt."""


def after_death(name: str, attempt: int, cause: str) -> Lost | None:
    """None if the task is to be tried again."""
    if attempt >= ATTEMPTS:
        return Lost(f"{ATTEMPTS} workers died over it, and the last {cause}")
    log.warning("the worker on %s %s; trying again", name, cause)
    return None


class Host:
    """A worker's end. Errors are returned, in kinds that survive pickling, for `checked` to raise."""

    def __init__(self) -> None:
        logging.getLogger("modeld").addHandler(logging.NullHandler())  # what is worth saying is in the results

    def start(self, make: Make[Any, Any], cores: int) -> Exception | None:
        try:
            self._work = make(cores)
        except Exception as error:
            return _portable(error)
        return None

    def work(self, task: Any) -> Any:
        try:
            return self._work(task)
        except Exception as error:
            return _portable(error)


def checked(answer: Any) -> Any:
    if isinstance(answer, Exception):
        raise answer
    return answer


def _portable(error: Exception) -> Exception:
    if isinstance(error, OSError):
        return OSError(error.errno, error.strerror or str(error), error.filename)
    if isinstance(error, ModeldError):
        return (InputError if isinstance(error, InputError) else ModeldError)(str(error))
    return ModeldError(f"a worker failed with {type(error).__name__}: {first_line(error)}")
