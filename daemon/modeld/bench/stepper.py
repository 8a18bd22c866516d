"""Hands frames to a step's process through shared memory, as a camera and the loop do to a worker."""

import math
import os
import subprocess
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from multiprocessing import Pipe
from typing import Any

import numpy as np

from modeld.bench import step_process
from modeld.bench.scene import LAYOUT, STREAMS, paint
from modeld.bus.camera_server import DEVICE_BUFFERS
from modeld.core.arrays import Floats
from modeld.core.behaviour import STEP_S
from modeld.core.decode import Heads
from modeld.core.errors import ModeldError
from modeld.core.inputs import StepInputs
from modeld.core.trial import Step, head_errors

_ANSWER_S = 30

Launch = Callable[[Sequence[str], Sequence[int]], subprocess.Popen[bytes]]
"""Starts a module with its arguments, and with these descriptors."""


class Stepper:
    LIMIT = 0.02
    """Of `difference`: what a float16 build must meet."""

    def __init__(self, stack: ExitStack, launch: Launch, kind: Sequence[str], drive: Sequence[Step], heads: Heads):
        """`kind` is the full name of a class of `Steps`, and its options."""
        self._connection, theirs = Pipe()
        with theirs, os.fdopen(os.memfd_create("bench_frames"), "rb") as memory:
            os.ftruncate(memory.fileno(), math.prod(step_process.MEMORY_SHAPE))
            self._memory, descriptors = step_process.mapped(memory.fileno()), (theirs.fileno(), memory.fileno())
            self.pid = launch([step_process.__name__, *map(str, descriptors), *kind], descriptors).pid
        stack.enter_context(self._connection)
        self._drive, self._heads, self._picture = drive, heads, 0
        self.description = ""

    def ready(self) -> bool:
        if self._connection.poll(STEP_S):
            self.description = self._receive()
        return bool(self.description)

    def trial(self) -> Floats:
        """The outputs over a drive on which every input changes."""
        outputs = []
        for number, (*images, inputs) in enumerate(self._drive):
            for camera, image in zip(self._memory, images, strict=True):
                camera[number % DEVICE_BUFFERS, : LAYOUT.used_bytes] = image.pixels
            outputs.append(self._step(number, inputs)[1])
        self._prepare()
        return np.array(outputs)

    def difference(self, theirs: Floats, ours: Floats) -> float:
        """That of the worst head."""
        return float(np.max(list(head_errors(theirs, ours, self._heads).values())))

    def turn(self) -> dict[str, float]:
        step_ns, _ = self._step(self._picture, self._drive[self._picture % len(self._drive)][2])
        self._picture += 1
        self._prepare()
        return {"step": step_ns / 1e9}

    def _prepare(self) -> None:
        for stream, camera in zip(STREAMS, self._memory, strict=True):
            paint(camera[self._picture % DEVICE_BUFFERS], stream, self._picture)

    def _step(self, number: int, inputs: StepInputs) -> tuple[int, Floats]:
        try:
            self._connection.send((number % DEVICE_BUFFERS, inputs.values))
        except OSError as error:
            raise ModeldError("it stopped; its reason is above") from error
        if not self._connection.poll(_ANSWER_S):
            raise ModeldError(f"a step got no answer in {_ANSWER_S} s")
        step_ns, output = self._receive()
        return step_ns, output

    def _receive(self) -> Any:
        try:
            answer = self._connection.recv()
        except (EOFError, OSError) as error:
            raise ModeldError("it stopped; its reason is above") from error
        if isinstance(answer, ModeldError):
            raise answer
        return answer
