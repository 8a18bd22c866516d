"""The rendered road as a comma four's recording, so that there is something to replay and compare without a car.

Where a car logs its model's outputs, this log has the road's ground truth.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any

import av
import numpy as np
import zstandard

from modeld.core.behaviour import STEP_NS, STEP_S
from modeld.core.decode import T_IDXS, X_IDXS
from modeld.core.geometry import OS
from modeld.core.nv12 import Image
from modeld.demo.render import render
from modeld.demo.road import MOUNTING, NAME
from modeld.demo.scene import CAMERA_HEIGHT_M, SPEED_MPS, Scene, demo_scene
from modeld.engines.processes import process_pool
from modeld.models.files import replacing
from modeld.replay.log_writer import LOG_NAME, SIGNATURE, check_destination, written_by_us
from modeld.replay.sources import NARROW_VIDEOS, WIDE_VIDEOS
from modeld.replay.stamps import Stamp
from modeld_msgs import encode

SEGMENT = f"{NAME}--0"
_CAMERAS = {NARROW_VIDEOS[0]: OS.narrow.scaled(896, 506), WIDE_VIDEOS[0]: OS.wide.scaled(448, 254)}
"""Scaled down, because rendering them whole takes minutes."""
_ENCODER = {"preset": "ultrafast", "crf": "20", "x265-params": "log-level=none:bframes=0:keyint=20"}


def record(folder: Path, frames: int) -> Iterator[None]:
    """Yields after each frame. It replaces an earlier one, but no other recording."""
    if not ((folder / LOG_NAME).exists() and written_by_us(folder / LOG_NAME)):
        check_destination(folder)
    with ExitStack() as stack:
        films = stack.enter_context(process_pool("modeld.renderer")).map(_film, range(frames))
        log = stack.enter_context(replacing(folder / LOG_NAME))
        videos = []
        for name, camera in _CAMERAS.items():
            staged = stack.enter_context(replacing(folder / name))
            output = stack.enter_context(av.open(f"file:{staged}", "w", "hevc"))
            stream = output.add_stream("libx265", round(1 / STEP_S), _ENCODER, width=camera.width, height=camera.height)
            assert isinstance(stream, av.VideoStream)
            videos.append((output, stream))
        for images in films:
            for (output, stream), image in zip(videos, images, strict=True):
                frame = av.VideoFrame.from_ndarray(image.pixels.reshape(-1, image.layout.width), format="nv12")
                output.mux(stream.encode(frame))
            yield
        for output, stream in videos:
            output.mux(stream.encode(None))
        start = encode("initData", {"version": SIGNATURE + version("modeld")}, time_ns=0)
        log.write_bytes(
            zstandard.compress(start + b"".join(event for number in range(frames) for event in events(number)))
        )


def _film(frame_id: int) -> list[Image]:
    return [render(demo_scene(frame_id * STEP_S), camera, MOUNTING) for camera in _CAMERAS.values()]


def events(frame_id: int) -> Iterator[bytes]:
    scene, stamp = demo_scene(frame_id * STEP_S), Stamp.ending(frame_id, (frame_id + 1) * STEP_NS)
    # The car turns with the road, less what it turns away from the road's direction.
    yaw_rate = SPEED_MPS * scene.curvature - (demo_scene((frame_id + 1) * STEP_S).heading - scene.heading) / STEP_S
    frame = {"frameId": frame_id, "timestampSof": stamp.sof_ns, "timestampEof": stamp.eof_ns}
    messages: dict[str, dict[str, Any]] = {
        "liveCalibration": {"rpyCalib": list(MOUNTING), "calStatus": "calibrated"},
        "carState": {"vEgo": SPEED_MPS},
        "carControl": {"angularVelocity": [0, 0, yaw_rate]},
        "roadCameraState": frame | {"sensor": "os04c10"},
        "roadEncodeIdx": frame | {"segmentId": frame_id},
        "wideRoadEncodeIdx": frame | {"segmentId": frame_id},
        "modelV2": {"frameId": frame_id, **_truth(scene)},
        "cameraOdometry": {"frameId": frame_id, "trans": [SPEED_MPS, 0, 0], "rot": [0, 0, yaw_rate]},
    }
    return (encode(service, fields, time_ns=stamp.eof_ns) for service, fields in messages.items())


def _truth(scene: Scene) -> dict[str, Any]:
    def line(x: Any, y: Any, z: float) -> dict[str, list[float]]:
        return dict(zip("xyz", np.array(np.broadcast_arrays(x, y, z)).tolist(), strict=True))

    ahead, lead = SPEED_MPS * T_IDXS, scene.cars[0]
    return {
        "action": {"desiredCurvature": scene.curvature},
        "position": line(ahead, scene.bend(ahead), 0),
        "velocity": line(np.full(len(ahead), SPEED_MPS), 0, 0),
        "laneLines": [line(X_IDXS, scene.line(at) + scene.bend(X_IDXS), CAMERA_HEIGHT_M) for at in (-1, 0, 1, 2)],
        "laneLineProbs": [1] * 4,
        "leadsV3": [{"prob": 1, "x": [lead.distance], "y": [scene.car_right(lead)]}],
    }
