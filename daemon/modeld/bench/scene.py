"""The frames that every contender is timed on."""

import functools

import numpy as np

from modeld.core.arrays import Bytes
from modeld.core.geometry import Stream
from modeld.core.nv12 import Nv12

LAYOUT = Nv12.padded(1928, 1208)
STREAMS = (Stream.NARROW, Stream.WIDE)

_SHIFT = 4099  # bytes for each frame: a prime, so that the picture moves both ways


@functools.cache
def _scene() -> Bytes:
    return np.random.default_rng(0).integers(16, 236, 2 * LAYOUT.used_bytes // 64, np.uint8).repeat(64)


def paint(pixels: Bytes, stream: Stream, picture: int) -> None:
    start = (picture * _SHIFT + stream * LAYOUT.used_bytes // 3) % LAYOUT.used_bytes
    pixels[: LAYOUT.used_bytes] = _scene()[start:][: LAYOUT.used_bytes]
