"""Times `modeld run` from its start to the first `modelV2`, with two full-size cameras already running at 20 Hz.

    python -m tools.start_time MODEL [--rounds 5] [--log] [more flags for `modeld run`]

A first round, which is not counted, fills the caches.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from modeld.bus.camera_server import CameraServer
from modeld.bus.sockets import Sockets
from modeld.core.behaviour import STEP_NS
from modeld.core.geometry import Stream
from modeld.core.nv12 import Nv12
from modeld_msgs import Bus

_LAYOUTS = dict.fromkeys((Stream.NARROW, Stream.WIDE), Nv12.padded(1928, 1208))


def _stamp(lines: Iterable[str], began_s: float, log: list[str]) -> None:
    log.extend(f"{time.monotonic() - began_s:7.3f} {line}" for line in lines)


def _round(flags: Sequence[str], *, show_log: bool) -> float:
    with (
        tempfile.TemporaryDirectory(prefix="modeld-") as folder,
        Sockets(bus := Bus(f"ipc://{folder}")) as sockets,
        CameraServer(sockets, _LAYOUTS) as camera,
    ):
        for stream in _LAYOUTS:
            for frame_id in range(18):  # a running camera has touched all its buffers
                camera.next_image(stream).pixels[:-8] = 128
                camera.announce(stream, frame_id, frame_id * STEP_NS, 0)
        output, log, began_s = sockets.subscriber("modelV2"), [], time.monotonic()
        command = [sys.executable, "-P", "-m", "modeld", "run", "--bus", bus.address, *flags]
        environment = os.environ | {"MODELD_PARAMS_ROOT": f"{folder}/params"}
        with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as daemon:
            (reader := threading.Thread(target=_stamp, args=(daemon.stderr, began_s, log))).start()
            while not (served := output.poll(STEP_NS // 1_000_000)) and daemon.poll() is None:
                frame_id += 1
                for stream in _LAYOUTS:
                    camera.announce(stream, frame_id, frame_id * STEP_NS, time.monotonic_ns())
            taken_s = time.monotonic() - began_s
            daemon.terminate()
            reader.join()
    if show_log or not served:
        print("".join(log), end="")
    if not served:
        sys.exit("the daemon ended before it served a frame")
    return taken_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--log", action="store_true", help="show the daemon's log, with the time of each line")
    given, others = parser.parse_known_args()
    flags = ["--model", str(given.model.absolute()), *others]
    first_s, *times_s = (_round(flags, show_log=given.log) for _ in range(1 + given.rounds))
    print(f"median {statistics.median(times_s):.2f} s of", *(f"{s:.2f}" for s in times_s), f"(first: {first_s:.2f})")


if __name__ == "__main__":
    main()
