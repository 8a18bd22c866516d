"""The warps, each as one kernel. A thread makes one pixel of every plane."""

from functools import partial
from typing import cast

from tinygrad import Tensor, UOp, dtypes

from modeld.core.warp import LUMA_PHASES, View
from modeld.engines.jit.arguments import CAMERA_FIELDS
from modeld.engines.jit.internals import fixed_kernel


def warp(frames: Tensor, matrices: Tensor, integers: Tensor, view: View, cameras: int) -> Tensor:
    """(cameras, planes, rows, columns) bytes. `matrices` begins with each camera's 3x3 matrix."""
    images = Tensor.empty(cameras, *view.shape[1:], dtype=dtypes.uint8, device=frames.device)
    return Tensor.custom_kernel(images, frames, matrices, integers, fxn=partial(_kernel, view))[0]


def _kernel(view: View, images: UOp, frames: UOp, matrices: UOp, integers: UOp) -> UOp:
    camera, row, column = (UOp.range(size, axis) for axis, size in enumerate((images.shape[0], *images.shape[2:])))
    m = [matrices[camera * 9 + element] for element in range(9)]
    start = integers[camera * CAMERA_FIELDS]
    width, height, stride, uv_offset = (integers[camera * CAMERA_FIELDS + i].cast(dtypes.int32) for i in range(1, 5))

    def nearest(position: UOp, size: UOp) -> UOp:
        # Clamped as a float so that the cast is defined, and again as an integer because NaN survives the first.
        return position.clip(0.0, 65536.0).round().cast(dtypes.int32).minimum(size - 1).maximum(0)

    def project(y: UOp, x: UOp) -> tuple[UOp, UOp]:
        x, y = x.cast(dtypes.float32), y.cast(dtypes.float32)
        a, b, c = (m[first] * x + m[first + 1] * y + m[first + 2] for first in (0, 3, 6))
        return a / c, b / c

    def read(offset: UOp) -> UOp:
        return cast(UOp, frames[start + offset.cast(dtypes.int64)])

    places = [(row, column)] if view.luma_only else [(2 * row + down, 2 * column + by) for down, by in LUMA_PHASES]
    luma = [project(*place) for place in places]
    pixels = [read(nearest(v, height) * stride + nearest(u, width)) for u, v in luma]
    u, v = luma[0]
    if not view.luma_only:
        # The chroma matrix is the luma matrix between a doubling and a halving, both of which are exact.
        chroma = uv_offset + nearest(v * 0.5, height >> 1) * stride + 2 * nearest(u * 0.5, width >> 1)
        pixels += [read(chroma), read(chroma + 1)]
    elif view.border is not None:
        across, down = (
            (at > -1) & (at < size.cast(dtypes.float32)) for at, size in ((u.round(), width), (v.round(), height))
        )
        pixels = [(across & down).where(pixels[0], view.border)]
    stores = [images[camera, plane, row, column].store(pixel) for plane, pixel in enumerate(pixels)]
    return fixed_kernel("warp", UOp.group(*stores).end(camera, row, column))
