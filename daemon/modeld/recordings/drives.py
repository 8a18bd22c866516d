"""The ticks of any drive."""

import logging
from collections.abc import Callable, Generator, Sequence
from contextlib import closing

from modeld.recordings.clip import clip_ticks
from modeld.recordings.lead_in import LeadIn
from modeld.recordings.notes import Notes
from modeld.recordings.route import route_ticks
from modeld.recordings.sources import Clip, Drive
from modeld.recordings.ticks import ALL_FRAMES, DriveFrame, Footage, prefetched
from modeld.util.errors import InputError
from modeld.util.memory import reuse_freed_frames

OUT_OF_RANGE = "no frame has an id in the range of --frames"

log = logging.getLogger(__name__)


class OutOfRange(InputError):
    pass


def ticks_of(
    drive: Drive, footage: Footage, notes: Notes, lead_in: LeadIn | None = None
) -> Generator[DriveFrame, None, None]:
    """Decoded a few frames ahead. Raises `InputError` if there is none."""
    reuse_freed_frames()
    if footage.track and not isinstance(drive, Clip):
        notes.warn("--track applies only to plain videos, not to openpilot's segments")
    ticks = (
        clip_ticks(drive, footage, notes) if isinstance(drive, Clip) else route_ticks(drive, footage, notes, lead_in)
    )
    with closing(prefetched(ticks)) as ahead:
        if first := next(ahead, None):
            yield first
            yield from ahead
        elif footage.frames == ALL_FRAMES:
            raise InputError(f"{', '.join(drive.names)} has no video that can be decoded")
        else:
            raise OutOfRange(OUT_OF_RANGE)


def for_each(drives: Sequence[Drive], action: Callable[[Drive], None]) -> list[str]:
    """One bad drive does not stop the others. Logs the errors, and returns them."""
    errors, missed = [], []
    for drive in drives:
        try:
            action(drive)
        except OutOfRange as error:
            missed.append(str(error))
        except InputError as error:
            errors.append(str(error))
            log.error("%s", error)
    if len(missed) == len(drives):
        log.error("%s", missed[0])
        return missed[:1]
    return errors
