"""`modeld run` as a process, on real sockets."""

import os
import signal
import socket
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

from modeld.bus.visionipc import PACKET
from modeld.core.geometry import Stream
from modeld.core.inputs import VehicleState
from modeld.core.nv12 import Nv12
from modeld.core.timing import STAGES
from modeld.core.warp import CameraIntrinsics
from modeld_msgs import SERVICES, Bus, schema
from tests.support.fake_loop import eventually
from tests.support.processes import child_named, children, cpu_seconds, title
from tests.support.sessions import outputs_of
from tests.support.stage import BOTH, SMALL, Camera, Car, Consumer, Handshaking

LEVEL = ("--calibration", "0,0,0")


def expected_plans(model, camera, frame_ids, vehicle, intrinsics=None):
    return (
        output.prediction.plan[:, 0].tolist() for output in outputs_of(model, camera, frame_ids, vehicle, intrinsics)
    )


def serve(camera, consumer, frame_ids):
    return [camera.send(frame_id) or consumer.event() for frame_id in frame_ids]


def serve_until(camera, consumer, condition, first_id):
    """Inputs and frames travel on different sockets, so an input may take effect a frame later."""
    for frame_id in range(first_id, first_id + 200):
        if condition(event := serve(camera, consumer, [frame_id])[0]):
            return event
    raise AssertionError("it never took effect")


@pytest.mark.parametrize(
    "layouts",
    [
        BOTH,
        {Stream.NARROW: Nv12(322, 202, 330, 70_000)},
        {Stream.WIDE: SMALL},
        {Stream.NARROW: SMALL, Stream.WIDE: Nv12.packed(200, 100)},
    ],
    ids=["both", "narrow with an odd stride", "wide", "two sizes"],
)
def test_it_publishes_what_the_model_makes_of_each_frame(start, bus, standin, layouts):
    with Camera(bus, layouts) as camera:
        _, consumer = start("--calibration", "0,0.03125,0", "--focal", "400")
        events = serve(camera.await_daemon(), consumer, range(1, 8))
        expected = expected_plans(
            standin(), camera, range(1, 8), VehicleState(calibration=(0, 0.03125, 0)), CameraIntrinsics(400)
        )
        np.testing.assert_allclose([event.modelV2.position.x for event in events], list(expected), atol=1e-5)
    assert [(event.valid, event.modelV2.frameId, event.modelV2.frameIdExtra) for event in events] == [
        (True, n, n) for n in range(1, 8)
    ]
    for service in ("drivingModelData", "cameraOdometry"):
        assert len(consumer.until(7, service)) == 7
    for timing in (event.modeldTiming for event in consumer.until(7, "modeldTiming")):
        stages = [getattr(timing, stage) for stage in STAGES]
        assert min(stages) > 0
        assert sum(stages) == pytest.approx(timing.latency) == (timing.sentMonoTime - timing.receivedMonoTime) / 1e9


@pytest.mark.gpu
def test_the_gpu_reads_the_cameras_own_memory(start, bus, standin):
    daemon, consumer = start(*LEVEL, device="cuda")
    for _ in range(2):
        with Camera(bus) as camera:
            plans = [event.modelV2.position.x for event in serve(camera.await_daemon(), consumer, range(1, 30))]
            expected = list(expected_plans(standin(), camera, range(1, 30), VehicleState(calibration=(0, 0, 0))))
        assert np.linalg.norm(np.subtract(plans, expected)) < 0.02 * np.linalg.norm(expected)
    assert "copied" not in daemon.stop().log


def test_it_starts_before_the_camera_and_follows_its_restarts(start, bus, standin):
    daemon, consumer = start(*LEVEL, MODELD_MANAGER=True)
    assert "waiting for a camera server" in daemon.log
    for layouts in (BOTH, {Stream.NARROW: Nv12.packed(640, 480)}):
        with Camera(bus, layouts) as camera:
            plans = [event.modelV2.position.x for event in serve(camera.await_daemon(), consumer, range(1, 7))]
            expected = expected_plans(standin(), camera, range(1, 7), VehicleState(calibration=(0, 0, 0)))
            np.testing.assert_allclose(plans, list(expected), atol=1e-5)
        daemon.expect("cameras: gone")
        maps = [Path(f"/proc/{pid}/maps") for pid in (daemon.pid, *children(daemon.pid))]
        eventually(lambda maps=maps: not any("memfd:visionipc" in file.read_text() for file in maps))


def test_the_cars_inputs_reach_the_messages(start, bus, sockets):
    daemon, consumer = start()
    car = Car(sockets)
    with Camera(bus) as camera:
        assert not serve(camera.await_daemon(), consumer, [1])[0].valid
        daemon.expect("pass --calibration")
        car.send("liveCalibration", b"rubbish")
        daemon.expect("ignoring a liveCalibration message")
        car.send("liveCalibration", {"rpyCalib": [0, 0, 0]})
        serve_until(camera, consumer, lambda event: event.valid, 2)

        car.send("carControl", {"latActive": True})
        car.send("carState", {"vEgo": 25, "leftBlinker": True, "steeringPressed": True, "steeringTorque": 1})
        event = serve_until(
            camera, consumer, lambda event: event.modelV2.meta.laneChangeState == "laneChangeStarting", 300
        )
        assert event.modelV2.meta.laneChangeDirection == "left"

        car.send("roadCameraState", {"frameId": 5000, "sensor": "os04c10"})
        event = serve_until(camera, consumer, lambda event: event.modelV2.frameAge, 600)
        assert event.modelV2.frameAge == 5000 - event.modelV2.frameId
        daemon.expect("taken to be 409 px")


def test_car_params_have_a_stated_default_and_may_come_late(start, tmp_path):
    daemon, _ = start(PARAMS_ROOT=tmp_path)
    assert "the longitudinal delay is taken to be 0.15 s" in daemon.log
    (tmp_path / "d").mkdir()
    (tmp_path / "d" / "CarParams").write_bytes(b"rubbish")
    daemon.expect("ignoring CarParams")
    (tmp_path / "new").write_bytes(schema("car").CarParams.new_message(longitudinalActuatorDelay=0.5).to_bytes())
    (tmp_path / "new").rename(tmp_path / "d" / "CarParams")
    daemon.expect("longitudinal delay of 0.5 s")


def test_the_newest_frame_wins(start, bus):
    daemon, consumer = start(*LEVEL)
    with Camera(bus, buffers=64) as camera:
        serve(camera.await_daemon(), consumer, [1])
        os.kill(worker := child_named(daemon.pid, "modeld.worker"), signal.SIGSTOP)
        for frame_id in range(2, 51):
            camera.send(frame_id)
        os.kill(worker, signal.SIGCONT)
        assert len(consumer.until(50)) <= 4
    assert sum(event.modeldTiming.droppedFrames + 1 for event in consumer.until(50, "modeldTiming")) == 50
    assert not all(event.valid for event in consumer.until(50, "cameraOdometry"))


def test_a_calibration_while_the_worker_is_down(start, bus):
    daemon, consumer = start(MODELD_SPARE_WORKER=False)
    with Camera(bus) as camera, Handshaking(bus) as sockets:
        (car := Car(sockets)).send("liveCalibration", {"rpyCalib": [0, 0, 0]})
        serve(camera.await_daemon(), consumer, [1])
        os.kill(child_named(daemon.pid, "modeld.worker"), signal.SIGKILL)
        daemon.expect("was killed by SIGKILL")
        car.send("liveCalibration", {"rpyCalib": [0, 0.01, 0]})
        daemon.expect("now serving")
        assert serve(camera, consumer, [2])[0].modelV2.frameId == 2
        assert len(daemon.stop().errors) == 1


def test_bad_packets_and_overwritten_frames_are_never_valid(start, bus):
    daemon, consumer = start(*LEVEL)
    with Camera(bus, {Stream.NARROW: SMALL}) as camera:
        serve(camera.await_daemon(), consumer, [1])
        packets, server_id = camera.publishers[Stream.NARROW], camera.server._streams[Stream.NARROW].server_id
        packets.send(PACKET.pack(server_id, 99, 2, 100_000_000, 0))
        daemon.expect("ignoring a packet for buffer 99 of 18")
        packets.send(PACKET.pack(server_id, 0, 2, 100_000_000, 0))  # that buffer says that it holds frame 1
        assert [
            (event.modelV2.frameId, event.valid) for event in (consumer.event(), *serve(camera, consumer, [3]))
        ] == [(2, False), (3, True)]


def test_a_non_finite_output_is_not_published(start, bus, standin, tmp_path):
    model = onnx.load(standin())
    weights = max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    weights.raw_data = b"\xff" * len(weights.raw_data)
    onnx.save(model, tmp_path / "nan.onnx")
    daemon, consumer = start(*LEVEL, model=tmp_path / "nan.onnx")
    with Camera(bus) as camera:
        camera.await_daemon().send(1)
        daemon.expect("failed: it gave a non-finite output").stop()
    assert not consumer.subscribers["modelV2"].poll(0)


def test_it_idles_at_no_cost_under_its_own_names(start, bus):
    daemon, consumer = start(*LEVEL, MODELD_MANAGER=False)
    pids = [daemon.pid, *children(daemon.pid)]
    assert [title(pid) for pid in pids] == ["modeld", "modeld.worker"]
    with Camera(bus) as camera:
        serve(camera.await_daemon(), consumer, [1])
        before = sum(map(cpu_seconds, pids))
        time.sleep(3)  # the span that is measured
        assert sum(map(cpu_seconds, pids)) - before < 0.06
    assert not any(name in Path(f"/proc/{daemon.pid}/maps").read_text() for name in ("onnxruntime", "libcuda"))


@pytest.mark.parametrize("moment", ["serving", "compiling", "with a frozen worker"])
def test_sigterm_leaves_nothing_behind(modeld, standin, bus, tmp_path, moment):
    shared_memory = set(Path("/dev/shm").iterdir())
    with Camera(bus) as camera:
        if moment == "compiling":
            daemon = modeld.start(
                "run", "--model", standin("small"), "--engine", "tinygrad", MODELD_HOME=tmp_path
            ).expect("compiling")
        else:
            daemon = modeld.start("run", "--model", standin(), "--device", "cpu").expect("ready: ")
        started, worker = children(daemon.pid), child_named(daemon.pid, "modeld.worker")
        if moment == "with a frozen worker":
            os.kill(worker, signal.SIGSTOP)
        camera.await_daemon().send(1)
        assert daemon.stop().log.endswith("stopped\n")
    assert not any(Path(f"/proc/{pid}").exists() for pid in started)
    assert set(Path("/dev/shm").iterdir()) <= shared_memory
    assert [path.name for path in Path(bus.folder).iterdir()] == []


@pytest.mark.parametrize("moment", ["no CarParams", "compiling"])
def test_the_worker_does_not_outlive_a_killed_loop(modeld, standin, tmp_path, moment):
    daemon = modeld.start("run", "--model", standin(), "--engine", "tinygrad", MODELD_HOME=tmp_path).expect(moment)
    daemon.popen.kill()
    daemon.wait(-signal.SIGKILL)  # which also waits for every process that shares its log
    assert "compiled and" not in daemon.log


def test_a_second_daemon_does_not_displace_the_first(start, modeld, standin, bus):
    _, consumer = start(*LEVEL)
    assert "already serves modelV2" in modeld.refuses("run", "--model", standin(), code=1)
    with Camera(bus) as camera:
        assert serve(camera.await_daemon(), consumer, [1])[0].valid


def test_over_tcp(modeld, standin, monkeypatch):
    names = [*SERVICES, "visionipc_camerad_0", "visionipc_camerad_2"]
    holders = [socket.create_server(("127.0.0.1", 0)) for _ in names]
    ports = {name: holder.getsockname()[1] for name, holder in zip(names, holders, strict=True)}
    monkeypatch.setenv("OPENPILOT_PREFIX", f"test{os.getpid()}")
    bus, command = (
        Bus(ports=ports),
        ("run", "--model", standin(), "--device", "cpu", "--bus", "tcp://127.0.0.1", *LEVEL),
    )
    variable = ",".join(f"{name}={port}" for name, port in ports.items())
    assert f"tcp://127.0.0.1:{ports['modelV2']} is in use" in modeld.refuses(*command, code=1, MODELD_PORTS=variable)
    for holder in holders:
        holder.close()
    modeld.start(*command, MODELD_PORTS=variable).expect("ready: ")
    with Handshaking(bus) as sockets:
        consumer = Consumer(sockets)
        with Camera(bus) as camera:
            assert serve(camera.await_daemon(), consumer, [9])[0].modelV2.frameId == 9


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--device", "cuda:63"), "device CUDA:63 is not available"),
        (("--device", "abacus"), "no device named ABACUS"),
        (("--device", "cuda:x"), "is not a device"),
        (("--device", "cuda", "--engine", "onnxruntime"), "only on the CPU"),
        (("--device", "npy"), "not a device that can run a model"),
        (("--device", "cpu:1"), "not a device that can run a model"),
        (("--model", "~nobody-at-all/x.onnx"), "cannot read the model"),
        (("--model", "absent.onnx"), "cannot read the model absent.onnx"),
        (("--calibration", "0,0"), "--calibration cannot be '0,0'"),
    ],
)
def test_what_cannot_run_is_one_clear_error(modeld, standin, flags, message):
    assert message in modeld.refuses("run", "--model", standin(), *flags)


def test_under_systemd_an_absent_device_is_worth_a_restart(modeld, standin, tmp_path):
    flags = "run", "--model", standin(), "--device", "cuda:63"
    assert "not available" in modeld.refuses(*flags, code=1, NOTIFY_SOCKET=tmp_path / "notify")


def test_garbage_is_never_collected_inside_a_frame(start, bus, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import gc, sys, traceback\n"
        "def tell(phase, _):\n"
        "    names = {frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe())}\n"
        "    if 'serve' in names:\n"
        "        print('collecting', 'inside' if '_step' in names else 'between', file=sys.stderr)\n"
        "gc.callbacks.append(tell)\n"
        # Both processes map memory just before they serve. From then on, any allocation would start a collection.
        "sys.addaudithook(lambda event, _: event == 'mmap.__new__' and gc.set_threshold(1))\n"
    )
    daemon, consumer = start(*LEVEL, PYTHONPATH=f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}", MODELD_MANAGER=False)
    with Camera(bus) as camera:
        serve(camera.await_daemon(), consumer, range(1, 6))
    assert "inside" not in daemon.stop().log
    assert "between" in daemon.log


def test_a_home_that_cannot_be_written_is_named(modeld, standin):
    assert str(standin()) in modeld.refuses(
        "run", "--model", standin(), "--engine", "tinygrad", code=1, MODELD_HOME=standin()
    )
