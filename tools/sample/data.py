"""Batches of what the network would be given for random roads, with what it should answer."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from modeld.core.geometry import NARROW_MODEL_FRAME, WIDE_MODEL_FRAME, Pinhole, Rpy, projection, rotation, warp_matrix
from modeld.core.warp import LUMA_PHASES
from modeld.devtools.demo.render import shade
from modeld.devtools.demo.scene import CAMERA_HEIGHT_M, Scene, map_numbers, random_scenes

DISTANCES_M = (0.0, 10.0, 20.0, 30.0, 40.0, 60.0, 90.0)
_UNPAINTED = 0.04


class Batch(NamedTuple):
    images: Tensor
    """(n, 12, 128, 256) bytes: the narrow view, then the wide one."""
    lines: Tensor
    """(n, 4 lane lines and 2 road edges, distances, y and z)."""
    present: Tensor
    """(n, 4 lane lines and the lead)."""
    lead: Tensor
    """(n, x and y)."""
    direction: Tensor
    """(n, y and z) of the direction of travel."""


class Roads(Dataset):
    """Each item is the numbers of `size` random roads: the arguments of `render`, then the rest of a `Batch`."""

    def __init__(self, seed: int, items: int, size: int) -> None:
        self._seed, self._items, self._size = seed, items, size

    def __len__(self) -> int:
        return self._items

    def __getitem__(self, item: int) -> list[np.ndarray]:
        random = np.random.default_rng((self._seed, item))
        scenes, setups = random_scenes(random, self._size), [_random_setup(random) for _ in range(self._size)]
        scenes = replace(scenes, line_contrast=scenes.line_contrast * (random.random(self._size) > _UNPAINTED))
        numbers: list[np.ndarray] = []
        map_numbers(scenes, lambda number: numbers.append(np.broadcast_to(number, self._size).repeat(2)))  # two views
        views = zip(*(view for setup in setups for view in setup.views), strict=True)
        answers = _answers(scenes, np.array([setup.error for setup in setups]))
        return [np.array(part, np.float32) for part in (numbers, *views, *answers)]


class _CameraSetup(NamedTuple):
    views: list[tuple[np.ndarray, np.ndarray, tuple[float, float, float]]]
    """For each view: the warp matrix, the matrix from a pixel to its ray, and the camera's size and focal length."""
    error: np.ndarray
    """From the true direction of travel to the one that the calibration claims."""


def _random_setup(random: np.random.Generator) -> _CameraSetup:
    def camera(low_fov_deg: float, high_fov_deg: float) -> Pinhole:
        width = int(np.exp(random.uniform(np.log(480), np.log(1928))))
        focal = width / 2 / np.tan(np.radians(random.uniform(low_fov_deg, high_fov_deg)) / 2)
        return Pinhole.centred(width, int(width * random.uniform(0.55, 0.75)), focal)

    mounted: Rpy = (0.0, random.uniform(-0.06, 0.08), random.uniform(-0.06, 0.06))
    # Half of the cameras are calibrated. The others are dashcams that nobody has measured.
    spread = 0.1 if random.random() < 0.5 else 1.0
    roll, pitch, yaw = np.add(mounted, spread * random.uniform(-1, 1, 3) * (0.025, 0.075, 0.05))
    claimed: Rpy = (roll, pitch, yaw)
    narrow, wide = (camera(38, 90),) * 2 if random.random() < 0.45 else (camera(38, 60), camera(75, 120))
    views = [
        (
            warp_matrix(seen, frame, claimed),
            np.linalg.inv(projection(seen, mounted)),
            (seen.width, seen.height, seen.fx),
        )
        for seen, frame in ((narrow, NARROW_MODEL_FRAME), (wide, WIDE_MODEL_FRAME))
    ]
    return _CameraSetup(views, rotation(claimed).T @ rotation(mounted))


def render(numbers: Tensor, warps: Tensor, rays: Tensor, cameras: Tensor) -> Tensor:
    """Shades only the camera pixels that the warp would take."""

    def apply(matrices: Tensor, x: Tensor, y: Tensor) -> list[Tensor]:
        return [row[:, 0] * x + row[:, 1] * y + row[:, 2] for row in matrices[..., None, None].unbind(1)]

    columns = iter(numbers[..., None, None])
    scenes = map_numbers(Scene(), lambda _: next(columns))
    width, height, focal = cameras[..., None, None].unbind(1)
    a, b, c = apply(warps, torch.arange(512, device=warps.device), torch.arange(256, device=warps.device)[:, None])
    u, v = (torch.minimum((n / c).round().clip(min=0), size - 1) for n, size in ((a, width), (b, height)))
    forward, right, down = apply(rays, u, v)
    luma, *chroma = shade(scenes, right / forward, down / forward, 1 / focal, torch)
    planes = [*(luma[:, row::2, column::2] for row, column in LUMA_PHASES), *(plane[:, ::2, ::2] for plane in chroma)]
    return torch.stack(planes, 1).to(torch.uint8).reshape(-1, 12, 128, 256)


def _answers(scenes: Scene, errors: np.ndarray) -> tuple[np.ndarray, ...]:
    def claimed(x: np.ndarray, y: np.ndarray, z: float) -> np.ndarray:
        return np.einsum("nij,j...n->n...i", errors, np.array(np.broadcast_arrays(x, y, z)))

    x, lead = np.array(DISTANCES_M)[:, None], scenes.cars[0]
    offsets = np.array([*(scenes.line(index) for index in (-1, 0, 1, 2)), *scenes.edges])[:, None]
    painted, near = scenes.line_contrast > 0, lead.distance.clip(max=100)
    return (
        claimed(x, offsets + scenes.bend(x), CAMERA_HEIGHT_M)[..., 1:],
        np.stack(
            [
                *(painted & (lanes > 0) for lanes in (scenes.side_lanes[0], 1, 1, scenes.side_lanes[1])),
                lead.distance < 100,
            ],
            1,
        ),
        claimed(near, scenes.car_right(lead._replace(distance=near)), CAMERA_HEIGHT_M)[:, :2],
        claimed(np.ones(len(errors)), scenes.heading, 0)[:, 1:],
    )
