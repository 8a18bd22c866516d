"""Plays camera, car and consumer to one daemon, and times each frame."""

import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from modeld.bus.camera_server import CameraServer
from modeld.bus.outputs import TIMING_SERVICE
from modeld.bus.sockets import Socket, Sockets
from modeld.core.behaviour import STEP_NS
from modeld.core.causes import STAGES
from modeld.core.errors import ModeldError
from modeld.core.geometry import Stream
from modeld.core.nv12 import Nv12
from modeld_msgs import decode, encode

LAYOUT = Nv12.padded(1928, 1208)
MEASURES = (*STAGES, "latency", "camera_to_consumer")

_STREAMS = (Stream.NARROW, Stream.WIDE)
_HISTORY_STEPS = 105
_CPUCLOCK_SCHED = 2  # as clock_getcpuclockid, which Python lacks, makes a process's clock
_PROBE_MS, _ANSWER_MS = 500, 30_000
_SCENE_SHIFT = 4099  # bytes for each frame: a prime, so that the picture moves both ways


@dataclass
class Run:
    samples_s: dict[str, list[float]] = field(default_factory=lambda: {name: [] for name in MEASURES})
    late: int = 0
    """Frames that took over 50 ms. The camera waits for those, so that no frame is timed behind another."""
    cpu_share: float = 0.0
    """Of one core, by all of the daemon's processes."""
    last_output: list[float] = field(default_factory=list)


class Driver:
    def __init__(self, sockets: Sockets, camera: CameraServer, daemon: subprocess.Popen[bytes]) -> None:
        self._camera, self._daemon = camera, daemon
        self._model, self._timing = (sockets.subscriber(name) for name in ("modelV2", TIMING_SERVICE))
        self._car = {name: sockets.publisher(name) for name in _car_messages(0, 0)}
        self._frame_id = 0
        random = np.random.default_rng(0)
        self._scene = random.integers(16, 236, 2 * LAYOUT.used_bytes // 64, np.uint8).repeat(64)

    @classmethod
    def layouts(cls) -> dict[Stream, Nv12]:
        return dict.fromkeys(_STREAMS, LAYOUT)

    def run(self, frames: int) -> Run:
        self._wait_until_serving()
        for picture in range(_HISTORY_STEPS):
            self._prepare(picture)
            self._announce()
            self._answer(self._timing)

        run, due_ns = Run(), time.monotonic_ns()
        began_ns, used_ns = due_ns, _cpu_ns(self._daemon.pid)
        for picture in range(_HISTORY_STEPS, _HISTORY_STEPS + frames):
            self._prepare(picture)
            due_ns = max(due_ns + STEP_NS, time.monotonic_ns())
            time.sleep(max(0, due_ns - time.monotonic_ns()) / 1e9)
            announced_ns = self._announce()
            model, arrived_ns = self._answer(self._model)
            timing = decode(self._answer(self._timing)[0]).modeldTiming
            for name in (*STAGES, "latency"):
                run.samples_s[name].append(getattr(timing, name))
            run.samples_s["camera_to_consumer"].append((arrived_ns - announced_ns) / 1e9)
            run.late += arrived_ns - announced_ns > STEP_NS
        run.cpu_share = (_cpu_ns(self._daemon.pid) - used_ns) / (time.monotonic_ns() - began_ns)
        output = decode(model).modelV2
        run.last_output = [*output.position.x, *output.velocity.x, *output.laneLines[1].y, *output.leadsV3[0].x]
        return run

    def _wait_until_serving(self) -> None:
        while not (self._timing.poll(_PROBE_MS) and self._model.poll(_PROBE_MS)):
            self._check_alive()
            self._prepare(0)
            self._announce()

    def _prepare(self, picture: int) -> None:
        self._frame_id += 1
        for stream in _STREAMS:
            start = (picture * _SCENE_SHIFT + stream * LAYOUT.used_bytes // 3) % LAYOUT.used_bytes
            self._camera.next_image(stream).pixels[: LAYOUT.used_bytes] = self._scene[start:][: LAYOUT.used_bytes]
        for name, fields in _car_messages(self._frame_id, picture).items():
            self._car[name].send(encode(name, fields))

    def _announce(self) -> int:
        now_ns = time.monotonic_ns()
        for stream in _STREAMS:
            self._camera.announce(stream, self._frame_id, self._frame_id * STEP_NS, now_ns)
        return now_ns

    def _answer(self, subscriber: Socket) -> tuple[bytes, int]:
        """The message about the current frame, and when it arrived."""
        while subscriber.poll(_ANSWER_MS):
            data, arrived_ns = subscriber.recv(), time.monotonic_ns()
            event = decode(data)
            if getattr(event, event.which()).frameId == self._frame_id:
                return data, arrived_ns
        self._check_alive()
        raise ModeldError(f"frame {self._frame_id} got no answer in {_ANSWER_MS // 1000} s; see the daemon's log above")

    def _check_alive(self) -> None:
        if (code := self._daemon.poll()) is not None:
            error = ModeldError("the daemon under test stopped; its reason is above")
            error.exit_code = 2 if code == 2 else 1
            raise error


def _cpu_ns(pid: int) -> int:
    """The processor time of a process and its descendants."""
    children = (child for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split())
    return time.clock_gettime_ns(~pid << 3 | _CPUCLOCK_SCHED) + sum(_cpu_ns(int(child)) for child in children)


def _car_messages(frame_id: int, picture: int) -> dict[str, dict[str, float | str | Sequence[float]]]:
    """What a car sends, with a calibration that drifts four times a second as a real one does."""
    return {
        "liveCalibration": {"rpyCalib": [0.0, 0.02 + 1e-7 * (picture // 5 % 100), -0.01]},
        "deviceState": {"deviceType": "tizi"},
        "roadCameraState": {"frameId": frame_id, "sensor": "ox03c10"},
        "carState": {"vEgo": 25.0},
        "carControl": {"latActive": True},
        "liveDelay": {"lateralDelay": 0.2},
        "driverMonitoringState": {"isRHD": False},
    }
