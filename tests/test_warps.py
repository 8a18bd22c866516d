"""The warps on their own, and on another device than the network."""

import re

import numpy as np
import pytest

from modeld.core.nv12 import Nv12
from modeld.core.warp import ROAD_VIEW, View, Warp, as_frame
from modeld.engines.devices import Target
from modeld.engines.factory import open_warp
from modeld.warps import ModeldError, compile_warp, warp_matrix
from tests.engines.test_conformance import sha256
from tests.support.data import ROOT, golden
from tests.support.frames import pattern_image

PLACES = [("auto", "cpu"), ("tinygrad", "cpu"), pytest.param("tinygrad", "cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize(("engine", "device"), PLACES)
def test_golden_warps(home, engine, device):
    warps = {kind: compile_warp(kind, device=device, engine=engine) for kind in ("road", "driver")}
    cases = [case for case in golden("warp_pixels")["cases"] if case["exact"]]
    assert {(case["layout"], case["border_fill"]) for case in cases} == {("yuv6", None), ("luma", 16), ("luma", None)}
    for case in cases:
        layout = Nv12.padded(case["width"], case["height"])
        image = pattern_image(layout, case["s"], layout.device_bytes)
        if case["layout"] == "luma" and case["border_fill"] is None:
            target = Target("onnxruntime" if engine == "auto" else engine, device.upper())
            result = open_warp(View(960, 1440, luma_only=True), target, home)(image, np.float32(case["matrix"]))[0]
        else:
            warp, padding = warps["driver" if case["layout"] == "luma" else "road"], (layout.stride, layout.uv_offset)
            result = warp(
                image.pixels.tobytes(),
                layout.width,
                layout.height,
                case["matrix"],
                stride=padding[0],
                uv_offset=padding[1],
            )
        assert (list(result.shape), sha256(result)) == (case["shape"], case["sha256"]), case["name"]


@pytest.mark.parametrize("view", [ROAD_VIEW, View(5, 7), View(960, 1440, luma_only=True, border=16)])
def test_warped_planes_pass_through_a_second_warp_unchanged(view):
    planes = np.random.default_rng(0).integers(0, 256, view.shape[1:], np.uint8)
    np.testing.assert_array_equal(Warp(view)(as_frame(planes), np.eye(3, dtype=np.float32)), planes)


def test_the_documented_example():
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/models.md").read_text(), re.DOTALL)
    exec(example, names := {})
    assert names["planes"].shape == (6, 128, 256)


def test_mistakes_are_named():
    warp, matrix = compile_warp("driver", device="cpu"), warp_matrix("driver", 1928, 1208, 567)
    assert matrix.tolist() == golden("warp_matrices")["driver_monitoring"][0]["matrix"]
    for call, message in (
        (lambda: warp(bytes(100), 64, 48, matrix), "needs 4608 bytes"),
        (lambda: warp(bytes(4608), 64, 48, matrix[:2]), "must be 3x3"),
        (lambda: compile_warp("cabin"), "road or driver"),
    ):
        with pytest.raises(ModeldError, match=message):
            call()
