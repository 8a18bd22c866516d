"""The step's arguments: frames, small inputs, the output, and the rings that hold history.

Because geometry is an input, one compiled JIT serves cameras of every size.
"""

import math
import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from modeld.core.inputs import IMAGE_SIGNALS, Signal, StepInputs
from modeld.core.nv12 import MAX_FRAME_BYTES, Nv12
from modeld.models.contract import Contract, Input, Network, NetworkRole

CAMERA_FIELDS = 5
"""The integers of each camera: the frame's first byte, width, height, stride and chroma offset."""
RUN_COUNTER, FRAME_COUNTER = 2 * CAMERA_FIELDS, 2 * CAMERA_FIELDS + 1
"""The integers that say where rings stand: the network's runs, and those plus the frames that it skipped."""


class ArgumentSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: str

    def zeros(self) -> NDArray[Any]:
        return np.zeros(self.shape, self.dtype)


class Precision(NamedTuple):
    """Where float32 replaces the model's float16. On the CPU it always does."""

    everywhere: bool = False
    values: frozenset[tuple[NetworkRole, str]] = frozenset()
    """Or only in these values, each with its network, and in the nodes that make or read them."""


AS_STORED = Precision()

FRAMES = ArgumentSpec((2 * MAX_FRAME_BYTES,), "uint8")
FLOATS = ArgumentSpec((StepInputs.SIZE,), "float32")
INTEGERS = ArgumentSpec((FRAME_COUNTER + 1,), "int64")

_PACKED = struct.Struct(f"={FRAME_COUNTER + 1}q")


def is_float32(device: str, precision: Precision = AS_STORED) -> bool:
    """Whether float16 is computed as float32 there: CPUs have no fast float16."""
    return device == "CPU" or precision.everywhere


def dtype_of(spec: Input, device: str, precision: Precision) -> str:
    return "float32" if is_float32(device, precision) and spec.dtype == "float16" else spec.dtype


def ring_name(network: Network, spec: Input) -> str:
    return f"{spec.name} of {network.role}" if spec.signal is Signal.STATE else str(spec.signal)


def ring_slots(contract: Contract, device: str, precision: Precision = AS_STORED) -> dict[str, ArgumentSpec]:
    """Each has a spare row, so that a step never overwrites one that it reads."""
    slots = {}
    for network in contract.networks:
        for spec in (spec for spec in network.inputs if spec.depth):
            depth = contract.history_depths.get(spec.signal, spec.depth)
            rows = spec.depth if spec.signal is Signal.STATE else len(spec.window.ages)
            dtype = "uint8" if spec.signal in IMAGE_SIGNALS else dtype_of(spec, device, precision)
            slots[ring_name(network, spec)] = ArgumentSpec((depth + 1, math.prod(spec.shape) // rows), dtype)
    return slots


def arguments(contract: Contract, device: str, precision: Precision = AS_STORED) -> dict[str, ArgumentSpec]:
    fixed = {"frames": FRAMES, "floats": FLOATS, "integers": INTEGERS}
    return (
        fixed | {"output": ArgumentSpec((contract.output_size,), "float32")} | ring_slots(contract, device, precision)
    )


def pack_integers(narrow_start: int, narrow: Nv12, wide_start: int, wide: Nv12, runs: int, frames: int) -> bytes:
    return _PACKED.pack(
        *(narrow_start, narrow.width, narrow.height, narrow.stride, narrow.uv_offset),
        *(wide_start, wide.width, wide.height, wide.stride, wide.uv_offset),
        *(runs, frames),
    )


class RingCounters:
    """Count runs and frames, and wrap when every ring is back at its first slot."""

    def __init__(self, contract: Contract, device: str) -> None:
        self._period = math.lcm(*(slot.shape[0] for slot in ring_slots(contract, device).values()))
        self.reset()

    def reset(self) -> None:
        self.runs = self.frames = 0

    def advance(self, *, ran: bool) -> None:
        self.runs, self.frames = (self.runs + ran) % self._period, (self.frames + 1) % self._period
