"""Finds the strides in a table of positions, so that no rule has to know how an exporter writes its reshapes."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Positions = NDArray[np.int32]
"""For each element of a value, where it lies in its buffer."""

Axes = tuple[tuple[int, int], ...]
"""Sizes and strides, the fastest first."""


@dataclass(frozen=True)
class Matrix:
    """Where the elements of a matrix lie. Its rows may run over several axes."""

    start: int
    rows: Axes
    column_stride: int

    def in_vectors(self, width: int) -> bool:
        """Whether every row can be read `width` elements at a time."""
        strides = (self.start, *(stride for _, stride in self.rows))
        return self.column_stride == 1 and not any(stride % width for stride in strides)

    @property
    def expression(self) -> str:
        """In C, from `row` and `column`."""
        terms, inner = [str(self.start), f"column * {self.column_stride}"], 1
        for number, (size, stride) in enumerate(self.rows, 1):
            terms.append(f"row / {inner}{f' % {size}' if number < len(self.rows) else ''} * {stride}")
            inner *= size
        return " + ".join(terms)


def matrix_of(positions: Positions) -> Matrix | None:
    """None if no strides give this two-dimensional table."""
    rows, columns = _axes(positions[:, 0]), _axes(positions[0])
    if rows is None or columns is None or len(columns) > 1 or not _rows_alike(positions):
        return None
    return Matrix(int(positions[0, 0]), rows, columns[0][1] if columns else 0)


def _axes(positions: Positions) -> Axes | None:
    if len(positions) == 1:
        return ()
    stride = int(positions[1] - positions[0])
    size = int(np.argmax(np.diff(positions) != stride) + 1) if np.ptp(np.diff(positions)) else len(positions)
    if stride < 0 or len(positions) % size or not _rows_alike(table := positions.reshape(-1, size)):
        return None
    return None if (outer := _axes(table[:, 0])) is None else ((size, stride), *outer)


def _rows_alike(table: Positions) -> bool:
    return bool((table - table[:, :1] == table[0] - table[0, 0]).all())
