"""The two warps on their own, for porting them to new hardware or preparing a network's input elsewhere.

This module is public. docs/models.md has an example.
"""

import os
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from modeld.core import driver_state as driver
from modeld.core import geometry
from modeld.core.nv12 import Image, Nv12
from modeld.core.warp import ROAD_VIEW, View
from modeld.engines.devices import choose_target
from modeld.engines.factory import open_warp
from modeld.settings import load_settings
from modeld.util.errors import InputError, ModeldError

__all__ = ["CompiledWarp", "ModeldError", "compile_warp", "warp_matrix"]


class CompiledWarp:
    """Made by `compile_warp`. One serves frames of every size."""

    def __init__(self, view: View, engine: str, device: str) -> None:
        options = load_settings({"engine": engine, "device": device}, os.environ).engine_options
        self._warp, self._luma_only = open_warp(view, choose_target(options), options.home), view.luma_only

    def __call__(
        self,
        nv12: bytes | bytearray | memoryview | NDArray[np.uint8],
        width: int,
        height: int,
        matrix: ArrayLike,
        *,
        stride: int | None = None,
        uv_offset: int | None = None,
    ) -> NDArray[np.uint8]:
        """`matrix` is 3x3, from a pixel of the result to the frame's. By default the frame has no padding."""
        layout = Nv12(width, height, stride or width, uv_offset or (stride or width) * height)
        pixels = np.ravel(nv12) if isinstance(nv12, np.ndarray) else np.frombuffer(nv12, np.uint8)
        if pixels.dtype != np.uint8 or pixels.size < layout.used_bytes:
            found = f"{pixels.size} values of {pixels.dtype}"
            raise InputError(f"that {width}x{height} frame needs {layout.used_bytes} bytes of NV12, not {found}")
        if (matrix := np.asarray(matrix, np.float32)).shape != (3, 3):
            raise InputError(f"the matrix has shape {matrix.shape}; it must be 3x3")
        planes = self._warp(Image(np.require(pixels, requirements="W"), layout), matrix)
        return planes[0] if self._luma_only else planes


def compile_warp(
    kind: Literal["road", "driver"], *, device: str = "auto", engine: Literal["auto", "tinygrad"] = "auto"
) -> CompiledWarp:
    """The road warp gives (6, 128, 256) bytes, and the driver warp (960, 1440).

    On the CPU, `auto` means NumPy; `tinygrad` compiles the kernel there too. Raises `ModeldError`.
    """
    if kind not in ("road", "driver"):
        raise InputError(f"there is no {kind!r} warp; write road or driver")
    return CompiledWarp(ROAD_VIEW if kind == "road" else driver.driver_view(fill=True), engine, device)


def warp_matrix(
    view: Literal["narrow", "wide", "driver"],
    width: int,
    height: int,
    focal: float,
    calibration: tuple[float, float, float] = (0.0, 0.0, 0.0),
) -> NDArray[np.float32]:
    """For a camera with that focal length in pixels. `calibration` is `rpyCalib`; the driver view ignores it."""
    camera = geometry.Pinhole.centred(width, height, focal)
    if view == "driver":
        return driver.driver_matrix(camera)
    if view not in ("narrow", "wide"):
        raise InputError(f"there is no {view!r} view; write narrow, wide or driver")
    return geometry.warp_matrix(camera, ROAD_VIEW.model_frames[view == "wide"], calibration)
