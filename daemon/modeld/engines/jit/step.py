"""One frame's work as one lazy graph: warp, history, network."""

import math
from collections.abc import Callable, Mapping, Sequence

from tinygrad import Tensor, dtypes

from modeld.engines.jit.arguments import (
    AS_STORED,
    FRAME_CLOCK,
    RUN_CLOCK,
    Precision,
    dtype_of,
    is_float32,
    ring_name,
    ring_slots,
)
from modeld.engines.jit.internals import onnx_operators
from modeld.engines.jit.network import Graph, Upload, Value
from modeld.engines.jit.ring import Ring
from modeld.engines.jit.sliceable import Box, Sliceable, as_slices
from modeld.engines.jit.warp import warp
from modeld.models.contract import HOST_SIGNALS, IMAGE_SIGNALS, Contract, Input, Network, Signal
from modeld.models.families import STATE_PREFIX
from modeld.models.graph import load_graph
from modeld.util.errors import InputError

_REMEDY = "use --engine onnxruntime"

Signals = dict[Signal, Tensor]
Function = Callable[..., list[Tensor]]
"""From the step's arguments to the tensors whose realisation does the work."""


def check_operators(contract: Contract) -> None:
    """Tracing would find the same, but takes half a minute on a big model."""
    for network in contract.networks:
        if missing := ", ".join(sorted(network.operators - onnx_operators())):
            raise InputError(f"cannot compile {network.path}: tinygrad has no {missing} operator; {_REMEDY}")


class Step:
    def __init__(
        self,
        contract: Contract,
        device: str,
        upload: Upload,
        graph: Callable[..., Graph] = Graph,
        precision: Precision = AS_STORED,
    ) -> None:
        self._contract, self._device, self._precision = contract, device, precision
        self._graphs = []
        for network in contract.networks:
            wide = {name for role, name in precision.values if role is network.role}
            self._graphs.append(graph(load_graph(network), upload, float32=is_float32(device, precision), wide=wide))

    @property
    def functions(self) -> dict[str, Function]:
        """By the name of the engine's method that each serves."""
        return {"step": self._step} | ({"skip": self._skip} if self._contract.kept_when_skipping else {})

    def _step(self, frames: Tensor, floats: Tensor, ints: Tensor, output: Tensor, *slots: Tensor) -> list[Tensor]:
        now, rings = self._begin(frames, floats, ints, slots)
        predictions, pushes = [], []
        for network, graph in zip(self._contract.networks, self._graphs, strict=True):
            try:
                values = graph({spec.name: self._value(network, spec, now, rings) for spec in network.inputs})
            except InputError as error:
                raise InputError(f"cannot compile {network.path}: {error}; {_REMEDY}") from error
            flat = values(network.output_name)
            network.check_output(math.prod(flat.shape))
            predictions.append(flat.whole().flatten())
            now |= {
                signal: flat.sliced(-1, slice(at.start, at.stop)).whole() for signal, at in network.feedback.items()
            }
            for spec in (spec for spec in network.inputs if spec.signal is Signal.STATE):
                newest = values(spec.queue.newest if spec.queue else STATE_PREFIX + spec.name)
                pushes.append(rings[ring_name(network, spec)].push(newest.whole()))
        pushes += [rings[signal].push(now[signal]) for signal in self._contract.history_depths]
        return [output.assign(Tensor.cat(*(flat.cast(dtypes.float32) for flat in predictions))), *pushes]

    def _skip(self, frames: Tensor, floats: Tensor, ints: Tensor, _: Tensor, *slots: Tensor) -> list[Tensor]:
        now, rings = self._begin(frames, floats, ints, slots)
        return [rings[signal].push(now[signal]) for signal in self._contract.kept_when_skipping]

    def _begin(
        self, frames: Tensor, floats: Tensor, ints: Tensor, slots: Sequence[Tensor]
    ) -> tuple[Signals, dict[str, Ring]]:
        # The small inputs may lie in host memory, so they cross the bus once, here.
        floats, ints, contract = floats.clone(), ints.clone(), self._contract
        rings = {
            name: Ring(tensor, ints, FRAME_CLOCK if name in contract.kept_when_skipping else RUN_CLOCK)
            for name, tensor in zip(ring_slots(contract, self._device), slots, strict=True)
        }
        images = warp(frames, floats, ints, contract.view, cameras=contract.view.shape[0])
        now = {signal: images[at] for signal, at in IMAGE_SIGNALS.items()}
        return now | {signal: floats[at] for signal, at in HOST_SIGNALS.items()}, rings

    def _value(self, network: Network, spec: Input, now: Signals, rings: Mapping[str, Ring]) -> Value:
        ages, dtype = spec.window.all_ages, dtype_of(spec, self._device, self._precision)
        if spec.signal is Signal.CONSTANT:
            return spec.constant(dtype)
        if spec.signal is Signal.STATE:
            return _state(rings[ring_name(network, spec)], spec)
        past = [age for age in ages if age]
        rows = [rings[spec.signal].rows(past).cast(dtype)] if past else []
        rows += [now[spec.signal].reshape(1, -1).cast(dtype)] if 0 in ages else []
        pooled = Tensor.cat(*rows).reshape(len(spec.window.ages), spec.window.span, -1).max(1).reshape(spec.shape)
        return Sliceable.of(pooled if spec.scale == 1 else pooled * spec.scale)


def _state(ring: Ring, spec: Input) -> Sliceable:
    """What the state input would hold, read from the ring."""
    if spec.queue is None:
        return Sliceable.of(ring.rows([1]).reshape(spec.shape))
    shape, axis = spec.shape, spec.queue.axis

    def read(box: Box) -> Tensor:
        rows = ring.rows([spec.depth - index for index in box[axis]])
        rows = rows.reshape(-1, math.prod(shape[:axis]), *shape[axis + 1 :])
        queued = rows.transpose(0, 1).reshape(*shape[:axis], -1, *shape[axis + 1 :])
        return queued[as_slices((*box[:axis], range(len(box[axis])), *box[axis + 1 :]))]

    return Sliceable(shape, read)
