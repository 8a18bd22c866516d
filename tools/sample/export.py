"""Writes the trained network as an ONNX file with the stateful family's interface."""

from collections.abc import Mapping

import numpy as np
import onnx

from modeld.core.decode import T_IDXS, X_IDXS
from modeld.devtools.demo.scene import CAMERA_HEIGHT_M, SPEED_MPS
from modeld.devtools.standin.builder import OUTPUT_SIZE, SLICES, BodyInputs, Builder, stateful_model
from tools.sample import network as n

DESCRIPTION = "a teaching model, trained only on rendered roads"
_BATCH_NORM_EPSILON = 1e-5
_LEAD_X = n.CODE  # appended to the code, in metres
_NEVER = -8.0  # a logit

Weights = Mapping[str, np.ndarray]


def export(weights: Weights, seed: int) -> onnx.ModelProto:
    def body(b: Builder, inputs: BodyInputs) -> str:
        x = b.op("Concat", b.slice(inputs.images, 1, 6, 12), b.slice(inputs.images, 1, 18), axis=1)  # the newest frames
        for layer, (_, stride) in enumerate(n.LAYERS[1:]):
            norm = {
                name: weights[f"blocks.{layer}.1.{name}"] for name in ("weight", "bias", "running_mean", "running_var")
            }
            scale = norm["weight"] / np.sqrt(norm["running_var"] + _BATCH_NORM_EPSILON)
            kernel, bias = (
                weights[f"blocks.{layer}.0.weight"] * scale[:, None, None, None],
                norm["bias"] - norm["running_mean"] * scale,
            )
            x = b.op("Relu", b.op("Conv", x, b.constant(kernel), b.constant(bias), strides=[stride] * 2, pads=[1] * 4))

        def dense(layer: int, x: str) -> str:
            return b.op(
                "Gemm", x, *(b.constant(weights[f"dense.{layer}.{name}"]) for name in ("weight", "bias")), transB=1
            )

        x = b.op("Relu", dense(0, b.reshape(x, 1, n.FLAT)))
        code = dense(2, b.op("Add", x, b.op("Relu", dense(1, x))))
        lead_x = b.op(
            "Exp", b.op("Clip", b.slice(code, 1, n.LEAD_LOG_X, n.LEAD_LOG_X + 1), b.constant(-2), b.constant(2))
        )
        return b.op("Gemm", b.op("Concat", code, lead_x, axis=1), *map(b.constant, _heads()))

    return stateful_model(body, seed, DESCRIPTION)


def _heads() -> tuple[np.ndarray, np.ndarray]:
    """The matrix and bias that spread the code over the real heads. What is not set here is a constant zero."""
    table = np.zeros((n.CODE + 2, OUTPUT_SIZE))  # the code, the lead's distance, the bias

    def head(name: str, *shape: int) -> np.ndarray:
        return table[:, SLICES[name]].reshape(len(table), *shape)

    def lines(x: np.ndarray) -> np.ndarray:
        weights, bias = n.line_basis(x)
        return np.concatenate([weights, 0 * bias[None], bias[None]])

    for name, which, count in (("lane_lines", slice(0, 4), 4), ("road_edges", slice(4, 6), 2)):
        head(name, 2, count, 33, 2)[:, 0] = lines(X_IDXS)[:, which]
        head(name, 2, count, 33, 2)[-1, 1] = np.log(0.1 + X_IDXS / 100)[:, None]
    head("lane_lines_prob", 4, 2)[n.LOGITS][:4, :, 1] = n.LOGIT_GAIN * np.eye(4)

    def path(x: np.ndarray) -> np.ndarray:
        """From the camera to the middle of the lane, at the camera's height."""
        middle, start = (lines(at)[:, 1:3].mean(axis=1) for at in (x, 0 * x))
        middle[..., 0] -= start[..., 0] * np.exp(-((x / 25) ** 2))
        middle[-1, :, 1] -= CAMERA_HEIGHT_M
        return middle

    x, plan = SPEED_MPS * T_IDXS, head("plan", 2, 33, 15)[:, 0]
    before, at, after = (path(x + step) for step in (-0.5, 0, 0.5))
    slope, curvature = (after - before)[..., 0], 4 * (after - 2 * at + before)[..., 0]
    plan[-1, :, 0], plan[-1, :, 3], plan[:, :, 1:3] = x, SPEED_MPS, at
    plan[:, :, 4], plan[:, :, 7] = SPEED_MPS * slope, SPEED_MPS**2 * curvature
    plan[:, :, 11], plan[:, :, 14] = slope, SPEED_MPS * curvature

    lead = head("lead", 2, 3, 6, 4)[:, 0]
    lead[_LEAD_X, ..., 0], lead[n.LEAD_Y, ..., 1] = n.USUAL_LEAD_M, 1
    lead[-1, ..., 0], lead[-1, ..., 2] = SPEED_MPS * 2 * np.arange(6), SPEED_MPS
    head("lead_prob", 3)[n.LOGITS.stop - 1] = n.LOGIT_GAIN

    pose = head("pose", 2, 6)
    pose[-1, 0, 0], pose[-1, 1] = SPEED_MPS, np.log(0.05)
    pose[n.BEND.start, 0, 1] = pose[n.SLOPE, 0, 2] = SPEED_MPS / n.REACH_M
    pose[:, 0, 5] = SPEED_MPS * (lines(np.array([-1.0, 0, 1]))[:, 1, :, 0] @ [1, -2, 1])
    head("road_transform", 2, 6)[-1, 0, 2] = CAMERA_HEIGHT_M
    head("meta", 55)[-1, 1:], head("meta", 55)[n.IN_ORDER, 0] = _NEVER, n.LOGIT_GAIN
    head("desire_state", 8)[-1, 1:] = head("desire_pred", 4, 8)[-1, :, 1:] = _NEVER
    return table[:-1], table[-1]
