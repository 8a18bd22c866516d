"""Writes a segment's log in openpilot's format."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import capnp
import zstandard

from modeld.core.behaviour import STEP_NS
from modeld.recordings.logs import SIGNATURE
from modeld.recordings.sources import SEGMENT_FILES
from modeld.replay.steps import ReplayStep
from modeld.util.errors import InputError
from modeld.util.files import replacing
from modeld_msgs import MessageError, decode, encode, service_of, split_log

LOG_NAME = "rlog.zst"
_KEPT_INPUTS = ("carState", "carControl", "liveCalibration", "roadCameraState")
"""What a plot or an overlay needs beside the outputs. Every reader since 2019 knows them."""
_COMPRESSION = zstandard.ZstdCompressionParameters(compression_level=3, threads=4, job_size=2 << 20)
"""Its bytes are the same on any number of cores."""


def is_ours(first_message: bytes) -> bool:
    event = decode(first_message)
    return service_of(event) == "initData" and bool(event.initData.version.startswith(SIGNATURE))


def check_destination(folder: Path) -> None:
    """An earlier output may be replaced. A recording may not, and neither may its qlog be hidden by our rlog."""
    for path in (folder / name for name in SEGMENT_FILES):
        if path.exists() and not (path.name == LOG_NAME and written_by_us(path)):
            raise InputError(f"{folder} holds a recording ({path.name}); choose another --out")


def written_by_us(path: Path) -> bool:
    try:
        with zstandard.open(path) as log:
            return is_ours(next(split_log(log)))
    except (zstandard.ZstdError, MessageError, capnp.KjException, UnicodeDecodeError, StopIteration):
        return False


@contextmanager
def log_writer(
    path: Path, first: ReplayStep, *, starts_route: bool, ends_route: bool
) -> Iterator[Callable[[ReplayStep], None]]:
    """The file appears only once it is complete."""
    time_ns = first.frame.pair.main.sof_ns
    start = {"version": SIGNATURE + version("modeld"), "deviceType": first.vehicle.device_type}
    head = encode("initData", start, time_ns=time_ns)
    head += encode("sentinel", {"type": "startOfRoute" if starts_route else "startOfSegment"}, time_ns=time_ns)
    with replacing(path) as staged, staged.open("wb") as file, tempfile.TemporaryFile(dir=path.parent) as plain:

        def write(step: ReplayStep) -> None:
            nonlocal time_ns
            plain.writelines(event.data for event in step.frame.events if event.service in _KEPT_INPUTS)
            plain.writelines((*step.outputs, *step.driver_states))
            time_ns = step.frame.pair.main.eof_ns + STEP_NS

        plain.write(head)
        yield write
        plain.write(encode("sentinel", {"type": "endOfRoute" if ends_route else "endOfSegment"}, time_ns=time_ns))
        # Some of openpilot's readers need the size in the header, so it is compressed only once it is whole.
        size = plain.tell()
        plain.seek(0)
        zstandard.ZstdCompressor(compression_params=_COMPRESSION).copy_stream(plain, file, size)
