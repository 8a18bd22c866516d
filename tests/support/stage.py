"""A camera, a car and a consumer, worked by hand, for a daemon under test."""

import contextlib

import zmq

from modeld.bus.camera_server import CameraServer
from modeld.bus.outputs import OUTPUT_SERVICES, TIMING_SERVICE
from modeld.bus.sockets import Sockets
from modeld.core.behaviour import STEP_NS
from modeld.core.geometry import Stream
from modeld.core.nv12 import Nv12
from modeld_msgs import decode, encode
from tests.support.frames import scene_image

TIMEOUT_MS = 60_000
SMALL = Nv12.padded(482, 302)
BOTH = {Stream.NARROW: SMALL, Stream.WIDE: SMALL}


class Handshaking(Sockets):
    """Its publishers can tell when a subscriber has joined, so that no test sleeps through ZeroMQ's start."""

    def _open(self, kind):
        return super()._open(zmq.XPUB if kind == zmq.PUB else kind)


def await_subscriber(publisher):
    assert publisher.poll(TIMEOUT_MS), "nobody subscribed"
    publisher.recv()


class Consumer:
    """Make it once the daemon has bound its sockets."""

    def __init__(self, sockets, services=(*OUTPUT_SERVICES, TIMING_SERVICE)):
        self.subscribers = {name: sockets._open(zmq.SUB) for name in services}
        for name, subscriber in self.subscribers.items():
            subscriber.subscribe(b"")
            with subscriber.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED) as monitor:
                subscriber.connect(sockets.bus.endpoint(name))
                assert monitor.poll(TIMEOUT_MS), f"nobody publishes {name}"
                subscriber.disable_monitor()

    def event(self, service="modelV2"):
        assert self.subscribers[service].poll(TIMEOUT_MS), f"no {service} came"
        return decode(self.subscribers[service].recv())

    def until(self, frame_id, service="modelV2"):
        """Every event up to that frame's."""
        events = [self.event(service)]
        while getattr(events[-1], service).frameId != frame_id:
            events.append(self.event(service))
        return events


class Camera(contextlib.ExitStack):
    def __init__(self, bus, layouts=BOTH, buffers=18):
        super().__init__()
        self.layouts = layouts
        self.server = self.enter_context(CameraServer(self.enter_context(Handshaking(bus)), layouts, buffers))
        self.publishers = self.server._publishers

    def await_daemon(self):
        for publisher in self.publishers.values():
            await_subscriber(publisher)
        return self

    def image(self, stream, frame_id):
        return scene_image(self.layouts[stream], 3 * frame_id + stream)

    def send(self, frame_id, streams=None):
        for stream in streams or self.layouts:
            pixels = self.image(stream, frame_id).pixels
            self.server.next_image(stream).pixels[: pixels.size] = pixels
        for stream in streams or self.layouts:
            self.server.announce(stream, frame_id, frame_id * STEP_NS, frame_id * STEP_NS + 18_000_000)


class Car:
    def __init__(self, sockets):
        self._sockets, self._publishers = sockets, {}

    def send(self, service, fields):
        if service not in self._publishers:
            self._publishers[service] = self._sockets.publisher(service)
            await_subscriber(self._publishers[service])
        self._publishers[service].send(fields if isinstance(fields, bytes) else encode(service, fields))
