"""What every engine must do, seen through models that echo their inputs."""

import hashlib

import numpy as np
import pytest

from modeld.core.inputs import StepInputs
from modeld.core.nv12 import Image, Nv12
from modeld.core.warp import LUMA_PHASES, Warp
from modeld.engines.factory import warm_up
from modeld.models.families import Port
from modeld.models.reader import read_contract
from tests.support.data import by_name, golden
from tests.support.echo import echo_model, image_echo, whole
from tests.support.frames import pattern_image, steps


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    return image_echo(tmp_path_factory.mktemp("echo") / "images.onnx")


def warped(engine, narrow, wide, matrices):
    inputs = StepInputs()
    inputs.warps[:] = matrices
    return engine.step(narrow, wide, inputs)[2054:-1].astype(np.uint8).reshape(2, 6, 128, 256)


def near_ties(matrix):
    def plane(matrix, rows, columns):
        y, x = np.indices((rows, columns))
        a, b, c = np.tensordot(matrix.astype(np.float64), [x, y, np.ones_like(x)], 1)
        return (abs(a / c % 1 - 0.5) < 0.002) | (abs(b / c % 1 - 0.5) < 0.002)

    luma, chroma = plane(matrix, 256, 512), plane(matrix * np.float32([[1, 1, 0.5], [1, 1, 0.5], [2, 2, 1]]), 128, 256)
    return np.stack([*(luma[row::2, column::2] for row, column in LUMA_PHASES), chroma, chroma])


def sha256(array):
    return hashlib.sha256(np.ascontiguousarray(array)).hexdigest()


def test_golden_warps(engine_for, target, echo):
    engine = engine_for(echo, target)
    for case in (case for case in golden("warp_pixels")["cases"] if case["layout"] == "yuv6"):
        layout, matrix = Nv12.padded(case["width"], case["height"]), np.float32(case["matrix"])
        image = pattern_image(layout, case["s"], layout.device_bytes)
        assert sha256(image.pixels) == case["frame_sha256"]
        for result in warped(engine, image, Image(image.pixels.copy(), layout), [matrix, matrix]):
            assert [result[tuple(sample[:3])] for sample in case["samples"]] == [
                sample[3] for sample in case["samples"]
            ]
            if case["exact"]:
                assert sha256(result) == case["sha256"], case["name"]
            else:
                assert sha256(np.where(near_ties(matrix), 0, result)) == case["masked_sha256"], case["name"]


def test_the_cameras_may_differ_in_size_and_stride(engine_for, target, echo):
    images = pattern_image(Nv12(38, 22, 41, 1001), 1), pattern_image(Nv12.packed(4096, 2160), 2)
    matrices = np.float32([[[0.125, 0, -9], [0, 0.125, -3], [0, 0, 1]], [[9, 0, -5], [0, 9, -5], [0, 0, 1]]])
    result = warped(engine_for(echo, target), *images, matrices)
    assert result.max() < 255  # no padding
    np.testing.assert_array_equal(result, [Warp(128, 256)(*camera) for camera in zip(images, matrices, strict=True)])


@pytest.mark.parametrize("value", [0, np.nan, np.inf, -1e30])
def test_a_degenerate_matrix_stays_inside_the_frame(engine_for, target, echo, value):
    image = pattern_image(Nv12.padded(64, 48), 0)
    assert warped(engine_for(echo, target), image, image, np.full((2, 3, 3), value)).max() < 255


def test_any_state_is_carried_and_reset(engine_for, target, echo):
    engine, step = engine_for(echo, target), next(steps(1))
    assert [engine.step(*step)[-1] for _ in range(4)] == [0, 1, 2, 3]
    engine.reset()
    assert engine.step(*step)[-1] == 0


@by_name([case for case in golden("history")["cases"] if case["kind"] == "single"])
def test_golden_history(engine_for, target, tmp_path, case):
    inputs = {
        "img": Port((1, 12, 4, 8), "uint8"),
        "big_img": Port((1, 12, 4, 8), "uint8"),
        "desire_pulse": Port((1, case["desire_rows"], 8), "float16"),
        "features_buffer": Port((1, case["feature_rows"], 2), "float16"),
    }

    def heads(b):
        newest_pixels = b.slice(b.reshape(b.cast("img", "float32"), 1, -1), 1, -2)
        return {"hidden_state": (newest_pixels, 2)} | {name: whole(b, inputs, name) for name in inputs}

    model = echo_model(tmp_path / "echo.onnx", inputs, heads)
    engine, at, layout = engine_for(model, target), read_contract(model).heads, Nv12.packed(16, 8)
    checks, desires = {check["step"]: check for check in case["checks"]}, golden("history")["desire"]
    for step, desire in enumerate(desires):
        given = StepInputs()
        given.desire[desire] = desire not in (0, desires[step - 1] if step else 0)
        # Each frame is filled with its step's number plus one, and so are its features.
        frames = (Image(np.full(layout.used_bytes, step + first, np.uint8), layout) for first in (1, 101))
        output = engine.step(*frames, given)
        if check := checks.get(step):
            assert (np.add(check["image_from"], 1) == output[at["img"]].reshape(2, -1).T).all()
            assert (
                [t + 101 if t >= 0 else 0 for t in check["image_from"]] == output[at["big_img"]].reshape(2, -1).T
            ).all()
            assert (np.add(check["features_from"], 1) == output[at["features_buffer"]].reshape(-1, 2).T).all()
            assert np.argwhere(output[at["desire_pulse"]].reshape(-1, 8)).tolist() == check["desire_ones"]


@pytest.mark.parametrize("stateful", [True, False])
def test_warm_up_leaves_no_trace(engine_for, target, standin, stateful):
    cold, warm = (engine_for(standin(stateful=stateful), target) for _ in range(2))
    warm_up(warm)
    for step in steps(6):
        np.testing.assert_array_equal(warm.step(*step), cold.step(*step))
