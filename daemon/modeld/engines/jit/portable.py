"""The engine for any tinygrad device: it calls the TinyJit, and copies frames to the device."""

import pickle
import platform
from collections.abc import Callable, Sequence
from pathlib import Path
from subprocess import CalledProcessError
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray
from tinygrad import Context, Device, Tensor

from modeld.core.arrays import Bytes, Floats
from modeld.core.errors import InputError, first_line
from modeld.core.inputs import StepInputs
from modeld.core.nv12 import MAX_FRAME_BYTES, Image
from modeld.engines.cache import Artifact
from modeld.engines.jit import internals
from modeld.engines.jit.integers import pack_integers
from modeld.engines.jit.step import FLOATS, FRAMES, INTEGERS, Slot, Step
from modeld.engines.jit.toolchain import has_clang
from modeld.engines.jit.winners import Opts, Winners, report_tuning
from modeld.models.contract import Contract

_FILE = "jit.pickle"


class _Compiled(NamedTuple):
    jit: Callable[..., None]
    output: Slot
    rings: list[Slot]
    period: int
    searched: dict[str, bool]


def open_device(device: str) -> str:
    """Returns the name of the target that its kernels are compiled for."""
    if device == "CPU" and not has_clang():
        raise InputError("tinygrad needs clang on the CPU; install clang or modeld[zig], or use --engine onnxruntime")
    try:
        Device[device]
        arch = internals.device_arch(device)
    except ModuleNotFoundError as error:
        raise InputError(f"tinygrad has no device named {device}; use cpu, cuda, amd, qcom or cl") from error
    except CalledProcessError as error:
        raise InputError(f"tinygrad cannot compile with {error.cmd[0]}; unset CC, or point it at clang") from error
    except Exception as error:  # each back end fails in its own way
        raise InputError(f"device {device} is not available: {first_line(error)}; choose another --device") from error
    return f"{device.partition(':')[0]}-{_cpu_name() if device == 'CPU' else arch}"


def _cpu_name() -> str:
    """CPU kernels use every instruction of the machine that compiled them, so its features are part of the name."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    features = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return f"{platform.machine()}-{crc32(features.encode()):08x}"


class PortableEngine:
    _step: int
    _rings: list[Tensor]

    def __init__(self, contract: Contract, device: str, home: Path) -> None:
        self._device = device
        winners = Winners(home, open_device(device))
        self._compiled: _Compiled = Artifact(home, contract, f"{winners.target} as {device}", winners.digest).open(
            build=lambda folder: self._build(contract, winners, folder),
            load=lambda folder: pickle.loads((folder / _FILE).read_bytes()),
        )
        searched = self._compiled.searched
        report_tuning(sum(searched.values()), len(searched), contract.networks[0].path, device, winners.target)
        self.description = f"the tinygrad JIT on {device}"
        slots = FRAMES, FLOATS, INTEGERS, self._compiled.output
        self._frames, self._floats, self._integers, self._output = map(self._empty, slots)
        self.reset()

    def attach(self, buffers: Sequence[Bytes]) -> None:
        """There is nothing to prepare: frames are copied."""

    def step(self, narrow: Image, wide: Image, inputs: StepInputs) -> Floats:
        wide_start = 0 if wide.pixels is narrow.pixels else MAX_FRAME_BYTES
        for start, (pixels, layout) in {0: narrow, wide_start: wide}.items():
            internals.write(self._frames, pixels[: layout.used_bytes], start)
        integers = bytearray(pack_integers(0, narrow.layout, wide_start, wide.layout, self._step))
        internals.write(self._integers, np.frombuffer(integers, np.uint8))
        internals.write(self._floats, inputs.values.view(np.uint8))
        self._compiled.jit(self._frames, self._floats, self._integers, self._output, *self._rings)
        self._step = (self._step + 1) % self._compiled.period
        return self._output.numpy()

    def reset(self) -> None:
        self._step, self._rings = 0, [self._upload(slot.zeros()) for slot in self._compiled.rings]

    def close(self) -> None:
        self._rings.clear()

    def _upload(self, array: NDArray[Any]) -> Tensor:
        with Context(CAPTURING=0):  # weights are met while the JIT captures, and must not be uploaded on each step
            return Tensor(array.copy(), self._device).realize()

    def _empty(self, slot: Slot) -> Tensor:
        return internals.allocated(Tensor.empty(slot.shape, dtype=slot.dtype, device=self._device))

    def _build(self, contract: Contract, winners: Winners, folder: Path) -> None:
        step = Step(contract, self._upload, float32=self._device == "CPU")
        searched: dict[str, bool] = {}

        def choose(kernel: internals.Kernel) -> Opts | None:
            if kernel.searchable:
                searched[kernel.key] = kernel.key in winners
            return winners.get(kernel.key)

        def run(*arguments: Tensor) -> None:
            Tensor.realize(*step(*arguments))

        jit, rings = internals.TunedJit(run, choose), list(step.rings.values())
        # One graph, where the device has graphs. tinygrad's own compiler pool leaks when it is killed.
        with internals.default_device(self._device), Context(JIT_BATCH_SIZE=0, PARALLEL=0):
            jit(self._empty(FRAMES), *(self._upload(slot.zeros()) for slot in (FLOATS, INTEGERS, step.output, *rings)))
        (folder / _FILE).write_bytes(pickle.dumps(_Compiled(jit, step.output, rings, step.period, searched)))
