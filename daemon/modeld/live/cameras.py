"""From the camera server's packets to pairs of frames, whatever the cameras do."""

import logging
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, wait
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from modeld.bus.sockets import Socket, Sockets, has_message, receive
from modeld.bus.visionipc import MappedStreams, Packet, StreamBuffers, ask_for_buffers, parse_packet, socket_path
from modeld.core.geometry import Stream
from modeld.core.pairing import Frame, FramePair, Pairer, StreamChecker, StreamFault
from modeld.core.timing import passed_over
from modeld.util.errors import InputError, first_line
from modeld.util.logs import Faults, repeats

ROAD_STREAMS = (Stream.NARROW, Stream.WIDE)
_REMEMBERED = 1200
_PACKETS_AT_ONCE = 256
_SILENCE_NS, _FIRST_SILENCE_NS, _WIDE_SILENCE_NS = 1_000_000_000, 5_000_000_000, 110_000_000
_SHORTEST_DRIVE_NS = 1_000_000_000
_LAGGING_PAIRS = 5
_RECENT, _OFTEN, _OFTEN_WITHIN_NS = 16, 3, 2_000_000_000

log = logging.getLogger(__name__)


class Cameras:
    _taken: Frame | None

    def __init__(self, sockets: Sockets, streams: Sequence[Stream] = ROAD_STREAMS) -> None:
        # Every packet is read: any may be a partner, and one that never came has another cause than one passed over.
        self.sockets: dict[Stream, Socket] = {
            stream: sockets.subscriber("frames", sockets.bus.stream_endpoint(stream), latest_only=False)
            for stream in streams
        }
        self.heard: deque[Frame] = deque(maxlen=_REMEMBERED)
        """The latest main frames, paired or not."""
        self.description = ""
        self.faults = Faults(log)
        self._link = CameraLink(socket_path(sockets.bus), streams, self.faults, self._changed, self._accept)
        self._restart_after_ns = self._lagging = 0
        self._forget_frames()

    @property
    def streams(self) -> list[StreamBuffers]:
        """Their descriptors stay open until the next change, for workers that start later."""
        return [mapped.buffers for mapped in self._link.streams.values()]

    @property
    def fault(self) -> str:
        """What is wrong with the cameras now, if anything is known to be."""
        return self._link.fault or self.faults.current

    def start(self, attach: Callable[[Sequence[StreamBuffers]], None]) -> None:
        """`attach` is told of each new drive and its buffers, before any frame of it is returned."""
        self._attach = attach
        self.refresh()
        if not self._link.streams:
            wanted = "the driver camera" if Stream.DRIVER in self.sockets else "a camera server"
            log.info("waiting for %s at %s", wanted, self._link.path)

    def refresh(self) -> None:
        """Finds out why no frames come. Call it twice a second while none do."""
        self._link.ask()
        if not self._link.streams or self._link.fault:
            return
        if latest := self._cadences[self._main].latest:
            if time.monotonic_ns() - latest.received_ns > _SILENCE_NS:
                self._report(self._main, "silence", f"has stopped after frame {latest.frame_id}; waiting for it")
        elif time.monotonic_ns() - self._began_ns > _FIRST_SILENCE_NS:
            self._report(self._main, "mute", "is there, but announces no frame; check --transport and the ports")

    def read(self, stream: Stream, now_ns: int) -> None:
        """Takes in the packets that are waiting, but never so many that a flood would keep it."""
        subscriber = self.sockets[stream]
        for _ in range(_PACKETS_AT_ONCE):
            if (data := receive(subscriber)) is None:
                return
            if (packet := parse_packet(data)) is None:
                self.faults.report("packet", f"ignoring a frame packet of {len(data)} bytes; it should have 48")
            elif self._link.knows(stream, packet):
                self._accept(stream, packet, now_ns)
            else:
                self._link.hold(Arrival(stream, packet, now_ns))
            if not has_message(subscriber):
                return
        self._report(stream, "flood", f"floods us with over {_PACKETS_AT_ONCE} packets at once; taking the newest")

    def take(self) -> FramePair | None:
        self._link.collect()
        if (pair := self._pairer.take()) and len(self._link.streams) == 2:
            self._lagging = 0 if pair.main is self.heard[-1] else self._lagging + 1  # `heard` has no repeated packets
            if self._pairer.alone or self._lagging >= _LAGGING_PAIRS:
                self._blame_wide(pair)
            last, self._taken = self._taken, pair.main
            if last and pair.main.frame_id != last.frame_id + 1:
                self._count_unpaired(last, pair.main)
        return pair

    def overwritten(self, pair: FramePair) -> bool:
        """Whether the camera has reused either buffer, or may have begun to."""
        streams, (main, extra) = self._link.streams, pair
        return streams[main.stream].may_be_overwritten(main) or streams[extra.stream].may_be_overwritten(extra)

    def _accept(self, stream: Stream, packet: Packet, now_ns: int) -> None:
        buffers, pixels, _ = self._link.streams[stream]
        if packet.buffer >= len(pixels):
            self.faults.report("buffer", f"ignoring a packet for buffer {packet.buffer} of {len(pixels)}")
            return
        frame = Frame(stream, buffers.layout, packet.frame_id, packet.sof_ns, packet.eof_ns, packet.buffer, now_ns)
        if found := self._cadences[stream].check(frame):
            slip, text = found
            if stream is self._main:  # those of the wide one matter only if it then makes no partner
                self._report(stream, slip.name, text)
            if slip is StreamFault.DUPLICATE:
                return
            if slip is StreamFault.IDS_RESTART and stream is self._main:
                self._restart_drive(now_ns)
        if stream is self._main:
            self.heard.append(frame)
            self._link.fault = ""
        self._pairer.add(frame)

    def _restart_drive(self, now_ns: int) -> None:
        self.heard.clear()
        if now_ns >= self._restart_after_ns:  # attaching is slow, and ids may go back on every frame
            self._restart_after_ns = now_ns + _SHORTEST_DRIVE_NS
            self._attach(self.streams)

    def _changed(self) -> None:
        self._forget_frames()
        self._attach(streams := self.streams)
        self.description = ", ".join(f"{s.stream.name.lower()} {s.layout.width}x{s.layout.height}" for s in streams)
        if streams:
            log.info("cameras: %s", self.description)
        else:
            log.warning("cameras: gone; waiting for a camera server at %s", self._link.path)

    def _forget_frames(self) -> None:
        self._main = min(self._link.streams, default=Stream.NARROW)
        self._pairer = Pairer(two_cameras=len(self._link.streams) == 2)
        self._cadences: dict[Stream, StreamChecker] = defaultdict(StreamChecker)
        self._taken = None
        self._unpaired_ns: deque[int] = deque(maxlen=_OFTEN)
        self._began_ns = time.monotonic_ns()
        self.heard.clear()

    def _count_unpaired(self, last: Frame, main: Frame) -> None:
        if not self._pairer.alone and passed_over(last, main, islice(reversed(self.heard), _RECENT))[0]:
            self._unpaired_ns.append(main.received_ns)
            if len(self._unpaired_ns) == _OFTEN and main.received_ns - self._unpaired_ns[0] < _OFTEN_WITHIN_NS:
                self._report(Stream.WIDE, "slow", "sends too few frames, so some of the narrow one's are dropped")

    def _blame_wide(self, pair: FramePair) -> None:
        wide, main = self._cadences[Stream.WIDE].latest, pair.main
        if not self._pairer.alone:
            # A busy loop reads both packets at once. Then only the newer main frames show the lag.
            lag_ms = max(pair.extra.received_ns - main.received_ns, self.heard[-1].sof_ns - main.sof_ns) / 1e6
            self._report(Stream.WIDE, "lag", f"lags by {lag_ms:.0f} ms, and so does every output")
        elif wide is None or main.received_ns - wide.received_ns > _WIDE_SILENCE_NS:
            self._report(Stream.WIDE, "stopped", "has stopped; the narrow one feeds both views")
        else:
            lag_s = (main.sof_ns - wide.sof_ns) / 1e9
            how = f"is {abs(lag_s):.3g} s {'behind' if lag_s > 0 else 'ahead'}"
            self._report(Stream.WIDE, "apart", f"{how}; the narrow one feeds both views")

    def _report(self, stream: Stream, subject: str, text: str) -> None:
        self.faults.report(f"{stream} {subject}", f"the {stream.name.lower()} camera {text}")


# Follows the camera server as it starts, restarts, stalls or goes away.


_HELD_PACKETS = 8
_PROMPT_ANSWER_S = 0.02
"""A server that answered last time is waited for this long, so that the first frame of its next run is not late."""
_ASK_AGAIN_NS = 500_000_000


class Arrival(NamedTuple):
    stream: Stream
    packet: Packet
    received_ns: int


class CameraLink:
    def __init__(
        self,
        path: Path,
        wanted: Collection[Stream],
        faults: Faults,
        changed: Callable[[], None],
        accept: Callable[[Stream, Packet, int], None],
    ) -> None:
        """`changed` is told when `streams` has, and only then is `accept` given the packets that were held for them."""
        self.path, self._wanted, self._faults, self._changed, self._accept = path, wanted, faults, changed, accept
        self.streams: MappedStreams = {}
        self.fault = ""
        self._answer: Future[MappedStreams | None] | None = None
        self._stalled = False
        self._held: deque[Arrival] = deque(maxlen=_HELD_PACKETS)
        self._asked_about: set[int] = set()
        self._ask_after_ns = 0

    def knows(self, stream: Stream, packet: Packet) -> bool:
        return stream in self.streams and self.streams[stream].buffers.server_id == packet.server_id

    def hold(self, arrival: Arrival) -> None:
        """Keeps a packet of an unknown server, until that has been asked for its buffers."""
        self._held.append(arrival)
        if arrival.received_ns >= self._ask_after_ns and not self._answer:
            self.ask()

    def ask(self) -> None:
        self.collect()
        if not self._answer:
            known = {stream: mapped.buffers.server_id for stream, mapped in self.streams.items()}
            self._answer = ask_for_buffers(self.path, self._wanted, known)
            self._asked_about = {arrival.packet.server_id for arrival in self._held}
            wait([self._answer], 0 if self._stalled else _PROMPT_ANSWER_S)
            self.collect()

    def collect(self) -> None:
        """Acts on the server's answer, if one has come."""
        if not (answer := self._answer) or not answer.done():
            return
        self._answer, self.fault, self._stalled = None, "", isinstance(answer.exception(), TimeoutError)
        try:
            offer = answer.result()
        except (FileNotFoundError, ConnectionError):
            offer = {}
        except (InputError, OSError, ValueError) as error:
            self.fault = f"the camera server at {self.path} is unusable: {first_line(error)}; restart it"
            log.warning("%s", self.fault, extra=repeats(self.fault))
            offer = None if self._stalled else {}  # a stalled one may go on with the same buffers
        if offer is not None and (offer or self.streams):
            self._adopt(offer)
        self._release()

    def _adopt(self, offer: MappedStreams) -> None:
        replaced, self.streams = [mapped.buffers for mapped in self.streams.values()], offer
        if 0 < len(offer) <= len(replaced):  # one that has gained a stream, as the relay does, is still starting
            self._faults.report("restart", "the camera server has restarted; starting a new drive")
        self._changed()
        for buffers in replaced:
            buffers.close()

    def _release(self) -> None:
        held, self._held = self._held, deque(maxlen=_HELD_PACKETS)
        for arrival in held:
            if self.knows(arrival.stream, arrival.packet):
                self._accept(*arrival)
            elif arrival.packet.server_id not in self._asked_about:  # its server may have started since we asked
                self._held.append(arrival)
            else:
                self._ask_after_ns = time.monotonic_ns() + _ASK_AGAIN_NS
                if not self.fault:
                    self._faults.report("stranger", f"ignoring frame packets that are not from a server at {self.path}")
