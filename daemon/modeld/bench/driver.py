"""Plays camera, car and consumer to one daemon, and times each frame."""

import subprocess
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

import numpy as np

from modeld.bench.scene import LAYOUT, STREAMS, paint
from modeld.bus.camera_server import CameraServer
from modeld.bus.outputs import TIMING_SERVICE
from modeld.bus.sockets import Socket, Sockets
from modeld.core.arrays import Floats
from modeld.core.behaviour import STEP_NS, STEP_S
from modeld.core.causes import STAGES
from modeld.core.errors import ModeldError
from modeld_msgs import Bus, decode, encode

MEASURES = (*STAGES, "latency", "camera_to_consumer")

_ANSWER_MS, _SETTLING_MS = 30_000, 250
_HEARD = _MODEL, _TIMING = "modelV2", TIMING_SERVICE


class Driver:
    """The camera waits for a slow frame, so that none is timed behind another."""

    LIMIT = 0.05
    """Of `difference`."""

    def __init__(self, stack: ExitStack, daemon: subprocess.Popen[bytes], bus: Bus, history_steps: int) -> None:
        sockets = stack.enter_context(Sockets(bus))
        self._camera = stack.enter_context(CameraServer(sockets, dict.fromkeys(STREAMS, LAYOUT)))
        self._sockets, self._files = sockets, [Path(bus.endpoint(name).removeprefix("ipc://")) for name in _HEARD]
        self._car = {name: sockets.publisher(name) for name in _car_messages(0, 0)}
        self._daemon, self._history_steps = daemon, history_steps
        self._frame_id = self._picture = 0
        self.pid = daemon.pid

    def ready(self) -> bool:
        """Offers a frame, and waits no longer than a camera would."""
        self._check_alive()
        self._prepare()
        self._announce()
        if not all(map(Path.exists, self._files)):
            time.sleep(STEP_S)
            return False
        return bool(self._subscribers[_MODEL].poll(STEP_NS // 1_000_000))

    def trial(self) -> Floats:
        """Fills the history, and returns parts of the last `modelV2`."""
        # Frames offered so far may still be queued, and a daemon that is behind passes over some.
        patience_ms = _SETTLING_MS
        while not all(self._heard(service, patience_ms) for service in _HEARD):
            self.ready()
            patience_ms = min(2 * patience_ms, _ANSWER_MS)
        self._prepare()
        for _ in range(self._history_steps):
            self.turn()
        output = decode(self._last).modelV2
        parts = output.position.x, output.velocity.x, output.laneLines[1].y, output.leadsV3[0].x
        return np.array([value for part in parts for value in part], np.float32)

    def difference(self, theirs: Floats, ours: Floats) -> float:
        return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))

    def turn(self) -> dict[str, float]:
        announced_ns = self._announce()
        self._last, arrived_ns = self._answer(_MODEL)
        timing = decode(self._answer(_TIMING)[0]).modeldTiming
        self._picture += 1
        self._prepare()
        stages = {name: getattr(timing, name) for name in (*STAGES, "latency")}
        return stages | {"camera_to_consumer": (arrived_ns - announced_ns) / 1e9}

    @cached_property
    def _subscribers(self) -> dict[str, Socket]:
        """Made once the daemon publishes, or ZeroMQ's pauses between retries would count towards its start."""
        # One that keeps only the latest loses a message that comes while it reads the one before.
        return {service: self._sockets.subscriber(service, latest_only=False) for service in _HEARD}

    def _prepare(self) -> None:
        self._frame_id += 1
        for stream in STREAMS:
            paint(self._camera.next_image(stream).pixels, stream, self._picture)
        for name, fields in _car_messages(self._frame_id, self._picture).items():
            self._car[name].send(encode(name, fields))

    def _announce(self) -> int:
        now_ns = time.monotonic_ns()
        for stream in STREAMS:
            self._camera.announce(stream, self._frame_id, self._frame_id * STEP_NS, now_ns)
        return now_ns

    def _answer(self, service: str) -> tuple[bytes, int]:
        if answer := self._heard(service, _ANSWER_MS):
            return answer
        self._check_alive()
        raise ModeldError(f"frame {self._frame_id} got no answer in {_ANSWER_MS // 1000} s; see the daemon's log above")

    def _heard(self, service: str, patience_ms: int) -> tuple[bytes, int] | None:
        """The message about the current frame, and when it arrived."""
        subscriber = self._subscribers[service]
        while subscriber.poll(patience_ms):
            data, arrived_ns = subscriber.recv(), time.monotonic_ns()
            event = decode(data)
            if getattr(event, event.which()).frameId == self._frame_id:
                return data, arrived_ns
        return None

    def _check_alive(self) -> None:
        if (code := self._daemon.poll()) is not None:
            error = ModeldError("it stopped; its reason is above")
            error.exit_code = 2 if code == 2 else 1
            raise error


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
