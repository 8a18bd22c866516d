"""The warp of both cameras as one kernel. Each thread makes one pixel of all six planes."""

from tinygrad import Tensor, UOp, dtypes

from modeld.core.warp import LUMA_PHASES
from modeld.engines.jit.integers import CAMERA_FIELDS
from modeld.engines.jit.internals import fixed_kernel
from modeld.models.families import PLANES


def warp(frames: Tensor, matrices: Tensor, integers: Tensor, rows: int, columns: int) -> Tensor:
    """(2, 6, rows, columns) bytes. `matrices` begins with the two 3x3 matrices."""
    images = Tensor.empty(2, PLANES, rows, columns, dtype=dtypes.uint8, device=frames.device)
    return Tensor.custom_kernel(images, frames, matrices, integers, fxn=_kernel)[0]


def _kernel(images: UOp, frames: UOp, matrices: UOp, integers: UOp) -> UOp:
    camera, row, column = (UOp.range(size, axis) for axis, size in enumerate((2, *images.shape[2:])))
    m = [matrices[camera * 9 + element] for element in range(9)]
    start = integers[camera * CAMERA_FIELDS]
    width, height, stride, uv_offset = (integers[camera * CAMERA_FIELDS + i].cast(dtypes.int32) for i in range(1, 5))

    def nearest(position: UOp, size: UOp) -> UOp:
        # Clamped as a float so that the cast is defined, and again as an integer because NaN survives the first.
        return position.clip(0.0, 65536.0).round().cast(dtypes.int32).minimum(size - 1).maximum(0)

    def project(down: int, right: int) -> tuple[UOp, UOp]:
        x, y = (2 * column + right).cast(dtypes.float32), (2 * row + down).cast(dtypes.float32)
        a, b, c = (m[first] * x + m[first + 1] * y + m[first + 2] for first in (0, 3, 6))
        return a / c, b / c

    luma = [project(*phase) for phase in LUMA_PHASES]
    offsets = [nearest(v, height) * stride + nearest(u, width) for u, v in luma]
    # The chroma matrix is the luma matrix between a doubling and a halving, both of which are exact.
    u, v = luma[0]
    chroma = uv_offset + nearest(v * 0.5, height >> 1) * stride + 2 * nearest(u * 0.5, width >> 1)
    pixels = [frames[start + offset.cast(dtypes.int64)] for offset in (*offsets, chroma, chroma + 1)]
    stores = [images[camera, plane, row, column].store(pixel) for plane, pixel in enumerate(pixels)]
    return fixed_kernel("warp", UOp.group(*stores).end(camera, row, column))
