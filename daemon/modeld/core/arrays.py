"""Names for array types."""

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Indices = NDArray[np.intp]

MAX_FLOAT32 = float(np.finfo(np.float32).max)


def all_finite(values: Floats) -> bool:
    """Searches the bytes, because NumPy's reduction is long code that has left the CPU's caches by each frame."""
    return 0 not in np.isfinite(values).tobytes()
