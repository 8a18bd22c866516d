"""The demo's drive as ticks, and a model's error against its ground truth."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from modeld.core.behaviour import STEP_NS
from modeld.core.geometry import Pinhole, Rpy, Stream
from modeld.core.nv12 import Image
from modeld.demo.render import render
from modeld.demo.scene import ABSENT_M, SPEED_MPS, Scene
from modeld.engines.processes import process_pool
from modeld.replay.stamps import Stamp
from modeld.replay.ticks import Logged, Shot, Tick

NAME = "rendered-road"
CAMERAS = {Stream.NARROW: Pinhole.centred(768, 432, 860), Stream.WIDE: Pinhole.centred(448, 280, 230)}
MOUNTING: Rpy = (0.0, 0.04, -0.03)
"""Far enough from level that a wrong use of the calibration shows."""
SCORED_DISTANCES_M = np.arange(0, 41, 5)


def _film(scene: Scene) -> list[Image]:
    return [render(scene, camera, MOUNTING) for camera in CAMERAS.values()]


def road_ticks(scenes: Sequence[Scene]) -> Iterator[Tick]:
    """Frame ids count the scenes from 0. They are rendered on every core."""
    cameras = [
        {
            "stream": int(stream),
            "width": camera.width,
            "height": camera.height,
            "focalX": camera.fx,
            "focalY": camera.fy,
        }
        for stream, camera in CAMERAS.items()
    ]
    car: dict[str, dict[str, Any]] = {
        "liveCalibration": {"rpyCalib": list(MOUNTING), "calStatus": "calibrated"},
        "modeldOptics": {"cameras": cameras},
        "carState": {"vEgo": SPEED_MPS},
    }
    with process_pool("modeld.renderer") as pool:
        for frame_id, images in enumerate(pool.map(_film, scenes)):
            stamp = Stamp.ending(frame_id, (frame_id + 1) * STEP_NS)
            events = [Logged.made(stamp.sof_ns, *message) for message in car.items()] if frame_id % 5 == 0 else []
            yield Tick(
                NAME,
                events,
                tuple(Shot.of(stream, stamp, image) for stream, image in zip(CAMERAS, images, strict=True)),
            )


def lane_error_m(model: Any, scene: Scene) -> float:
    """The largest sideways error of the ego lane's two lines, out to 40 m."""
    x, lines = SCORED_DISTANCES_M, (model.laneLines[1], model.laneLines[2])
    seen = [np.interp(x, list(line.x), list(line.y)) for line in lines]
    return float(abs(np.subtract(seen, [scene.line(side) + scene.bend(x) for side in (0, 1)])).max())


def lead_error(model: Any, scene: Scene) -> float | None:
    """The error of the lead's distance, as a share of it. None where there is no lead."""
    distance_m = float(scene.cars[0].distance)
    return abs(model.leadsV3[0].x[0] - distance_m) / distance_m if distance_m < ABSENT_M else None
