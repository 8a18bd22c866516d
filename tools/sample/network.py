"""The network, and its few outputs: a cubic road, six lines on it, and a lead."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from modeld.devtools.demo.scene import CAMERA_HEIGHT_M

LAYERS = ((12, 1), (16, 2), (32, 2), (48, 2), (48, 1), (64, 2), (64, 1), (96, 2))  # channels, stride
FLAT, HIDDEN = 96 * 4 * 8, 256

# The code that the network predicts. Every head is a linear function of it.
OFFSETS, HEIGHTS, BEND, SLOPE = slice(0, 6), slice(6, 12), slice(12, 15), 15
LOGITS, LEAD_LOG_X, LEAD_Y, IN_ORDER, CODE = slice(16, 21), 21, 22, 23, 24
USUAL_OFFSETS_M = np.array([-5.4, -1.8, 1.8, 5.4, -8.0, 8.0])
USUAL_LEAD_M = 25.0
LOGIT_GAIN = 4.0
REACH_M = 40.0
"""The bend's terms and the slope are in metres at this distance."""
_BEND_GAINS = np.array([1.0, 0.5, 0.05])


def line_basis(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A matrix and a bias that give (6 lines, distances, y and z) from the code."""
    weights, bias = np.zeros((CODE, 6, len(x), 2)), np.zeros((6, len(x), 2))
    weights[OFFSETS, :, :, 0] = np.diag([1.0, 0.5, 0.5, 1.0, 2.0, 2.0])[:, :, None]
    weights[HEIGHTS, :, :, 1] = 0.1 * np.eye(6)[:, :, None]
    weights[BEND, :, :, 0] = (_BEND_GAINS[:, None] * (x / REACH_M) ** np.arange(1, 4)[:, None])[:, None]
    weights[SLOPE, :, :, 1] = x / REACH_M
    bias[..., 0], bias[..., 1] = USUAL_OFFSETS_M[:, None], CAMERA_HEIGHT_M
    return weights, bias


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.Sequential(
            *(
                nn.Sequential(nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU())
                for (before, _), (after, stride) in pairwise(LAYERS)
            )
        )
        self.dense = nn.ModuleList([nn.Linear(FLAT, HIDDEN), nn.Linear(HIDDEN, HIDDEN), nn.Linear(HIDDEN, CODE)])

    def forward(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, torch.bfloat16):
            x = self.blocks((images.contiguous(memory_format=torch.channels_last).half() - 127.5) / 63.75)
        x = self.dense[0](x.float().flatten(1)).relu()
        return self.dense[2](x + self.dense[1](x).relu())
