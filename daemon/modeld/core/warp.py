"""The warp in NumPy: nearest-neighbour sampling of an NV12 frame into the network's six planes."""

import numpy as np

from modeld.core.arrays import Bytes, Floats, Indices
from modeld.core.nv12 import Image, Nv12

LUMA_PHASES = ((0, 0), (1, 0), (0, 1), (1, 1))
"""The (row, column) within each 2x2 block of luma that planes 0 to 3 take. Planes 4 and 5 are U and V."""

_TO_CHROMA = np.array([[1, 1, 0.5], [1, 1, 0.5], [2, 2, 1]], np.float32)


def _nearest(matrix: Floats, rows: int, columns: int, width: int, height: int) -> tuple[Indices, Indices]:
    x, y = np.arange(columns, dtype=np.float32), np.arange(rows, dtype=np.float32)[:, None]
    with np.errstate(all="ignore"):
        a, b, c = (row[0] * x + row[1] * y + row[2] for row in matrix)
        # fmax, unlike clip, also turns the NaN of a degenerate matrix into a valid index.
        u, v = (np.fmin(np.fmax(np.rint(n / c), 0), size - 1) for n, size in ((a, width), (b, height)))
    return u.astype(np.intp), v.astype(np.intp)


def sample_offsets(matrix: Floats, layout: Nv12, rows: int, columns: int) -> Indices:
    """The byte of the frame that each element of a (6, rows, columns) image takes."""
    u, v = _nearest(matrix, 2 * rows, 2 * columns, layout.width, layout.height)
    luma = v * layout.stride + u
    u, v = _nearest(matrix * _TO_CHROMA, rows, columns, layout.width // 2, layout.height // 2)
    chroma = layout.uv_offset + v * layout.stride + 2 * u
    return np.stack([*(luma[row::2, column::2] for row, column in LUMA_PHASES), chroma, chroma + 1])


class Warp:
    """Warps one camera's frames. The offsets are kept while matrix and layout stay the same."""

    def __init__(self, rows: int, columns: int) -> None:
        self._size = rows, columns
        self._key: tuple[bytes, Nv12] | None = None
        self._offsets: Indices = np.empty(0, np.intp)

    def __call__(self, image: Image, matrix: Floats) -> Bytes:
        if (key := (matrix.tobytes(), image.layout)) != self._key:
            self._key, self._offsets = key, sample_offsets(matrix, image.layout, *self._size)
        return image.pixels.take(self._offsets, mode="wrap")  # the quickest mode; no offset is out of range
