"""How a replay uses its GPUs: which cards, how many workers, and how many drives and decoders each worker gets."""

import math
from typing import NamedTuple

DRIVE_BYTES = 1 << 30
"""About what one drive takes on the card: two full-size cameras' decoders, and the frames that they decode ahead."""

# These were the fastest on an H100. The GPU switches between processes slowly, so more workers gain nothing.
_DRIVES_A_CARD = 16
_WORKERS_A_CARD, _WORKERS_FOR_LARGE = 4, 2
_LARGE_MODEL_BYTES = 200 << 20
_STREAMS_A_CARD = 12  # its seven decoders are then 97 % busy, against 89 % with 8
_MAX_STREAMS = 6  # in one worker, more take longer to open than they save


class GpuShare(NamedTuple):
    """One worker's part of its card."""

    drives: int = 1
    streams: int = _MAX_STREAMS
    """How many keyframe groups it decodes at once."""
    workers: int = 1
    """On the same card."""


def worker_count(cards: int, cores: int, model_bytes: int) -> int:
    """Python's lock limits one worker, so a small model needs many. A large one gains more from larger batches."""
    most = _WORKERS_FOR_LARGE if model_bytes > _LARGE_MODEL_BYTES else _WORKERS_A_CARD
    return cards * max(1, min(most, cores // cards // 2))


def gpu_share(workers: int, cards: int, tasks: int) -> GpuShare:
    workers = min(workers, tasks)
    on_card = math.ceil(workers / cards)
    drives = min(math.ceil(tasks / workers), math.ceil(_DRIVES_A_CARD / on_card))
    return GpuShare(drives, min(_MAX_STREAMS, math.ceil(_STREAMS_A_CARD / on_card)), on_card)
