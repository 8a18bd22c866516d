"""Writes an overlay as an MP4 that any player opens."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import av
import numpy as np

from modeld.core.behaviour import STEP_S
from modeld.core.warp import CameraIntrinsics
from modeld.replay.lockstep import Moment
from modeld.replay.overlay import Overlay
from modeld.util.files import replacing


@contextmanager
def video_writer(
    path: Path, first: Moment, intrinsics: CameraIntrinsics
) -> Iterator[Callable[[Moment, Any | None, str], None]]:
    """Takes each moment with the `modelV2` to draw and a caption. The file appears only once it is complete."""
    overlay = Overlay(first.tick.pair.main.layout, intrinsics)
    with replacing(path) as staged, av.open(f"file:{staged}", "w", "mp4", options={"movflags": "faststart"}) as output:
        stream = output.add_stream("libx264", round(1 / STEP_S), {"preset": "veryfast", "crf": "22"})
        stream.width, stream.height = overlay.size

        def write(moment: Moment, model: Any | None, caption: str) -> None:
            picture = np.asarray(overlay.draw(moment, model, caption))
            output.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))

        yield write
        output.mux(stream.encode(None))
