import logging
from contextlib import closing
from typing import Annotated, Literal

from typer import Exit, Option

from modeld.cli import options
from modeld.cli.terminal import progress_bar
from modeld.core.nv12 import parse_size
from modeld.util.errors import InputError, printable

log = logging.getLogger(__name__)


def feed(
    sources: options.Sources,
    size: Annotated[
        str | None, Option(metavar="WxH", help="Rescale the frames, and pad them as a comma device does.")
    ] = None,
    loop: Annotated[bool, Option("--loop", help="Start again at the end.")] = False,
    driver: Annotated[bool, Option("--driver", help="Also play a segment's driver camera.")] = False,
    frames: options.Frames = None,
    track: options.Track = None,
    fov: options.Fov = None,
    focal: options.Focal = None,
    pitch: options.Pitch = None,
    yaw: options.Yaw = None,
    speed: options.Speed = None,
    send: Annotated[
        Literal["hevc", "h264", "nv12"] | None,
        Option(help="Send the frames in this form, for a daemon elsewhere with --remote-camera."),
    ] = None,
    transport: options.Transport = None,
    bus: options.BusAddress = None,
    config: options.Config = None,
) -> None:
    """Play recordings, videos, a webcam (/dev/video0) or a stream URL onto the bus in real time."""
    from setproctitle import setproctitle

    from modeld.bus.sockets import Sockets
    from modeld.recordings.base import Diagnostics, ReadOptions
    from modeld.recordings.reader import for_each, read_frames
    from modeld.recordings.sources import Drive, find_drives
    from modeld.replay.feed import Feeder

    settings, diagnostics = options.settings_from(config, transport=transport, bus=bus), Diagnostics()
    if send and settings.transport != "zmq":
        raise InputError("--send is for another machine, which msgq cannot reach; add --transport zmq")
    scaled, part = parse_size(size) if size else None, options.parse_frames(frames)
    read_options = ReadOptions(fov, focal, pitch, yaw, speed, scaled, part, settings.calibration, driver, track=track)
    drives = find_drives(sources, diagnostics)
    setproctitle("modeld.feed")
    with Sockets(settings.endpoints) as sockets, progress_bar() as bar:
        feeder, task = Feeder(sockets, padded=size is not None, encoding=send), bar.add_task("", total=None)

        def play(drive: Drive) -> None:
            count = 0
            with (
                closing(read_frames(drive, read_options, diagnostics)) as decoded,
                closing(feeder.play(decoded)) as played,
            ):
                for count, frame in enumerate(played, 1):
                    total = frame.expected_frames and frame.expected_frames * len(drive.names)
                    bar.update(task, description=printable(frame.segment), completed=count, total=total)
            log.info("played %d frames of %s", count, ", ".join(drive.names))

        while not (errors := for_each(drives, play)) and loop:
            pass
    if errors:
        raise Exit(InputError.exit_code)
