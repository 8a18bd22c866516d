"""The warps in NumPy: nearest-neighbour sampling of an NV12 frame into what a network sees."""

from dataclasses import dataclass

import numpy as np

from modeld.core.arrays import Bytes, Floats, Indices
from modeld.core.geometry import NARROW_MODEL_FRAME, WIDE_MODEL_FRAME, Pinhole
from modeld.core.nv12 import Image, Nv12

PLANES = 6
LUMA_PHASES = ((0, 0), (1, 0), (0, 1), (1, 1))
"""The (row, column) within each 2x2 block of luma that planes 0 to 3 take. Planes 4 and 5 are U and V."""

_TO_CHROMA = np.array([[1, 1, 0.5], [1, 1, 0.5], [2, 2, 1]], np.float32)


@dataclass(frozen=True)
class View:
    """What a warp makes: the six planes of both road cameras, or the driver camera's luma."""

    rows: int
    columns: int
    luma_only: bool = False
    border: int | None = None
    """What lies outside the frame, for luma only. None repeats the edge."""

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """Cameras, planes, rows, columns."""
        return (1, 1, self.rows, self.columns) if self.luma_only else (2, PLANES, self.rows, self.columns)

    @property
    def model_frames(self) -> list[Pinhole]:
        """The two road views. A network with other image sizes is taken to see the same part of the road."""
        return [frame.scaled(2 * self.columns, 2 * self.rows) for frame in (NARROW_MODEL_FRAME, WIDE_MODEL_FRAME)]


ROAD_VIEW = View(128, 256)


def _nearest(matrix: Floats, rows: int, columns: int, width: int, height: int) -> tuple[Indices, Indices, Indices]:
    """The column and row within the frame that each pixel takes, and which pixels lay outside it."""
    x, y = np.arange(columns, dtype=np.float32), np.arange(rows, dtype=np.float32)[:, None]
    with np.errstate(all="ignore"):
        a, b, c = (row[0] * x + row[1] * y + row[2] for row in matrix)
        u, v = np.rint(a / c), np.rint(b / c)
    # fmax, unlike clip, also turns the NaN of a degenerate matrix into a valid index.
    column, row = np.fmin(np.fmax(u, 0), width - 1), np.fmin(np.fmax(v, 0), height - 1)
    return column.astype(np.intp), row.astype(np.intp), np.flatnonzero((column != u) | (row != v))


class Warp:
    """Warps one camera's frames. The offsets are kept while matrix and layout stay the same."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._key: tuple[bytes, Nv12] | None = None
        self._offsets = self._outside = np.empty(0, np.intp)

    def __call__(self, image: Image, matrix: Floats) -> Bytes:
        if (key := (matrix.tobytes(), image.layout)) != self._key:
            self._key = key
            self._locate(matrix, image.layout)
        planes = image.pixels.take(self._offsets, mode="wrap")  # the quickest mode; no offset is out of range
        if self._view.border is not None:
            planes.put(self._outside, self._view.border)
        return planes

    def _locate(self, matrix: Floats, layout: Nv12) -> None:
        rows, columns, scale = self._view.rows, self._view.columns, 1 if self._view.luma_only else 2
        u, v, self._outside = _nearest(matrix, scale * rows, scale * columns, layout.width, layout.height)
        luma = v * layout.stride + u
        if self._view.luma_only:
            self._offsets = luma[None]
            return
        u, v, _ = _nearest(matrix * _TO_CHROMA, rows, columns, layout.width // 2, layout.height // 2)
        chroma = layout.uv_offset + v * layout.stride + 2 * u
        self._offsets = np.stack([*(luma[row::2, column::2] for row, column in LUMA_PHASES), chroma, chroma + 1])


def as_frame(planes: Bytes) -> Image:
    """The frame that the identity matrix warps into exactly these planes of one camera."""
    scale = 2 if len(planes) == PLANES else 1
    layout = Nv12.packed(scale * planes.shape[2], scale * planes.shape[1])
    pixels = np.zeros(layout.used_bytes, np.uint8)
    luma, chroma = layout.planes(pixels)
    for plane, (row, column) in zip(planes, LUMA_PHASES, strict=False):
        luma[row::scale, column::scale] = plane
    for column, plane in enumerate(planes[len(LUMA_PHASES) :]):
        chroma[:, column::2] = plane
    return Image(pixels, layout)
