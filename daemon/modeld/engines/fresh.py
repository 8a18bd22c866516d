"""Calls a function in a new interpreter. Both ends are the same program, so pickles carry the call and its result."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from typing import TypeVar

from modeld.util.errors import ModeldError, first_line
from modeld.util.process import become_child, ending

Result = TypeVar("Result")


def in_fresh_process(job: str, function: Callable[[], Result], *descriptors: int) -> Result:
    """The child has the descriptors under the same numbers."""
    command = [sys.executable, "-P", "-m", __name__, job, str(os.getpid())]
    child = subprocess.run(command, input=pickle.dumps(function), stdout=subprocess.PIPE, pass_fds=descriptors)
    if child.returncode:
        raise ModeldError(f"the {job} {ending(child.returncode)}; check for free memory, and the lines above")
    result: Result = pickle.loads(child.stdout)
    if isinstance(result, Exception):
        raise result
    return result


def _main(job: str, parent: str) -> None:
    become_child(f"modeld.{job}", int(parent))
    with os.fdopen(os.dup(1), "wb") as answer:
        os.dup2(2, 1)  # libraries print
        try:
            result = pickle.load(sys.stdin.buffer)()
        except (ModeldError, OSError) as error:
            result = error
        except Exception as error:  # tinygrad fails on an odd graph in many ways
            reason = f"the {job} failed with {type(error).__name__}: {first_line(error)}"
            result = ModeldError(f"{reason}; --engine onnxruntime needs no compiling")
        pickle.dump(result, answer)
    os._exit(0)  # freeing a traced graph piece by piece takes seconds


if __name__ == "__main__":
    _main(*sys.argv[1:])
