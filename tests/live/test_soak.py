"""An hour's drive, as fast as the daemon takes it."""

import pytest

from modeld.core.behaviour import STEP_NS
from modeld.core.geometry import Stream
from modeld.core.nv12 import Nv12
from tests.support.drive import descriptors, resident_mb
from tests.support.processes import children, title
from tests.support.stage import Camera, Car
from tests.support.status import free_port

LAYOUTS = dict.fromkeys((Stream.NARROW, Stream.WIDE), Nv12.padded(64, 40))
WARM_UP_FRAMES = 300


@pytest.mark.timeout(1500)
def test_no_process_grows_or_leaks_a_descriptor(start, bus, sockets, tmp_path, long):
    helpers = {"MODELD_SPARE_WORKER": long, "MODELD_MANAGER": long, "MODELD_METRICS_PORT": free_port() if long else ""}
    daemon, consumer = start(MODELD_HOME=tmp_path, **helpers)
    car, frames, warm_up = Car(sockets), 72_000 if long else 600, WARM_UP_FRAMES * (10 if long else 1)

    def usage():
        return {(title(pid), pid): (resident_mb(pid), descriptors(pid)) for pid in (daemon.pid, *children(daemon.pid))}

    with Camera(bus, LAYOUTS) as camera:
        camera.await_daemon()
        for frame_id in range(1, warm_up + frames + 1):
            if frame_id == warm_up:
                before = usage()
            car.send("carState", {"vEgo": 20 + frame_id % 7, "leftBlinker": frame_id % 400 < 100})
            car.send("carControl", {"latActive": True})
            if frame_id % 5 == 1:
                car.send("liveCalibration", {"rpyCalib": [0, 1e-5 * (frame_id // 100 % 50), 0]})
            for stream in LAYOUTS:
                camera.server.next_image(stream).pixels[:64] = frame_id % 251
                camera.server.announce(stream, frame_id, frame_id * STEP_NS, frame_id * STEP_NS)
            event, *_ = map(consumer.event, consumer.subscribers)
            assert event.modelV2.frameId == frame_id
            assert event.valid or frame_id < warm_up
        after = usage()

    print(*(f"{name}: {before[name]} to {after[name]} (MB, descriptors)" for name in before), sep="\n")
    assert after.keys() == before.keys()
    for name, (megabytes, opened) in after.items():
        assert megabytes - before[name][0] < 5, name
        assert opened <= before[name][1], name
    assert after["modeld", daemon.pid][0] < 150
    assert daemon.stop().errors == []
