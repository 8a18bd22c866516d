"""The loop's connection to the camera server: from packets to pairs of frames."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing

from modeld.bus.sockets import Socket, Sockets, receive
from modeld.bus.visionipc import FRAME_ID, StreamBuffers, fetch_buffers, list_streams, parse_packet, socket_path
from modeld.core.arrays import Bytes
from modeld.core.errors import InputError, first_line
from modeld.core.geometry import Stream
from modeld.core.pairing import Frame, Pair, Pairer
from modeld.service.logs import repeats

ROAD_STREAMS = (Stream.NARROW, Stream.WIDE)
_REMEMBERED = 1200

log = logging.getLogger(__name__)


class Cameras:
    def __init__(self, sockets: Sockets, streams: Sequence[Stream] = ROAD_STREAMS) -> None:
        self._path = socket_path(sockets.bus)
        # Every packet is read: any may be a partner, and one that never came has another cause than one passed over.
        self.sockets: dict[Stream, Socket] = {
            stream: sockets.subscriber("frames", sockets.bus.stream_endpoint(stream), latest_only=False)
            for stream in streams
        }
        self._streams: dict[Stream, tuple[StreamBuffers, list[Bytes]]] = {}
        self._pairer = Pairer(two_cameras=False)
        self._descriptors = ExitStack()
        self.heard: deque[int] = deque(maxlen=_REMEMBERED)
        """The ids of the latest main frames, paired or not."""
        self.description = ""
        self.fault = ""
        """What is wrong with the cameras now, if anything is known to be."""

    @property
    def streams(self) -> list[StreamBuffers]:
        """Their descriptors stay open until the next change, for workers that start later."""
        return [buffers for buffers, _ in self._streams.values()]

    def start(self, attach: Callable[[Sequence[StreamBuffers]], None]) -> None:
        """`attach` is told of each change of buffers, before any frame in them is returned."""
        self._attach = attach
        self.refresh()
        if not self._streams:
            wanted = "the driver camera" if Stream.DRIVER in self.sockets else "a camera server"
            log.info("waiting for %s at %s", wanted, self._path)

    def refresh(self) -> None:
        """Follows the camera server as it starts, restarts or goes away."""
        with ExitStack() as stack:
            try:
                offered = sorted(map(Stream, list_streams(self._path) & set(self.sockets)))
                streams = [stack.enter_context(closing(fetch_buffers(self._path, stream))) for stream in offered]
                if [(s.stream, s.server_id) for s in streams] == [
                    (s.stream, s.server_id) for s, _ in self._streams.values()
                ]:
                    return
                mapped = {buffers.stream: (buffers, buffers.map()) for buffers in streams}
            except (InputError, OSError, ValueError) as error:
                if not isinstance(error, FileNotFoundError | ConnectionError):
                    log.warning("camera server at %s: %s", self._path, first_line(error), extra=repeats("camera"))
                if not self._streams:
                    return
                stack.close()
                streams, mapped = [], {}
            self._descriptors.close()
            self._descriptors = stack.pop_all()
        self._streams, self._pairer = mapped, Pairer(two_cameras=len(streams) == 2)
        self._attach(streams)
        sizes = [f"{s.stream.name.lower()} {s.layout.width}x{s.layout.height}" for s in streams]
        self.description = ", ".join(sizes)
        log.info("cameras: %s", self.description or f"gone; waiting for a camera server at {self._path}")

    def read(self, stream: Stream, now_ns: int) -> None:
        """Takes in the packets that are waiting."""
        while (data := receive(self.sockets[stream])) is not None:
            self._accept(stream, data, now_ns)

    def take(self) -> Pair | None:
        return self._pairer.take()

    def overwritten(self, pair: Pair) -> bool:
        """Whether the camera has reused either buffer."""
        for frame in pair:
            buffers, pixels = self._streams[frame.stream]
            if FRAME_ID.unpack_from(pixels[frame.buffer].data, buffers.length)[0] != frame.frame_id:
                return True
        return False

    def _accept(self, stream: Stream, data: bytes, now_ns: int) -> None:
        if (packet := parse_packet(data)) is None:
            log.warning("ignoring a frame packet of %d bytes", len(data), extra=repeats("packet"))
            return
        if not self._knows(stream, packet.server_id):
            self.refresh()
            if not self._knows(stream, packet.server_id):
                return
        buffers, pixels = self._streams[stream]
        if packet.buffer >= len(pixels):
            log.warning("ignoring a packet for buffer %d of %d", packet.buffer, len(pixels), extra=repeats("packet"))
            return
        if stream is min(self._streams):
            self.heard.append(packet.frame_id)
        self._pairer.add(
            Frame(stream, buffers.layout, packet.frame_id, packet.sof_ns, packet.eof_ns, packet.buffer, now_ns)
        )

    def _knows(self, stream: Stream, server_id: int) -> bool:
        return stream in self._streams and self._streams[stream][0].server_id == server_id
