"""The step's integer inputs: where the frames lie, and where the rings stand.

Because geometry is an input, one compiled JIT serves cameras of every size.
"""

import struct

from modeld.core.nv12 import Nv12

CAMERA_FIELDS = 5
"""For each camera: the frame's first byte, width, height, stride and chroma offset."""
STEP = 2 * CAMERA_FIELDS
COUNT = STEP + 1

_PACKED = struct.Struct(f"={COUNT}q")


def pack_integers(narrow_start: int, narrow: Nv12, wide_start: int, wide: Nv12, step: int) -> bytes:
    return _PACKED.pack(
        *(narrow_start, narrow.width, narrow.height, narrow.stride, narrow.uv_offset),
        *(wide_start, wide.width, wide.height, wide.stride, wide.uv_offset),
        step,
    )
