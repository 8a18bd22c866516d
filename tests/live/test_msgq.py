"""The daemon on msgq, between comma's own camera server and sockets."""

import json
import os
import time
from pathlib import Path

import numpy as np
import pytest

from modeld.bus.sockets import Sockets
from modeld.core.behaviour import STEP_NS
from modeld.core.geometry import Stream
from modeld.core.inputs import VehicleState
from modeld.core.nv12 import Nv12
from modeld_msgs import Bus, decode, encode
from tests.live.test_daemon import expected_plans
from tests.support.comma import Peer
from tests.support.fake_loop import eventually
from tests.support.frames import scene_image
from tests.support.processes import TIMEOUT_S, child_named
from tests.support.recordings import write_segment
from tests.support.stage import TIMEOUT_MS

LAYOUT = Nv12.padded(482, 302)


class Camerad(Peer):
    def __init__(self, queues, streams=(Stream.NARROW, Stream.WIDE)):
        super().__init__()
        self.layouts, self._file = dict.fromkeys(streams, LAYOUT), queues / "frame"
        self.do("server = VisionIpcServer('camerad')")
        sizes = LAYOUT.width, LAYOUT.height, LAYOUT.used_bytes, LAYOUT.stride, LAYOUT.uv_offset
        for stream in streams:
            self.do(f"server.create_buffers_with_sizes({stream}, 18, *{sizes})")
        self.do("server.start_listener()")

    def image(self, stream, frame_id):
        return scene_image(LAYOUT, 3 * frame_id + stream)

    def send(self, frame_id):
        for stream in self.layouts:
            self._file.write_bytes(self.image(stream, frame_id).pixels)
            time_ns = frame_id * STEP_NS
            self.do(f"server.send({stream}, open('{self._file}', 'rb').read(), {frame_id}, {time_ns}, {time_ns})")


def await_readers(*files):
    end_s = time.monotonic() + TIMEOUT_S
    while not all(any(file.read_bytes()[:8]) for file in files):  # msgq has no way to be told of one
        assert time.monotonic() < end_s
        time.sleep(0.02)


def listen(peer, service, ring_bytes):
    peer.do(f"{service} = msgq.sub_sock('{service}', timeout={TIMEOUT_MS}, segment_size={ring_bytes})")
    return lambda: decode(peer.ask(f"{service}.receive()"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_in_stock_modelds_place(modeld, queues, standin, device):
    with Peer() as stack:
        stack.do("calibration = msgq.pub_sock('extrinsicsCalibration', 256_000)")
        flags = "--model", standin(), "--device", device, "--transport", "msgq"
        daemon = modeld.start("run", *flags, MODELD_RENAMED_SERVICES=True).expect("ready: ")
        stack.do(f"calibration.send({encode('liveCalibration', {'rpyCalib': [0, 0.03125, 0]})})")
        model = listen(stack, "modelV2", 10 << 20)

        for _ in ("the first camerad", "and the next"):
            with Camerad(queues) as camera:
                daemon.expect("cameras: narrow 482x302, wide 482x302")
                await_readers(queues / "visionipc_camerad_0", queues / "visionipc_camerad_2")
                events = [camera.send(frame_id) or model() for frame_id in range(1, 7)]
                worker = child_named(daemon.pid, "modeld.worker")
                assert Path(f"/proc/{worker}/maps").read_text().count("visionbuf") == 36  # its very memory
                expected = list(
                    expected_plans(standin(), camera, range(1, 7), VehicleState(calibration=(0, 0.03125, 0)))
                )
            assert [event.modelV2.frameId for event in events] == list(range(1, 7))
            error = np.linalg.norm(np.subtract([event.modelV2.position.x for event in events], expected))
            assert error < (1e-5 if device == "cpu" else 0.02) * np.linalg.norm(expected)

        # msgq does not wake a reader that came before the publisher. These bytes are the ring's write pointer.
        eventually(lambda: (ring := queues / "modelManagerSP").exists() and any(ring.read_bytes()[8:16]))
        assert listen(stack, "modelManagerSP", 10 << 20)().modelManagerSP.availableBundles
        assert f"process {daemon.pid} already publishes modelV2" in modeld.refuses("run", *flags, code=1)
        stack.do("stock = msgq.pub_sock('modeldStatus', 256_000)")
        assert "has taken over modeldStatus" in daemon.wait(1).errors[0]
    assert "copied" not in daemon.log


def test_feed_and_driver_monitoring(modeld, queues, standin, layout, tmp_path):
    segment = write_segment(tmp_path / "route--0", range(20), videos=["fcamera.hevc", "dcamera.hevc"])
    flags = "--model", standin(), "--driver-model", layout("driver"), "--device", "cpu"
    daemon = modeld.start("run", *flags, MODELD_TRANSPORT="msgq", MODELD_MANAGER=False).expect("monitoring the driver")
    feed = modeld.start("feed", segment, "--driver", "--loop", "--transport", "msgq")
    with Sockets(Bus(transport="msgq")) as sockets:
        for service in ("modelV2", "driverStateV2"):
            subscriber, valid = sockets.subscriber(service), False
            while not valid:
                assert subscriber.poll(TIMEOUT_MS)
                valid = decode(subscriber.recv()).valid
    feed.expect("played 20 frames").expect("played 20 frames")
    assert not daemon.stop().errors


def test_commands_that_listen_leave_no_file_and_doctor_sees_another_publisher(modeld, queues):
    def doctor():
        report = modeld.start("doctor", "--json", "--model", "sample", "--transport", "msgq").wait(1).output
        return next(found for found in json.loads(report) if found["check"] == "ports")

    before = set(Path("/dev/shm").glob(f"*{os.environ['OPENPILOT_PREFIX']}*/*"))
    assert "no daemon answers on msgq under" in modeld.refuses(
        "status", "--transport", "msgq", "--timeout", 0.1, code=1
    )
    assert doctor()["verdict"] == "ok"
    assert set(Path("/dev/shm").glob(f"*{os.environ['OPENPILOT_PREFIX']}*/*")) == before
    with Sockets(Bus(transport="msgq")) as sockets:
        sockets.publisher("modelV2")
        assert "publishes modelV2 on msgq" in doctor()["detail"]
