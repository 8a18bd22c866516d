"""Opens a tinygrad device, and puts things in its memory."""

import platform
from pathlib import Path
from subprocess import CalledProcessError
from typing import Any
from zlib import crc32

import numpy as np
from numpy.typing import NDArray
from tinygrad import Context, Device, Tensor

from modeld.core.arrays import Floats
from modeld.core.nv12 import MAX_FRAME_BYTES, Image
from modeld.engines.cuda.toolkit import use_toolkit
from modeld.engines.devices import Target
from modeld.engines.jit import internals
from modeld.engines.jit.arguments import FLOATS, FRAMES, INTEGERS, Slot, pack_integers
from modeld.engines.jit.toolchain import has_clang
from modeld.util.errors import InputError, NotPresent, first_line


def open_device(device: str) -> str:
    """Returns the architecture that its kernels are compiled for."""
    if device == "CPU" and not has_clang():
        raise InputError("tinygrad needs clang on the CPU; install clang or modeld[zig], or use --engine onnxruntime")
    if (ordinal := Target("tinygrad", device).cuda_ordinal) is not None:
        use_toolkit(ordinal)
    try:
        Device[device]
        arch = internals.device_arch(device)
    except CalledProcessError as error:
        raise InputError(f"tinygrad cannot compile with {error.cmd[0]}; unset CC, or point it at clang") from error
    except Exception as error:  # each back end fails in its own way
        raise NotPresent(f"device {device} is not available: {first_line(error)}; choose another --device") from error
    return _cpu_name() if device == "CPU" else arch


def _cpu_name() -> str:
    """CPU kernels use every instruction of the machine that compiled them, so its features are part of the name."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    features = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return f"{platform.machine()}-{crc32(features.encode()):08x}"


def upload(array: NDArray[Any], device: str) -> Tensor:
    with Context(CAPTURING=0):  # weights are met while the JIT captures, and must not be uploaded on each step
        return Tensor(array.copy(), device).realize()


def empty(slot: Slot, device: str) -> Tensor:
    return internals.allocated(Tensor.empty(slot.shape, dtype=slot.dtype, device=device))


class Inbox:
    """The three arguments that the host writes for each frame."""

    def __init__(self, device: str) -> None:
        self.tensors = empty(FRAMES, device), upload(FLOATS.zeros(), device), upload(INTEGERS.zeros(), device)

    def fill(self, narrow: Image, wide: Image, floats: Floats, runs: int = 0, frames: int = 0) -> None:
        wide_start = 0 if wide.pixels is narrow.pixels else MAX_FRAME_BYTES
        for start, (pixels, layout) in {0: narrow, wide_start: wide}.items():
            internals.write(self.tensors[0], pixels[: layout.used_bytes], start)
        internals.write(self.tensors[1], floats.view(np.uint8))
        integers = bytearray(pack_integers(0, narrow.layout, wide_start, wide.layout, runs, frames))
        internals.write(self.tensors[2], np.frombuffer(integers, np.uint8))
