"""One frame's work as one lazy graph: warp, history, network."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tinygrad import Tensor, dtypes

from modeld.core.errors import InputError
from modeld.core.inputs import StepInputs
from modeld.core.nv12 import MAX_FRAME_BYTES
from modeld.engines.jit import integers
from modeld.engines.jit.network import Graph, Upload
from modeld.engines.jit.ring import Ring
from modeld.engines.jit.sliceable import Box, Sliceable, as_slices
from modeld.engines.jit.warp import warp
from modeld.models.contract import HEAD_SIGNALS, HOST_SIGNALS, PREDICTIONS, Contract, Input, Network, Signal
from modeld.models.families import STATE_PREFIX
from modeld.models.graph import Queue, find_queue, load_graph


class Slot(NamedTuple):
    """An argument of the step."""

    shape: tuple[int, ...]
    dtype: str

    def zeros(self) -> NDArray[Any]:
        return np.zeros(self.shape, self.dtype)


FRAMES = Slot((2 * MAX_FRAME_BYTES,), "uint8")
FLOATS = Slot((StepInputs.SIZE,), "float32")
INTEGERS = Slot((integers.COUNT,), "int64")


class Step:
    def __init__(self, contract: Contract, upload: Upload, *, float32: bool) -> None:
        self._contract, self._float32 = contract, float32
        self._graphs = [(net, Graph(load_graph(net, float32=float32), upload)) for net in contract.networks]
        self._queues: dict[str, Queue | None] = {}
        self.output = Slot((contract.output_size,), "float32")
        self.rings: dict[str, Slot] = {}
        """By the name of the signal or state that each holds."""
        for network, graph in self._graphs:
            for spec in network.inputs:
                self._declare_ring(spec, graph)

    @property
    def period(self) -> int:
        """The step count wraps here, where every ring is back at its first slot."""
        return math.lcm(*(slot.shape[0] for slot in self.rings.values()))

    def __call__(self, frames: Tensor, floats: Tensor, ints: Tensor, output: Tensor, *slots: Tensor) -> list[Tensor]:
        """The tensors whose realisation runs the step."""
        # The small inputs may lie in host memory, so they cross the bus once, here.
        floats, ints = floats.clone(), ints.clone()
        rings = {name: Ring(tensor, ints) for name, tensor in zip(self.rings, slots, strict=True)}
        images = warp(frames, floats, ints, *self._contract.image_size)
        now = {Signal.BOTH_IMAGES: images, Signal.NARROW_IMAGE: images[0], Signal.WIDE_IMAGE: images[1]}
        now |= {signal: floats[at] for signal, at in HOST_SIGNALS.items()}

        predictions, pushes = [], []
        for network, graph in self._graphs:
            values = self._run(network, graph, now, rings)
            network.check_output(math.prod(values(PREDICTIONS).shape))
            predictions.append(values(PREDICTIONS).whole().flatten())
            for signal, head in HEAD_SIGNALS.items():
                if (at := network.heads.get(head)) and signal not in now:
                    now[signal] = values(PREDICTIONS).sliced(-1, slice(at.start, at.stop)).whole()
            for name in (spec.name for spec in network.inputs if spec.signal is Signal.STATE):
                queue = self._queues[name]
                pushes.append(rings[name].push(values(queue.newest if queue else STATE_PREFIX + name).whole()))
        pushes += [rings[signal].push(now[signal]) for signal in self._contract.history_depths]
        return [output.assign(Tensor.cat(*(flat.cast(dtypes.float32) for flat in predictions))), *pushes]

    def _dtype(self, spec: Input) -> str:
        return "float32" if self._float32 and spec.dtype == "float16" else spec.dtype

    def _declare_ring(self, spec: Input, graph: Graph) -> None:
        size = math.prod(spec.shape)
        if spec.signal is Signal.STATE:
            # A state that is not a plain queue is a ring of depth 1 that holds all of it.
            queue = self._queues[spec.name] = find_queue(graph.proto, graph.constants, spec.name, spec.shape)
            depth = spec.shape[queue.axis] if queue else 1
            self.rings[spec.name] = Slot((depth + 1, size // depth), self._dtype(spec))
        elif depth := self._contract.history_depths.get(spec.signal, 0):
            self.rings[spec.signal] = Slot((depth + 1, size // len(spec.window.ages)), self._dtype(spec))

    def _run(
        self, network: Network, graph: Graph, now: dict[Signal, Tensor], rings: dict[str, Ring]
    ) -> Callable[[str], Sliceable]:
        def value(spec: Input) -> Sliceable:
            if spec.signal is Signal.STATE:
                return _state(rings[spec.name], spec.shape, self._queues[spec.name])
            ages, dtype = spec.window.all_ages, self._dtype(spec)
            past = [age for age in ages if age]
            rows = [rings[spec.signal].rows(past).cast(dtype)] if past else []
            rows += [now[spec.signal].reshape(1, -1).cast(dtype)] if 0 in ages else []
            pooled = Tensor.cat(*rows).reshape(len(spec.window.ages), spec.window.span, -1).max(1)
            return Sliceable.of(pooled.reshape(spec.shape))

        try:
            return graph({spec.name: value(spec) for spec in network.inputs})
        except InputError as error:
            raise InputError(f"cannot compile {network.path}: {error}") from error


def _state(ring: Ring, shape: tuple[int, ...], queue: Queue | None) -> Sliceable:
    """What the state input would hold, read from the ring."""
    if queue is None:
        return Sliceable.of(ring.rows([1]).reshape(shape))
    axis, depth = queue.axis, shape[queue.axis]

    def read(box: Box) -> Tensor:
        rows = ring.rows([depth - index for index in box[axis]]).reshape(
            -1, math.prod(shape[:axis]), *shape[axis + 1 :]
        )
        queued = rows.transpose(0, 1).reshape(*shape[:axis], -1, *shape[axis + 1 :])
        return queued[as_slices((*box[:axis], range(len(box[axis])), *box[axis + 1 :]))]

    return Sliceable(shape, read)
