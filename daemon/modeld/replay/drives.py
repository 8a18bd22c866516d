"""The ticks of any drive."""

from collections.abc import Generator
from contextlib import closing

from modeld.core.errors import InputError
from modeld.engines.processes import reuse_freed_frames
from modeld.replay.clip import clip_ticks
from modeld.replay.notes import Notes
from modeld.replay.route import route_ticks
from modeld.replay.sources import Clip, Drive
from modeld.replay.ticks import ALL_FRAMES, Footage, Tick, prefetched


def ticks_of(drive: Drive, footage: Footage, notes: Notes) -> Generator[Tick, None, None]:
    """Decoded a few frames ahead. Raises `InputError` if there is none."""
    reuse_freed_frames()
    ticks = clip_ticks(drive, footage, notes) if isinstance(drive, Clip) else route_ticks(drive, footage, notes)
    with closing(prefetched(ticks)) as ahead:
        if (first := next(ahead, None)) is None:
            why = (
                "no video that can be decoded"
                if footage.frames == ALL_FRAMES
                else "no frame with an id in the range of --frames"
            )
            raise InputError(f"{', '.join(drive.names)} has {why}")
        yield first
        del first
        yield from ahead
