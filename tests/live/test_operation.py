"""The daemon as systemd, an operator and a scraper meet it."""

import contextlib
import fcntl
import json
import os
import pty
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import zmq
from prometheus_client.parser import text_string_to_metric_families

from modeld.bus.outputs import OUTPUT_SERVICES
from modeld.core.geometry import Stream
from modeld.core.nv12 import Nv12
from modeld.live.reloading import changes
from modeld.monitor.status import StatusSubscriber
from modeld.settings import Settings
from tests.support.data import ROOT
from tests.support.hub import Hub
from tests.support.processes import TIMEOUT_S, child_named, children, title
from tests.support.stage import Camera, Consumer
from tests.support.status import free_port

LEVEL = ("--calibration", "0,0,0")
ALONE = {"MODELD_MANAGER": "false"}


class Systemd(socket.socket):
    def __init__(self, bus):
        super().__init__(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.bind(path := f"{bus.folder}/notify")
        self.settimeout(TIMEOUT_S)
        self.environment = {"NOTIFY_SOCKET": path}

    def until(self, text):
        heard = [self.recv(4096).decode()]
        while text not in heard[-1]:
            heard.append(self.recv(4096).decode())
        return heard


@contextlib.contextmanager
def streaming(camera, consumer):
    """Frames in lockstep with their outputs, for as long as the block lasts."""

    def stream():
        frame_id = 0
        while not done.wait(0.05):
            camera.send(frame_id := frame_id + 1)
            consumer.event()

    with ThreadPoolExecutor(1) as thread:
        done = threading.Event()
        streamed = thread.submit(stream)
        try:
            yield
        finally:
            done.set()
            streamed.result()


@contextlib.contextmanager
def running(*arguments, stderr, **environment):
    command = [sys.executable, *map(str, arguments)]
    variables = os.environ | environment | {"PYTHONUNBUFFERED": ""}  # as it is for a service
    with subprocess.Popen(command, stderr=stderr, env=variables, start_new_session=True) as process:
        try:
            yield process
        finally:
            process.kill()


def scrape(port):
    text = httpx.get(f"http://127.0.0.1:{port}/metrics", timeout=TIMEOUT_S, trust_env=False).text
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return {sample.name: sample.value for sample in samples}


def await_status(watch, condition):
    while watch.status is None or not condition(watch.status):
        watch.listen(1)
    return watch.status


def test_systemd_waits_through_a_download_and_is_pinged_without_a_camera(modeld, bus, standin, tmp_path):
    with Hub(tmp_path) as hub, Systemd(bus) as systemd:
        hub.add_model("mine", {"driving_supercombo.onnx": standin().read_bytes()})
        hub.faults["first"].append("stall")
        daemon = modeld.start("run", "--model", "mine", **hub.environment, **systemd.environment)
        starting = [*systemd.until("STATUS=mine: fetching"), *systemd.until("STATUS=mine: fetching")]
        hub.released.set()
        *later, ready = systemd.until("READY=1")
        assert all(said.startswith("EXTEND_TIMEOUT_USEC=") for said in starting + later)
        assert any("warming up" in said or "loading" in said for said in later)
        assert ready == "READY=1\nWATCHDOG=1\nSTATUS=mine is ready, but there is no camera server"
        assert systemd.until("WATCHDOG=1") == [ready]
        daemon.stop()
        systemd.until("STOPPING=1")


def test_a_reload_applies_what_it_can_and_a_bad_file_nothing(start, bus, tmp_path):
    def plan():
        """From an empty history, which each run of the camera gives."""
        with Camera(bus) as camera:
            camera.await_daemon().send(1)
            return list(consumer.event().modelV2.position.x)

    def reload(text, answer):
        config.write_text(text)
        daemon.popen.send_signal(signal.SIGHUP)
        daemon.expect(answer)

    (config := tmp_path / "modeld.toml").write_text("calibration = [0, 0, 0]")
    daemon, consumer = start("--config", config, **ALONE)
    level = plan()
    reload("calibration = [0, 0.1, 0]\nfocul = 3", f"error: the settings stay as they were: focul in {config} is not")
    assert plan() == level
    reload('calibration = [0, 0.1, 0]\nfocal = 3\ndevice = "overridden"', "warning: a restart is needed for focal\n")
    daemon.expect("applied calibration\n")
    assert plan() != level
    reload("calibration = [0, 0, 0]", "applied calibration\n")
    assert plan() == level
    assert daemon.stop().log.count("a restart is needed") == 1


@pytest.mark.parametrize(
    ("running", "wanted", "live"),
    [
        ({}, {"lateral_delay": 0.2}, True),
        ({"camera_offset": 0}, {"camera_offset": 0.1}, True),
        ({}, {"camera_offset": 0.1}, False),
        ({"calibration": "0,0,0"}, {}, False),
        ({"calibration": "0,0,0", "calibrate": True}, {"calibration": "0,0,1", "calibrate": True}, False),
    ],
)
def test_a_setting_is_live_unless_it_changes_what_is_listened_to(running, wanted, live):
    assert tuple(map(len, changes(Settings(**running), Settings(**wanted)))) == (live, not live)


def test_it_does_not_outlive_its_terminal(bus, standin):
    ours, theirs = pty.openpty()
    flags = "--model", standin(), "--device", "cpu", "--bus", bus.address
    with running("-m", "modeld", "run", *flags, stderr=theirs, **ALONE) as daemon:
        os.close(theirs)
        seen = b""
        while b"waiting for a camera server" not in seen:
            seen += os.read(ours, 4096)
        os.close(ours)
        daemon.send_signal(signal.SIGHUP)  # as its shell would
        daemon.wait(TIMEOUT_S)


def test_status_doctor_metrics_and_the_documented_subscriber(start, modeld, bus, sockets, standin):
    port = free_port()
    daemon, consumer = start(*LEVEL, MODELD_METRICS_PORT=port, **ALONE)
    watch = StatusSubscriber(sockets, timings=False)
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "monitoring.md").read_text(), re.DOTALL)
    assert len(example.strip().splitlines()) <= 10

    with Camera(bus) as camera, streaming(camera.await_daemon(), consumer):
        await_status(watch, lambda status: status.healthy)
        # A loaded machine can starve the camera, and the status then rightly says so.
        status = modeld.start("status", "--json", "--timeout", TIMEOUT_S)
        found = json.loads(status.wait(status.popen.wait(TIMEOUT_S)).output)
        assert (found["pid"], found["healthy"]) == (daemon.pid, status.popen.returncode == 0)

        doctor = modeld.start("doctor", "--json", "--model", standin(), MODELD_CALIBRATE=1)
        findings = {item["check"]: item for item in json.loads(doctor.wait(doctor.popen.wait(TIMEOUT_S)).output)}
        assert findings["ports"]["detail"].endswith(f"served by pid {daemon.pid}")
        assert findings["camera"]["detail"].startswith("narrow 482x302, wide 482x302, at about")

        command = [sys.executable, "-u", "-c", example.replace("Bus()", f"Bus({bus.address!r})")]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as subscriber:
            wanted = {"frame", "status"}
            while wanted:
                wanted.discard(subscriber.stdout.readline().split()[0])
            subscriber.kill()

        while "serving metrics" not in daemon.log or not scrape(port)["modeld_latency_seconds_count"]:
            watch.listen(1)
        while not scrape(port).get("modeld_frames_published_total"):
            watch.listen(1)
    exporter = child_named(daemon.pid, "modeld.metrics")
    daemon.stop()
    assert not Path(f"/proc/{exporter}").exists()


def test_a_metrics_port_that_is_taken_stops_nothing_else(start, bus):
    with socket.create_server(("127.0.0.1", 0)) as squatter, Camera(bus) as camera:
        daemon, consumer = start(*LEVEL, MODELD_METRICS_PORT=(port := squatter.getsockname()[1]), **ALONE)
        camera.await_daemon().send(1)
        assert consumer.event().valid
        while "starting it again" not in daemon.log:
            daemon.expect("\n")
    assert f"error: cannot serve metrics on port {port}: Address already in use" in daemon.log
    while "serving metrics" not in daemon.log:
        daemon.expect("\n")


def test_no_stalled_reader_holds_up_a_frame_or_the_stop(bus, sockets, standin):
    """The log's pipe, the notify socket, a subscriber, a scraper and the exporter itself all stop reading."""
    unread, log = os.pipe()
    os.write(log, bytes(fcntl.fcntl(log, fcntl.F_GETPIPE_SZ)))
    port, flags = free_port(), ("--model", standin(), "--device", "cpu", "--bus", bus.address, *LEVEL)
    with (
        Systemd(bus) as systemd,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as filler,
        socket.socket() as scraper,
        Camera(bus, {Stream.NARROW: Nv12.packed(64, 40)}) as camera,
        running(
            "-m", "modeld", "run", *flags, stderr=log, MODELD_METRICS_PORT=str(port), **systemd.environment, **ALONE
        ) as daemon,
    ):
        systemd.until("READY=1")
        with contextlib.suppress(BlockingIOError):
            while True:
                filler.sendto(b"", systemd.getsockname())
        consumer, watch = Consumer(sockets, ["modelV2"]), StatusSubscriber(sockets, timings=False)
        stalled = sockets._open(zmq.SUB)
        stalled.setsockopt(zmq.RCVHWM, 1)
        stalled.subscribe(b"")
        stalled.connect(bus.endpoint(OUTPUT_SERVICES[0]))
        while scraper.connect_ex(("127.0.0.1", port)):
            watch.listen(1)
        scraper.send(b"GET /metr")
        assert "modeld_up" in scrape(port)
        os.kill(child_named(daemon.pid, "modeld.metrics"), signal.SIGSTOP)

        camera.await_daemon()
        for frame_id in range(1, frames := 1100):  # more than ZeroMQ queues for one subscriber
            camera.send(frame_id)
            assert consumer.event().modelV2.frameId == frame_id
        daemon.terminate()
        assert daemon.wait(TIMEOUT_S) == 0
        assert len(list(iter(lambda: stalled.poll(0) and stalled.recv(), 0))) < frames - 1
    os.close(unread)
    os.close(log)


@pytest.fixture
def camera(bus):
    with Camera(bus) as opened:
        yield opened


def may_be_real_time():
    with ThreadPoolExecutor(1) as thread:
        return not thread.submit(os.sched_setscheduler, 0, os.SCHED_FIFO, os.sched_param(3)).exception()


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="pinning shows only with two cores")
def test_only_the_frames_path_is_pinned_and_real_time(start, camera, sockets, standin):
    def placing(pid):
        return os.sched_getaffinity(pid), os.sched_getparam(pid).sched_priority

    def placings():
        status = await_status(watch, lambda now: [model.phase for model in now.models] == ["ready"] * 2)
        return [placing(model.pid) for model in status.models]

    everywhere, permitted, watch = os.sched_getaffinity(0), may_be_real_time(), StatusSubscriber(sockets, timings=False)
    core = {max(everywhere)}
    settings = {"MODELD_CORES": f"{max(core)},9999", "MODELD_REALTIME_PRIORITY": 3, "MODELD_MANAGER": True}
    daemon, consumer = start(*LEVEL, "--fallback", standin(), **settings)
    assert "warning: cannot run on core 9999; choose `cores` from" in daemon.log
    assert ("real-time priority is not permitted" in daemon.log) != permitted
    assert placing(daemon.pid) == (core, 3 * permitted)
    assert placings() == [(core, 2 * permitted), (core, permitted)]
    camera.await_daemon().send(1)
    assert consumer.event().valid

    fallback = watch.status.models[1].pid
    os.kill(watch.status.models[0].pid, signal.SIGKILL)
    daemon.expect("now serving the fallback")
    await_status(watch, lambda status: status.models[0].role == "fallback")
    assert placing(fallback) == (core, 2 * permitted)

    # What the loop starts once it is pinned must not inherit that.
    os.kill(first := child_named(daemon.pid, "modeld.manager"), signal.SIGKILL)
    while not (managers := [pid for pid in children(daemon.pid) if pid != first and title(pid) == "modeld.manager"]):
        watch.listen(1)
    assert placing(managers[0]) == (everywhere, 0)
