"""A worker for the pools' tests. It has to be importable in their processes."""

import os
import signal

from modeld.core.errors import InputError


class Echo:
    def __init__(self, cores):
        self._done = 0

    def __call__(self, task):
        if task == "fatal":
            os.kill(os.getpid(), signal.SIGKILL)
        if task == "refused":
            raise InputError("no such thing")
        self._done += 1
        return os.getpid(), self._done, os.environ.get("CUDA_VISIBLE_DEVICES")
