"""Sessions for tests: on a real engine, or on outputs that the test gives."""

from types import SimpleNamespace

import numpy as np

from modeld.bus.outputs import driver_state
from modeld.core.behaviour import Behaviour
from modeld.core.geometry import Stream
from modeld.core.inputs import StepInputs, VehicleState
from modeld.core.nv12 import Nv12
from modeld.core.pairing import Frame, FramePair
from modeld.core.warp import ROAD_VIEW, CameraIntrinsics
from modeld.engines.base import LocalExecutor
from modeld.engines.ort.engine import OrtEngine
from modeld.models.reader import read_contract
from modeld.session import DriverSession, RoadSession
from modeld_msgs import decode

LAYOUT = Nv12.padded(1928, 1208)


def pair(frame_id=1, extra_id=1, eof_ns=0, layout=LAYOUT):
    return FramePair(Frame(Stream.NARROW, layout, frame_id, 0, eof_ns), Frame(Stream.WIDE, layout, extra_id, 0, eof_ns))


def pair_of(frame_id, *images):
    streams = Stream.NARROW, Stream.WIDE
    frames = [Frame(s, i.layout, frame_id, 0, 0, pixels=i.pixels) for s, i in zip(streams, images, strict=False)]
    return FramePair(frames[0], frames[-1])


class Scripted:
    """An executor whose output is whatever `raw` holds."""

    def __init__(self, raw):
        self.inputs, self.raw, self.resets = StepInputs(), raw, 0

    def submit(self, pair, *, skip):
        pass

    def collect(self):
        return self.raw

    def reset(self):
        self.resets += 1


def _contract(heads, raw, behaviour=None):
    sizes = {"output_size": len(raw), "history_steps": 3}
    return SimpleNamespace(heads=heads, behaviour=behaviour or Behaviour(), view=ROAD_VIEW, big=False, **sizes)


def scripted(heads, raw, behaviour=None, **options):
    return RoadSession(_contract(heads, raw, behaviour), Scripted(raw), CameraIntrinsics(), **options)


def inputs_after(session, frames, vehicle):
    session.submit(frames, vehicle)
    return session.executor.inputs


def scripted_driver(heads, raw):
    return DriverSession(_contract(heads, raw), Scripted(np.float32(raw)))


def driver_message(heads, raw, *, with_raw=False, frame_id=1):
    output = scripted_driver(heads, raw).step(pair(frame_id), VehicleState())
    return output and decode(driver_state(output, 0, 0.0, with_raw=with_raw)).driverStateV2


def outputs_of(model, camera, frame_ids, vehicle, intrinsics=None):
    """What a new engine in this process makes of a test camera's frames."""
    contract = read_contract(model)
    session = RoadSession(
        contract, LocalExecutor(OrtEngine(contract, rewritten=True)), intrinsics or CameraIntrinsics()
    )
    for frame_id in frame_ids:
        images = {stream: camera.image(stream, frame_id) for stream in (min(camera.layouts), max(camera.layouts))}
        frames = [Frame(stream, i.layout, frame_id, 0, 0, pixels=i.pixels) for stream, i in images.items()]
        yield session.step(FramePair(frames[0], frames[-1]), vehicle)
