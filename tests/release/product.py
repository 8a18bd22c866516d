"""Runs one checkout of modeld from outside: through its command, its bus and VisionIPC.

Only `modeld_msgs` is imported, so moving or renaming private code cannot affect this file.
"""

import contextlib
import json
import os
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path

import zmq

from modeld_msgs import Bus, decode, encode

ROOT = Path(__file__).parents[2]
RELEASE = "c833b0a"
STORED = ROOT / "tests" / "stored" / RELEASE
TIMEOUT_S = 180

NARROW, DRIVER, WIDE = 0, 1, 2
WIDTH, HEIGHT = 192, 120
OUTPUTS = ("modelV2", "drivingModelData", "cameraOdometry", "driverStateV2")


class Product:
    """The `modeld` command of a checkout. It runs in `folder`, with its own home and params there."""

    def __init__(self, folder, checkout=ROOT):
        self.folder, self.checkout = folder, checkout
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("MODELD_")}
        self.environment = inherited | {
            "PYTHONPATH": f"{checkout}/daemon:{checkout}/msgs",
            "MODELD_HOME": str(folder / "home"),
            "PARAMS_ROOT": str(folder / "params"),
            "MODELD_BUS": f"ipc://{folder}/bus",
            "MODELD_DEVICE": "cpu",
            "MODELD_BUNDLE_CATALOG": str(folder / "bundles.json"),
            **dict.fromkeys(("MODELD_MIRRORS", "MODELD_LFS_SERVERS", "MODELD_REPOSITORIES"), " "),  # no downloads
            "MODELD_STEP_DEADLINE": "60",
            "MODELD_SPARE_WORKER": "false",
            "MODELD_CAMERAS": f"{WIDTH}x{HEIGHT}",
        }

    def start(self, *arguments, variables=None, **options):
        """`arguments` are Python's."""
        environment = self.environment | {name: str(value) for name, value in (variables or {}).items()}
        command = [sys.executable, *map(str, arguments)]
        return subprocess.Popen(command, env=environment, cwd=self.folder, text=True, **options)

    def python(self, *arguments, codes=(0,), **variables):
        process = self.start(*arguments, variables=variables, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        try:
            output, self.log = process.communicate(timeout=TIMEOUT_S)
        finally:
            process.kill()
        assert process.returncode in codes, self.log
        return output

    def __call__(self, *arguments, **variables):
        return self.python("-m", "modeld", *arguments, **variables)

    def json(self, *arguments, **variables):
        return json.loads(self(*arguments, "--json", **variables))


class Camera(contextlib.ExitStack):
    """A VisionIPC server with three cameras."""

    _BUFFERS, _SERVER_ID, _LENGTH = 32, 7, WIDTH * HEIGHT * 3 // 2

    def __init__(self, bus, bind):
        super().__init__()
        streams = NARROW, DRIVER, WIDE
        self.publishers = {stream: bind(bus.stream_endpoint(stream)) for stream in streams}
        self._files = {stream: [os.memfd_create("frame") for _ in range(self._BUFFERS)] for stream in streams}
        self._sent = dict.fromkeys(streams, 0)
        for file in (file for files in self._files.values() for file in files):
            os.ftruncate(file, self._LENGTH + 8)
            self.callback(os.close, file)
        self._listener = self.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        self._listener.bind(f"{bus.folder}/visionipc_camerad")
        self._listener.listen()
        (thread := threading.Thread(target=self._serve, daemon=True)).start()
        self.callback(thread.join)
        self.callback(self._listener.shutdown, socket.SHUT_RDWR)

    def send(self, stream, frame_id, pixels, sof_ns, eof_ns):
        index = self._sent[stream] % self._BUFFERS
        self._sent[stream] += 1
        os.pwrite(self._files[stream][index], pixels.tobytes() + struct.pack("<Q", frame_id), 0)
        self.publishers[stream].send(struct.pack("<QQI4xQQ?7x", self._SERVER_ID, index, frame_id, sof_ns, eof_ns, True))

    def _serve(self):
        with contextlib.suppress(OSError):  # the listener was shut down
            while True:
                with self._listener.accept()[0] as client, contextlib.suppress(OSError, struct.error):
                    self._answer(client, *struct.unpack("<I", client.recv(4)))

    def _answer(self, client, request):
        if request in (0xFFFFFFFF, 4):
            client.send(struct.pack("<3I", *self._files))
        elif request in self._files:
            layout = self._LENGTH, self._LENGTH + 8, WIDTH, HEIGHT, WIDTH, WIDTH * HEIGHT, self._SERVER_ID
            records = [struct.pack("<QQ24xQQQQ16xQQ8x", *layout, index) for index in range(self._BUFFERS)]
            socket.send_fds(client, records, self._files[request])


class Daemon(contextlib.ExitStack):
    """`modeld run`, with a camera and a car. It returns once the model is ready for frames."""

    def __init__(self, product, *flags, **variables):
        super().__init__()
        self.events, self.status, self.status_ns = defaultdict(dict), None, 0
        self._publishers, self._poller = {}, zmq.Poller()
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            self.bus = Bus(f"ipc://{self.enter_context(tempfile.TemporaryDirectory(prefix='bus-'))}")
            self._context = zmq.Context()
            self.callback(self._context.destroy, linger=0)
            self.camera = self.enter_context(Camera(self.bus, self._bind))
            for service in (*OUTPUTS, "modeldStatus"):
                (subscriber := self._context.socket(zmq.SUB)).subscribe(b"")
                subscriber.connect(self.bus.endpoint(service))
                self._poller.register(subscriber, zmq.POLLIN)
                self.callback(subscriber.close)
            self.process = product.start("-m", "modeld", "run", "--bus", self.bus.address, *flags, variables=variables)
            self.callback(self.process.wait)
            self.callback(self.process.terminate)
            self.wait(lambda: self.status and self.status.cameras and self.ready)
            self.wait(lambda: self.camera.publishers[NARROW].poll(0) and self.camera.publishers[WIDE].poll(0))
            on_failure.pop_all()

    @property
    def ready(self):
        return any(model.serving and model.phase == "ready" for model in self.status.models)

    def tell(self, messages):
        """Sends each service's message, and waits until the status shows that the daemon has read them all."""
        for service in messages.keys() - self._publishers.keys():
            self._publishers[service] = self._bind(self.bus.endpoint(service))
            self.wait(lambda service=service: self._publishers[service].poll(0))
            self._publishers[service].recv()
        sent_ns = time.monotonic_ns()
        for service, fields in messages.items():
            self._publishers[service].send(encode(service, fields))

        def heard():
            known = (each for each in self.status.inputs if each.state != "missing")
            return {each.service for each in known if self.status_ns - each.age * 1e9 > sent_ns - 1e5}

        self.wait(lambda: messages.keys() <= heard())

    def wait(self, condition):
        deadline_s = time.monotonic() + TIMEOUT_S
        while not condition():
            assert self.process.poll() is None, "the daemon ended"
            assert time.monotonic() < deadline_s, f"timed out:\n{self.status}"
            for subscriber, _ in self._poller.poll(20):
                event = decode(subscriber.recv())
                if (service := event.which()) == "modeldStatus":
                    self.status, self.status_ns = event.modeldStatus, event.logMonoTime
                else:
                    self.events[service][getattr(event, service).frameId] = event

    def _bind(self, endpoint):
        publisher = self._context.socket(zmq.XPUB)
        publisher.setsockopt(zmq.XPUB_VERBOSE, 1)  # it becomes readable once for each subscriber
        publisher.bind(endpoint)
        return publisher
