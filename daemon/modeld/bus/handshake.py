"""Asks a camera server for its buffers, on a thread: the server may take any time, and the loop has none."""

import threading
from collections.abc import Collection, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, Self

from modeld.bus.visionipc import StreamBuffers, fetch_streams
from modeld.core.arrays import Bytes
from modeld.core.geometry import Stream
from modeld.core.pairing import Frame


class Mapped(NamedTuple):
    buffers: StreamBuffers
    pixels: list[Bytes]
    labels: list[memoryview]
    """Each buffer's frame id, as a sequence of one."""

    @classmethod
    def of(cls, buffers: StreamBuffers) -> Self:
        pixels = buffers.map()
        return cls(buffers, pixels, [each[buffers.length :].data.cast("Q") for each in pixels])

    def may_have_lost(self, frame: Frame) -> bool:
        """comma's server names a frame only once it is written, so a buffer whose turn has come is suspect too."""
        labels, buffer, frame_id = self.labels, frame.buffer, frame.frame_id
        return labels[buffer][0] != frame_id or labels[buffer - 1][0] == frame_id + len(labels) - 1 > frame_id


Offer = dict[Stream, Mapped]


def ask_for_buffers(path: Path, wanted: Collection[Stream], known: Mapping[Stream, int]) -> Future[Offer | None]:
    """`known` has the server's id for each stream in use. The answer is None if they are still all there is."""
    answer: Future[Offer | None] = Future()

    def ask() -> None:
        try:
            answer.set_result(_fetch(path, wanted, known))
        except Exception as error:  # it is raised again for whoever reads the answer
            answer.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()
    return answer


def _fetch(path: Path, wanted: Collection[Stream], known: Mapping[Stream, int]) -> Offer | None:
    with ExitStack() as stack:
        streams = fetch_streams(path, wanted, stack)
        if {buffers.stream: buffers.server_id for buffers in streams} == known:
            return None
        offer = {buffers.stream: Mapped.of(buffers) for buffers in streams}
        stack.pop_all()
        return offer
