"""Pictures and steps to drive an engine with."""

import numpy as np

from modeld.core.geometry import AR_OX, NARROW_MODEL_FRAME, WIDE_MODEL_FRAME, warp_matrix
from modeld.core.inputs import StepInputs
from modeld.core.nv12 import Image, Nv12

SMALL_CAMERAS = ((482, 302), (336, 190))
"""What builds are validated on, unless the tests run with `--long`."""


def pattern_image(layout, s, size=None):
    """The golden vectors' frame: every pixel differs from its neighbours, and padding is 255."""
    pixels = np.full(size or layout.used_bytes, 255, np.uint8)
    luma, chroma = layout.planes(pixels)
    y, x = np.indices(luma.shape)
    luma[:] = (37 * x + 101 * y + x * y // 7 + s) % 251
    y, x = np.indices((layout.height // 2, layout.width // 2))
    chroma[:, 0::2] = (53 * x + 29 * y + x * y // 5 + 3 * s) % 241
    chroma[:, 1::2] = (17 * x + 71 * y + x * y // 3 + 5 * s) % 239
    return Image(pixels, layout)


def scene_image(layout, seed):
    """Smooth waves, so that a pixel sampled on the other side of a rounding tie hardly differs."""
    random, pixels = np.random.default_rng(seed), np.full(layout.used_bytes, 255, np.uint8)
    for plane in layout.planes(pixels):
        rows, columns = (np.sin(np.linspace(0, random.uniform(5, 40), n) + random.uniform(0, 7)) for n in plane.shape)
        plane[:] = random.uniform(90, 160) + random.uniform(30, 90) * np.outer(rows, columns)
    return Image(pixels, layout)


def steps(count, layout=None):
    """Changing images, desires, calibration and side of the road."""
    layout = layout or Nv12.padded(964, 604)
    narrow, wide = (camera.scaled(layout.width, layout.height) for camera in (AR_OX.narrow, AR_OX.wide))
    for step in range(count):
        inputs, rpy = StepInputs(), (0.0, 0.002 * (step // 25), -0.01)
        inputs.warps[:] = warp_matrix(narrow, NARROW_MODEL_FRAME, rpy), warp_matrix(wide, WIDE_MODEL_FRAME, rpy)
        inputs.desire[1 + step % 7] = step % 11 == 3
        inputs.traffic_convention[step // 70 % 2] = 1
        inputs.action_t[:] = 0.275, 0.525
        yield scene_image(layout, 2 * step), scene_image(layout, 2 * step + 1), inputs
