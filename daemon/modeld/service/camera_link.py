"""Follows the camera server as it starts, restarts, stalls or goes away."""

import logging
import time
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from pathlib import Path
from typing import NamedTuple

from modeld.bus.handshake import Offer, ask_for_buffers
from modeld.bus.visionipc import Packet
from modeld.core.errors import InputError, first_line
from modeld.core.geometry import Stream
from modeld.service.faults import Faults
from modeld.service.logs import repeats

_HELD_PACKETS = 8
_PROMPT_ANSWER_S = 0.02
"""A server that answered last time is waited for this long, so that the first frame of its next run is not late."""
_ASK_AGAIN_NS = 500_000_000

log = logging.getLogger(__name__)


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
        self.streams: Offer = {}
        self.fault = ""
        self._answer: Future[Offer | None] | None = None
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

    def _adopt(self, offer: Offer) -> None:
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
