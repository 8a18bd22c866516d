"""A drive past a running daemon: a camera that goes on, and all that the daemon says meanwhile."""

import contextlib
import functools
import os
import re
import time
from pathlib import Path

import zmq

from modeld.bus.params import Params
from modeld.core.behaviour import STEP_S
from modeld.live.failover import FINAL_PHASES
from modeld.selection import select
from modeld.settings import load_settings
from modeld.store.catalogs import Catalogs
from modeld.store.operation import Operation
from modeld_msgs import decode
from tests.support.frames import scene_image
from tests.support.stage import BOTH, Camera, Car, Consumer

PATIENCE_S = 200
_picture = functools.lru_cache(33)(scene_image)


class _Looping(Camera):
    """Drawing a picture costs more than the daemon's step."""

    def image(self, stream, frame_id):
        return _picture(self.layouts[stream], 3 * (frame_id % 11) + stream)


def _unready(swap_or_model):
    return str(swap_or_model.phase) in ("fetching", "verifying", "compiling", "starting", "reading", "loading")


def _runnable(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "R"
    return False


class Drive(contextlib.ExitStack):
    """Unless `paced`, the camera waits for each frame's answer and its shadows, so that a busy machine loses none."""

    def __init__(self, modeld, sockets, environment, *flags, paced=False, period_s=STEP_S / 2, layouts=BOTH):
        super().__init__()
        self.paced, self.period_s = paced, STEP_S if paced else period_s
        self.settings = load_settings({}, os.environ | environment)
        self.params, self.car, self.says = Params(self.settings.params_root), Car(sockets), {}
        self.daemon = modeld.start("run", "--calibration", "0,0,0", "--raw-predictions", *flags, **environment)
        self._consumer = Consumer(sockets, ("modelV2", "modeldTiming", "modeldStatus"))
        self.camera = self.enter_context(_Looping(sockets.bus, layouts)).await_daemon()
        self.frame_id, self._due_s = 0, 0.0
        self.outputs, self.timings, self.statuses = {}, {}, []
        self.statuses.append(self._consumer.event("modeldStatus").modeldStatus)

    @property
    def status(self):
        return self.statuses[-1]

    def model(self, role):
        return next((model for model in self.status.models if model.role == role), None)

    def swap(self, request):
        return next((swap for swap in self.status.swaps if swap.request == request), None)

    def phase(self, request):
        return (swap := self.swap(request)) and str(swap.phase)

    def served_by(self, frame_id=None):
        while (frame_id or self.frame_id) not in self.timings:
            self._read(1)
        number = self.timings[frame_id or self.frame_id].tenure
        self.wait(lambda: self.status.tenures and self.status.tenures[0].number >= number)
        return next(t.name for status in reversed(self.statuses) for t in status.tenures if t.number == number)

    def use(self, model):
        catalogs = Catalogs(self.settings.home, self.settings.sources)
        return select(self.settings, catalogs.official, catalogs.find(str(model), Operation()))

    def swap_to(self, model):
        request = self.use(model)
        self.until(lambda: self.phase(request) in FINAL_PHASES)
        return self.swap(request)

    def frames(self, count=1, *, answered=True):
        for _ in range(count):
            self._due_s = max(self._due_s + self.period_s, time.monotonic())
            while (left_s := self._due_s - time.monotonic()) > 0:
                self._read(left_s)
            if not self.paced:
                self._repeat(self._at_rest, lambda: self._read(0.002))
            for service, fields in self.says.items():
                self.car.send(service, fields)
            self.frame_id += 1
            self.camera.send(self.frame_id)
            if answered and not self.paced:
                self.wait(lambda: self.frame_id in self.outputs)
        return self

    def until(self, condition, *, answered=True):
        """With the camera running."""

        def go_on():
            # A fast camera would only take the processor from what is being waited for.
            if not self.paced and any(map(_unready, (*self.status.swaps, *self.status.models))):
                self._due_s += 4 * STEP_S
            self.frames(answered=answered)

        return self._repeat(condition, go_on)

    def wait(self, condition):
        """With the camera paused."""
        return self._repeat(condition, lambda: self._read(0.05))

    def warm(self):
        """Until every model is ready, and the primary serves."""
        self.wait(lambda: self.model("primary") and self.model("primary").serving)
        return self.wait(lambda: self.status.cameras and all(model.phase == "ready" for model in self.status.models))

    def lost(self):
        self.wait(lambda: self.frame_id in self.timings)
        return [frame_id for frame_id in range(min(self.outputs), self.frame_id) if frame_id not in self.timings]

    def _at_rest(self):
        """Nothing else shows that a process has taken a frame that it does not answer."""
        workers = (model.pid for model in self.status.models if model.phase == "ready")
        return not any(map(_runnable, (self.daemon.pid, *workers)))

    def _repeat(self, condition, action):
        deadline_s = time.monotonic() + PATIENCE_S
        while not condition():
            assert time.monotonic() < deadline_s, f"it never came about:\n{self.status}"
            assert self.daemon.popen.poll() is None, self.daemon.log
            action()
        return self

    def _read(self, timeout_s):
        subscribers = self._consumer.subscribers
        for subscriber in zmq.select(list(subscribers.values()), [], [], timeout_s)[0]:
            event = decode(subscriber.recv())
            if subscriber is subscribers["modeldStatus"]:
                self.statuses.append(event.modeldStatus)
            elif subscriber is subscribers["modelV2"]:
                self.outputs[event.modelV2.frameId] = event
            else:
                self.timings[event.modeldTiming.frameId] = event.modeldTiming


def resident_mb(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


def own_mb(pid):
    """Without the camera's buffers. The loop's check for a black picture touches them one by one over minutes."""
    camera_kb = re.findall(r"memfd:visionipc.*\n(?:.*\n)*?Rss: +(\d+)", Path(f"/proc/{pid}/smaps").read_text())
    return resident_mb(pid) - sum(map(int, camera_kb)) * 1024 / 1e6


def descriptors(pid):
    """The fewest of several looks, since ZeroMQ opens one for an instant whenever it tries to reach a publisher."""
    return min(time.sleep(0.013) or len(list(Path(f"/proc/{pid}/fd").iterdir())) for _ in range(8))
