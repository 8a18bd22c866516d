"""docs/faults.md, row by row. One daemon lives through them all."""

import contextlib
import random
import socket
import tempfile
import threading
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from modeld.bus.sockets import Sockets
from modeld.bus.visionipc import PACKET, socket_path
from modeld.core.behaviour import STEP_NS
from modeld.core.geometry import Stream
from modeld.core.nv12 import Nv12
from modeld.live.cameras import Cameras
from modeld_msgs import Bus, encode
from tests.support.processes import Processes
from tests.support.rig import Watcher
from tests.support.stage import BOTH, TIMEOUT_MS, Camera, Car, Handshaking

NARROW, WIDE = Stream.NARROW, Stream.WIDE

pytestmark = pytest.mark.xdist_group("faults")


class Rig(Watcher):
    def __init__(self, daemon, sockets):
        super().__init__(sockets)
        self.daemon, self.bus, self.car, self.camera = daemon, sockets.bus, Car(sockets), contextlib.ExitStack()

    def plug_in(self, layouts=BOTH, buffers=18):
        self.camera.close()
        self.camera = Camera(self.bus, layouts, buffers).await_daemon()

    def frame(self, frame_id, sof_ns, streams=(NARROW, WIDE)):
        for stream in streams:
            self.camera.server.announce(stream, frame_id, sof_ns, sof_ns)

    def sound(self, n):
        self.frame(n, n * STEP_NS)

    def packet(self, *fields, server_id=None):
        self.camera.publishers[NARROW].send(
            PACKET.pack(server_id or self.camera.server._streams[NARROW].server_id, *fields)
        )

    def logged(self, text, send=None):
        self.until(lambda: any(text in line for line in self.daemon.warnings), send or self.sound)

    def descriptors(self):
        """The fewest of several counts, because a handshake holds more for a moment."""
        folder = Path(f"/proc/{self.daemon.pid}/fd")
        return min(self.until(lambda: self.models, self.sound) and len(list(folder.iterdir())) for _ in range(3))

    def recovers(self):
        model = self.until_it_is_well(self.sound)
        assert model.frameId == model.frameIdExtra == model.timestampEof // STEP_NS


@pytest.fixture(scope="module")
def lasting(standin):
    with tempfile.TemporaryDirectory(prefix="bus-") as folder, Processes({"MODELD_BUS": f"ipc://{folder}"}) as modeld:
        daemon = modeld.start("run", "--model", standin(), "--device", "cpu", MODELD_MANAGER=False).expect("ready: ")
        with Handshaking(Bus(f"ipc://{folder}")) as sockets:
            rig = Rig(daemon, sockets)
            rig.plug_in()
            rig.until_it_says("for want of a calibration", rig.sound)
            assert not any(event.valid for event in rig.models)
            rig.logged("until a liveCalibration arrives")
            rig.car.send("liveCalibration", {"rpyCalib": [0, 0, 0]})
            rig.recovers()
            descriptors = rig.descriptors()
            yield rig
            assert rig.descriptors() < descriptors + 18  # not one stream's worth
            rig.camera.close()
        assert not daemon.stop().errors


@pytest.fixture
def rig(lasting):
    yield lasting
    lasting.recovers()


def wide_as(stamp):
    def send(rig, n):
        rig.frame(n, n * STEP_NS, [NARROW])
        rig.frame(*stamp(n), [WIDE])

    return send


def with_sound_frames(harm):
    return lambda rig, n: (harm(rig, n), rig.sound(n))


FAULTS = {
    "announced frame": with_sound_frames(Rig.sound),
    "repeats the frame id 70000": lambda rig, n: rig.frame(70_000, n * STEP_NS),
    "jumped from frame": lambda rig, n: rig.frame(n * 1000, n * STEP_NS),
    "went back from frame": lambda rig, n: rig.frame(n % 8, n * STEP_NS),
    "clock that stands still": lambda rig, n: rig.frame(n, 5),
    "clock that went back": lambda rig, n: rig.frame(n, n % 8 * STEP_NS),
    "runs at 15 Hz": lambda rig, n: rig.frame(n, n * 66_666_667),
    "wide camera has stopped": lambda rig, n: rig.frame(n, n * STEP_NS, [NARROW]),
    "wide camera lags by": wide_as(lambda n: (n - 1, (n - 1) * STEP_NS)),
    "wide camera is 1e+03 s ahead": wide_as(lambda n: (n, n * STEP_NS + 10**12)),
    "wide camera sends too few frames": lambda rig, n: rig.frame(n, n * STEP_NS, [NARROW, WIDE][: 1 + n % 2]),
    "15 ms out of step": wide_as(lambda n: (n, n * STEP_NS + 15_000_000)),
    "packet for buffer 99 of 18": with_sound_frames(lambda rig, n: rig.packet(99, n, 0, 0)),
    "frame packet of 7 bytes": with_sound_frames(lambda rig, n: rig.camera.publishers[NARROW].send(b"rubbish")),
    "not from a server at": with_sound_frames(lambda rig, n: rig.packet(0, n, 0, 0, server_id=n)),
}


@pytest.mark.parametrize("diagnosis", FAULTS)
def test_it_names_the_fault_and_serves_through_it(rig, diagnosis):
    models = rig.until_it_says(diagnosis, lambda n: FAULTS[diagnosis](rig, n), models=8)
    rig.logged(diagnosis)
    if diagnosis == "announced frame":
        assert len({event.modelV2.frameId for event in models}) == len(models)


def test_thirty_frames_a_second_are_all_served(rig):
    rig.plug_in({NARROW: BOTH[NARROW]})
    rig.until_it_says("runs at 30 Hz", lambda n: rig.frame(n, n * 33_333_333, [NARROW]), models=8)
    rig.plug_in()


@pytest.mark.parametrize("streams", [[NARROW], [NARROW, WIDE]], ids=["one camera", "two cameras"])
@pytest.mark.parametrize(
    ("repeats", "period_ns", "diagnosis"), [(2, STEP_NS, "twice"), (1, STEP_NS // 3, "runs at 60 Hz")]
)
def test_the_wide_camera_is_not_blamed_for_the_narrow_ones_fault(bus, streams, repeats, period_ns, diagnosis):
    with Sockets(bus) as sockets, Camera(bus, {stream: BOTH[stream] for stream in streams}) as camera:
        cameras, reports = Cameras(sockets), []
        cameras.faults.report = lambda _, text: reports.append(text)
        cameras.start(lambda _: None)
        camera.await_daemon()
        while not cameras.streams:
            cameras.refresh()
        for n in range(1, 40):
            for stream in streams * repeats:
                camera.server.announce(stream, n, n * period_ns, n * period_ns)
                assert cameras.sockets[stream].poll(TIMEOUT_MS)
                cameras.read(stream, n * period_ns)
            cameras.take()
        for buffers in cameras.streams:
            buffers.close()
    assert reports
    assert [text for text in reports if not (text.startswith("the narrow camera") and diagnosis in text)] == []


def test_a_wide_camera_far_behind_is_done_without(rig):
    rig.until_it_says("s behind", lambda n: wide_as(lambda n: (n, (n - 6) * STEP_NS))(rig, n), models=8)


@pytest.mark.parametrize("size", [(482, 302), (640, 480)])
def test_the_camera_restarts(rig, size):
    rig.camera.server.restart(dict.fromkeys(BOTH, Nv12.padded(*size)))
    rig.until_it_says("the camera server has restarted", rig.sound)
    rig.until(lambda: f"narrow {size[0]}x{size[1]}" in rig.daemon.log.rpartition("cameras: ")[2], rig.sound)


def test_the_camera_stops_and_then_goes(rig):
    rig.until_it_says("narrow camera has stopped after frame", lambda n: None)
    rig.camera.close()
    rig.until_it_says("there is no camera server", lambda n: None)
    rig.logged("cameras: gone", lambda n: None)
    rig.plug_in()


def test_a_buffer_that_is_shorter_than_its_geometry(rig):
    streams = rig.camera.server._streams
    streams[NARROW] = replace(streams[NARROW], server_id=1, length=1000)
    rig.until_it_says("buffers are too short for", lambda n: None)
    rig.plug_in()


@pytest.mark.parametrize("how", ["reused", "being written", "next in turn"])
def test_an_overwritten_frame_is_never_valid(rig, how):
    rig.plug_in(buffers=3)
    rig.recovers()
    server, publisher, sent = rig.camera.server, rig.camera.publishers[NARROW], {}

    def send(n):
        """The packet is held back until the camera has moved on, which is what a slow reader sees."""
        server._publishers[NARROW] = SimpleNamespace(send=lambda packet: sent.setdefault(n, packet))
        rig.sound(n)
        for later in range(1, 4 if how == "reused" else 3):
            server.announce(NARROW, n + later if how != "being written" else 0, 0, 0)
        if how == "being written":
            server.next_image(NARROW)
        server._publishers[NARROW] = publisher
        publisher.send(sent[n])

    models = rig.until_it_says("was overwritten while it was read", send, models=8)
    assert {event.valid for event in models if event.modelV2.frameId in sent} == {False}
    rig.plug_in()


def test_a_server_that_accepts_and_never_answers_holds_nothing_up(rig):
    """Packets that seem to be another server's make the daemon ask, while the known one's frames go on."""
    (path := socket_path(rig.bus)).rename(aside := path.with_name("aside"))
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as mute:
        mute.bind(str(path))
        mute.listen()
        send = partial(FAULTS["not from a server at"], rig)
        rig.until(lambda: len(rig.models) >= 20, send)
        mute.setblocking(False)
        with contextlib.ExitStack() as requests, pytest.raises(BlockingIOError):
            for _ in range(15):  # had it waited for the answers, there would be a request for each frame
                requests.enter_context(mute.accept()[0])
        rig.logged("it does not answer", send)
    aside.rename(path)


def test_a_server_whose_packets_never_come(rig):
    rig.plug_in()
    rig.until_it_says("is there, but announces no frame", lambda n: None)


def test_no_ids_or_times_are_too_wild(rig):
    chance = random.Random(0)

    def send(n):
        frame_id = chance.choice((0, n, 2**31, 2**32 - 1, chance.getrandbits(32)))
        time_ns = chance.choice((0, 2**63, 2**64 - 1, chance.getrandbits(64)))
        rig.frame(frame_id, time_ns, chance.choice(([NARROW], [WIDE], [NARROW, WIDE], [WIDE, NARROW])))

    rig.until(lambda: len(rig.models) >= 30, send)


def test_a_flood_of_packets_holds_nothing_up(rig):
    stop, publisher, lock = threading.Event(), rig.camera.publishers[NARROW], threading.Lock()

    def pour():
        while not stop.wait(0.005):
            with lock:
                for _ in range(900):
                    publisher.send(b"flood")

    def send(n):
        with lock:
            rig.sound(n)

    (thread := threading.Thread(target=pour)).start()
    try:
        rig.logged("floods us with over 256 packets", send)
        rig.until(lambda: len(rig.models) >= 8, send)
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize(
    ("service", "message", "cause"),
    [
        ("liveCalibration", {"rpyCalib": [0, 0]}, "its rpyCalib has 2 values"),
        ("carState", {"vEgo": 1e38}, "its vEgo is 1e+38"),
        ("liveDelay", {"lateralDelay": 1e9}, "its lateralDelay is 1e+09"),
        ("carControl", b"rubbish", "these 7 bytes are not"),
        ("deviceState", encode("deviceState", {})[:-8], "these"),
        ("carParams", bytes(8 << 20), "its 8388608 bytes are over the limit"),
    ],
    ids=["short", "speed", "delay", "rubbish", "truncated", "too long"],
)
def test_an_unsound_input_is_named_and_changes_nothing(rig, service, message, cause):
    rig.car.send(service, message)
    rig.logged(f"ignoring a {service} message: {cause}")
    assert all(event.valid for event in rig.until(lambda: len(rig.models) >= 3, rig.sound))


def test_a_message_in_several_parts(rig):
    """A long second part is still on its way when the first is read, which would make ZeroMQ abort."""
    rig.car.send("modeldOptics", {})
    publisher = rig.car._publishers["modeldOptics"]

    def send(n):
        publisher.send_multipart([b"topic", encode("modeldOptics", {}) + bytes(1_000_000)])
        rig.sound(n)

    rig.logged("ignoring a modeldOptics message: it has several parts", send)


@pytest.mark.parametrize("service", ["driverMonitoringState", "roadCameraState"])
def test_an_input_floods(rig, service):
    stop, message = threading.Event(), encode(service, {})
    rig.car.send(service, message)

    def pour():
        while not stop.wait(0.0003):
            rig.car.send(service, message)

    (thread := threading.Thread(target=pour)).start()
    try:
        rig.logged(f"{service} floods us")
        rig.until(lambda: len(rig.models) >= 8, rig.sound)
    finally:
        stop.set()
        thread.join()
