"""The relay process: decodes the frames of a camera on another machine, and serves them here through VisionIPC."""

import logging
import time
from collections.abc import Sequence

import zmq

from modeld.bus.camera_server import CameraServer
from modeld.bus.encode_data import BACKLOG, VIDEO_SERVICES, EncodedFrame, unpack
from modeld.bus.sockets import Sockets, receive
from modeld.bus.video_codec import DecodedFrame, VideoDecoder
from modeld.core.geometry import Stream
from modeld.live.cameras import ROAD_STREAMS
from modeld.settings import Settings
from modeld.util.logs import logging_to, repeats
from modeld.util.memory import reuse_freed_frames
from modeld.util.process import BEAT_S, Parent
from modeld_msgs import MessageError

_SILENCE_S = 5

log = logging.getLogger(__name__)


class _Relay:
    def __init__(self, remote: Sockets, server: CameraServer, streams: Sequence[Stream]) -> None:
        self._server, self._address, self._poller = server, remote.bus.address, remote.poller()
        self._subscribers = {
            stream: remote.subscriber(VIDEO_SERVICES[stream], latest_only=False, backlog=BACKLOG) for stream in streams
        }
        self._decoders = {stream: VideoDecoder() for stream in streams}
        for subscriber in self._subscribers.values():
            self._poller.register(subscriber, zmq.POLLIN)

    def serve(self, loop: Parent) -> None:
        """Runs until the loop closes its connection."""
        self._poller.register(loop.fileno(), zmq.POLLIN)
        log.info("listening for frames from %s", self._address)
        received_s = time.monotonic()
        while loop.fileno() not in (ready := dict(self._poller.poll(int(1000 * BEAT_S)))):
            loop.beat()
            if ready:
                received_s = time.monotonic()
            elif time.monotonic() - received_s >= _SILENCE_S:
                received_s = time.monotonic()
                remedy = "check that it sends them, and the `port_scheme` and `renamed_services` settings"
                log.warning("no frames come from %s; %s", self._address, remedy, extra=repeats("silence"))
            for stream in self._subscribers:
                for encoded in self._receive(stream):
                    try:
                        for frame in self._decoders[stream].decode(encoded):
                            self._publish(stream, frame)
                    except MessageError as error:
                        _ignore(stream, f"{error}; waiting for a keyframe")

    def _receive(self, stream: Stream) -> list[EncodedFrame]:
        """The waiting frames, from the last keyframe on. So a slow decoder drops frames, and does not fall behind."""
        frames: list[EncodedFrame] = []
        for _ in range(2 * BACKLOG):
            if (message := receive(self._subscribers[stream])) is None:
                break
            try:
                encoded = unpack(stream, message)
                frames = [encoded] if encoded.keyframe else [*frames, encoded]
            except MessageError as error:
                _ignore(stream, str(error))
        return frames

    def _publish(self, stream: Stream, frame: DecodedFrame) -> None:
        layouts, encoded = self._server.layouts, frame.source
        if layouts.get(stream) != frame.layout:
            self._server.restart(layouts | {stream: frame.layout})
        self._server.next_image(stream).fill(frame.luma, frame.chroma)
        self._server.announce(stream, encoded.frame_id, encoded.sof_ns, encoded.eof_ns)


def _ignore(stream: Stream, cause: str) -> None:
    service = VIDEO_SERVICES[stream]
    log.warning("ignoring a %s message: %s", service, cause, extra=repeats(service))


@logging_to(logging.StreamHandler())
def main(loop: Parent) -> None:
    if not isinstance(settings := loop.receive()[0], Settings) or not settings.remote_endpoints:
        return
    reuse_freed_frames()
    streams = (*ROAD_STREAMS, Stream.DRIVER) if settings.driver_model else ROAD_STREAMS
    with (
        Sockets(settings.remote_endpoints) as remote,
        Sockets(settings.endpoints) as local,
        CameraServer(local, {}, later=streams) as server,
    ):
        _Relay(remote, server, streams).serve(loop)
