"""Decodes H.264 and HEVC on an NVIDIA GPU, and leaves the frames there.

One stream keeps only one of a card's decoders busy. So a video is cut at keyframes, and the pieces are decoded at once.
"""

import gc
import re
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Self, TypeAlias

import av
from av.codec.hwaccel import HWAccel

from modeld.core.nv12 import DeviceImage, Image, Nv12
from modeld.engines.cuda.shared_gpu import SharedGpu
from modeld.util.errors import DeviceError

Packet: TypeAlias = "av.Packet[av.VideoStream]"

_MIN_PACKETS, _MAX_PACKETS = 12, 40
"""In one piece. A longer keyframe group is split, and its pieces take turns on one decoder."""
_MAX_KINDS = 3
"""Decoders are kept for so many kinds of stream. Videos from many encoders would otherwise fill the memory."""
_FRAME_THREADS = 3
"""With fewer, FFmpeg waits for each picture before it submits the next, and the card's decoder idles in between."""
_HEADER_BYTES = 4096  # parameter sets and the first slice's header lie well within this
_START_CODE = re.compile(b"\0\0\0?\1")


class _UnitTypes(NamedTuple):
    """Of a codec's NAL units."""

    shift: int
    mask: int
    slices: range
    idr: tuple[int, ...]
    parameter_sets: tuple[int, ...]


CODECS = {
    "h264": _UnitTypes(0, 0x1F, range(1, 6), (5,), (7, 8)),
    "hevc": _UnitTypes(1, 0x3F, range(32), (19, 20), (32, 33, 34)),
}


class Stream(NamedTuple):
    """What a decoder has to know before the first packet."""

    codec: str
    extradata: bytes
    reorders: bool
    """Whether it has B-frames."""

    @classmethod
    def of(cls, track: av.VideoStream) -> Self:
        if (codec := track.codec_context) is None or codec.name not in CODECS:
            raise Unsupported("it is not H.264 or HEVC")
        return cls(codec.name, codec.extradata or b"", codec.has_b_frames)

    @property
    def threads(self) -> int:
        """Each after the first delays the pictures by one. Reordering does that already."""
        return 1 if self.reorders else _FRAME_THREADS


class Piece(NamedTuple):
    packets: list[Packet]
    independent: bool
    """Whether any decoder of the stream can decode it. Otherwise it needs the one that decoded the piece before."""
    releases: bool
    """Whether its decoder may go on to another piece, of any video."""
    drains: bool
    """Whether no piece continues it, so that its decoder must give up the pictures that it holds."""


class Unsupported(Exception):
    """The processor must decode the rest of this video. The text says why."""


def on_the_processor(reason: str) -> str:
    """The warning names no file, so that it is shown once."""
    return f"some video is decoded on the processor, which is slower, because {reason}"


def _units(data: bytes, *, length_prefixed: bool) -> Iterator[bytes]:
    if not length_prefixed:
        yield from filter(None, _START_CODE.split(data))
    while length_prefixed and len(data) > 4:
        end = 4 + int.from_bytes(data[:4])
        yield data[4:end] or b"\0"
        data = data[end:]


def _keyframe(data: bytes, stream: Stream) -> tuple[bool, bool]:
    """Whether it is an IDR picture, and whether it brings parameter sets that the stream did not start with."""
    types, changes = CODECS[stream.codec], False
    for unit in _units(data, length_prefixed=stream.extradata[:1] == b"\1"):
        if (kind := unit[0] >> types.shift & types.mask) in types.slices:
            return kind in types.idr, changes
        changes |= kind in types.parameter_sets and unit.rstrip(b"\0") not in stream.extradata
    return False, changes


def pieces(packets: Iterable[Packet], stream: Stream) -> Iterator[Piece]:
    held, independent, splittable = list[Packet](), False, not stream.reorders
    for packet in packets:
        if not packet.size:
            break
        if packet.is_corrupt:
            raise Unsupported("it is damaged")
        fresh = False
        if packet.is_keyframe and splittable:
            fresh, changes = _keyframe(bytes(memoryview(packet)[:_HEADER_BYTES]), stream)
            splittable, fresh = not changes, fresh and not changes
        if len(held) >= (_MIN_PACKETS if fresh else _MAX_PACKETS):
            yield Piece(held, independent, releases=fresh, drains=fresh)
            held = []
        independent = independent if held else fresh
        held.append(packet)
    if held:
        yield Piece(held, independent, releases=splittable, drains=True)


class _Decoded(NamedTuple):
    frames: deque[av.VideoFrame]
    decoder: av.VideoCodecContext | None = None
    delayed: int = 0
    """How many pictures are still in that decoder."""


class GpuDecoders:
    """All of a process's decoders on one GPU.

    Opening one takes 60 ms, and the driver opens only one at a time. So there are few, and all videos share them.
    """

    def __init__(self, gpu: SharedGpu, streams: int) -> None:
        """At most `streams` pieces are decoded at once."""
        self._gpu, self._streams, self._videos, self._opened = gpu, streams, 0, 0
        self._idle: dict[Stream, list[av.VideoCodecContext]] = {}
        self._turns, self._lock = threading.Semaphore(streams), threading.Lock()
        self._preparing: threading.Thread | None = None

    def prepare(self, path: Path) -> None:
        """Opens the decoders for videos like this one in the background, if none has been opened yet."""
        with self._lock:
            if not self._preparing and not self._opened and not self._videos:
                self._turns = threading.Semaphore(0)
                self._preparing = threading.Thread(target=self._prepare, args=[path], daemon=True)
                self._preparing.start()

    def frames(self, packets: Iterable[Packet], stream: Stream) -> Generator[av.VideoFrame, None, None]:
        """Raises at any fault, since only the processor's decoder can tell what is wrong and go on."""
        ahead, latest = deque[Future[_Decoded]](), None
        with self._lock:
            self._videos += 1
        try:
            with ThreadPoolExecutor(self._streams + 1) as threads:
                for piece in pieces(packets, stream):
                    ahead.append(latest := threads.submit(self._decode, piece, stream, latest))
                    while len(ahead) > -(-self._streams // self._videos):
                        yield from _drained(ahead.popleft())
                while ahead:
                    yield from _drained(ahead.popleft())
        finally:
            with self._lock:
                self._videos -= 1

    def image(self, frame: av.VideoFrame) -> DeviceImage:
        luma, chroma = frame.planes
        layout = _layout(frame.width, frame.height, luma.line_size, chroma.buffer_ptr - luma.buffer_ptr)
        return DeviceImage(luma.buffer_ptr, layout, self._gpu.ordinal, partial(self._download, frame, layout))

    def release(self) -> None:
        """Frees the memory of the decoders that are not in use."""
        with self._lock:
            self._idle.clear()
        gc.collect()  # a frame whose side data was read is in a cycle, and keeps its decoder's pool

    def close(self) -> None:
        """Frames that are still in use stay valid."""
        self._opened = self._streams  # which ends the preparing
        if self._preparing:
            self._preparing.join()
        self._idle.clear()

    def _open(self, stream: Stream) -> av.VideoCodecContext:
        # In the current context, because FFmpeg refuses a primary context that PyTorch has already made.
        options: dict[str, object] = {"primary_ctx": "0", "current_ctx": "1"}
        hardware = HWAccel("cuda", allow_software_fallback=False, options=options, is_hw_owned=True)
        with self._gpu.current():
            decoder = av.VideoCodecContext.create(stream.codec, "r", hardware)
        assert isinstance(decoder, av.VideoCodecContext)
        if not decoder.is_hwaccel:
            raise Unsupported("PyAV's FFmpeg was built without NVDEC")
        return decoder

    def _prepare(self, path: Path) -> None:
        """Each decoder that it has opened gives a turn. A piece that opened its own would wait for all the others.

        A decoder opens at its first picture. Whatever fails here fails again in `frames`, which reports it.
        """
        turns = self._streams
        try:
            with suppress(av.FFmpegError, OSError, LookupError, DeviceError, Unsupported):
                with av.open(f"file:{path}", metadata_errors="ignore") as container:
                    stream, first = Stream.of(container.streams.video[0]), list(islice(container.demux(video=0), 1))
                for piece in pieces(first, stream):
                    while piece.independent and self._opened < self._streams:
                        self._run(piece, stream, None, 0)
                        self._turns.release()
                        turns -= 1
        finally:
            for _ in range(turns):
                self._turns.release()

    def _decode(self, piece: Piece, stream: Stream, before: Future[_Decoded] | None) -> _Decoded:
        _, decoder, delayed = before.result() if before and not piece.independent else _Decoded(deque())
        with self._turns:
            with self._lock:
                if decoder is None and (idle := self._idle.get(stream)):
                    # A video that starts without an IDR picture needs a new one. That replaces a used one.
                    used = idle.pop()
                    decoder = used if piece.independent else None
            return self._run(piece, stream, decoder, delayed)

    def _run(self, piece: Piece, stream: Stream, decoder: av.VideoCodecContext | None, delayed: int) -> _Decoded:
        if decoder is None:
            self._opened += 1
            decoder = self._open(stream)
            decoder.extradata, decoder.thread_type, decoder.thread_count = stream.extradata, "FRAME", stream.threads
        packets = [*piece.packets, None] if piece.drains else piece.packets
        frames = deque(frame for packet in packets for frame in decoder.decode(packet))
        if any(frame.is_corrupt for frame in frames):  # its decoder could spoil the next video too
            raise Unsupported("it is damaged")
        delayed += sum(not packet.is_discard for packet in piece.packets) - len(frames)
        if not stream.reorders and delayed not in range(1 if piece.drains else stream.threads):
            raise Unsupported("its packets do not hold one picture each")
        if not piece.releases:
            return _Decoded(frames, decoder, delayed)
        decoder.flush_buffers()
        with self._lock:
            self._idle[stream] = [*self._idle.pop(stream, ()), decoder]
            while len(self._idle) > _MAX_KINDS:
                del self._idle[next(iter(self._idle))]
        return _Decoded(frames)

    def _download(self, frame: av.VideoFrame, layout: Nv12) -> Image:
        with self._gpu.current():
            return Image(self._gpu.download(frame.planes[0].buffer_ptr, layout.used_bytes), layout)


_layout = lru_cache(64)(Nv12)


def _drained(piece: Future[_Decoded]) -> Iterator[av.VideoFrame]:
    """Lets go of each frame at once, so that its memory is free for the next."""
    frames = piece.result().frames
    while frames:
        yield frames.popleft()
