"""Measures what swaps and failures cost a daemon under a 20 Hz camera, beside an undisturbed stretch of the same run.

Usage: python -m tools.disruption A B
"""

import argparse
import os
import signal
import tempfile
import time
from contextlib import contextmanager

import numpy as np

from modeld.core.geometry import Stream
from modeld.core.nv12 import Nv12, parse_size
from modeld_msgs import Bus
from tests.support.drive import Drive
from tests.support.processes import Processes
from tests.support.stage import Handshaking

SETTLING_FRAMES, QUIET_FRAMES = 120, 300


@contextmanager
def daemon(folder, options, *flags, **variables):
    bus = Bus(f"ipc://{folder}")
    variables |= {"MODELD_HOME": options.home or folder, "PARAMS_ROOT": folder, "MODELD_DEVICE": options.device}
    streams = Stream.NARROW, Stream.WIDE, *[Stream.DRIVER] * ("--driver-model" in flags)
    layouts = dict.fromkeys(streams, Nv12.padded(*parse_size(options.size)))
    with (
        Processes({"MODELD_BUS": bus.address}) as modeld,
        Handshaking(bus) as sockets,
        Drive(modeld, sockets, variables, "--model", options.a, *flags, paced=True, layouts=layouts) as drive,
    ):
        if "--driver-model" in flags:
            drive.daemon.expect("monitoring the driver")
        yield drive.warm().frames(SETTLING_FRAMES)
        drive.daemon.stop()


@contextmanager
def measured(drive, name):
    first_id = drive.frame_id + 1
    yield
    lost = [frame_id for frame_id in drive.frames(5).lost() if frame_id >= first_id]
    latencies = [1000 * timing.latency for frame_id, timing in drive.timings.items() if frame_id >= first_id]
    p50, p99, worst = np.percentile(latencies, (50, 99, 100))
    print(f"{name:34} {len(latencies):6} {len(lost):5} {p50:8.2f} {p99:8.2f} {worst:8.2f}", flush=True)


def strike(drive, number):
    """Returns the seconds until a frame is published again."""
    drive.frames(1).lost()
    os.kill(drive.model("primary").pid, number)
    struck_ns, last_id, failures = time.monotonic_ns(), drive.frame_id, drive.status.failures
    drive.until(lambda: drive.status.failures > failures and drive.status.healthy)
    return (min(t.sentMonoTime for frame_id, t in drive.timings.items() if frame_id > last_id) - struck_ns) / 1e9


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("a")
    parser.add_argument("b")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--fallback-device")
    parser.add_argument("--driver-model", help="Also measures the road model beside this.")
    parser.add_argument("--home", help="Keeps the builds. By default both models are compiled afresh.")
    parser.add_argument("--swaps", type=int, default=3)
    parser.add_argument("--size", default="1928x1208")
    options, outages = parser.parse_args(), {}

    print(f"{'':34} {'frames':>6} {'lost':>5} {'p50 ms':>8} {'p99 ms':>8} {'max ms':>8}")
    with tempfile.TemporaryDirectory(prefix="modeld-") as folder:
        with daemon(folder, options) as drive:
            with measured(drive, "undisturbed"):
                drive.frames(QUIET_FRAMES)
            for number in (signal.SIGKILL, signal.SIGSTOP):
                with measured(drive, name := f"{number.name}, no fallback"):
                    outages[name] = strike(drive, number)
            with measured(drive, f"{options.swaps} swaps, the first compiling"):
                for swap in range(options.swaps):
                    ended = drive.swap_to((options.b, options.a)[swap % 2])
                    assert ended.phase == "done", ended
        fallback = "--fallback", options.b, "--fallback-device", options.fallback_device or options.device
        with daemon(folder, options, *fallback) as drive:
            for number in (signal.SIGKILL, signal.SIGSTOP):
                with measured(drive, name := f"{number.name}, with a fallback"):
                    outages[name] = strike(drive, number)
        with daemon(folder, options, MODELD_FAULT_SECONDS="3") as drive, measured(drive, "with the fault recorder"):
            drive.frames(QUIET_FRAMES)
        if options.driver_model:
            flags = "--driver-model", options.driver_model
            with daemon(folder, options, *flags) as drive, measured(drive, "with driver monitoring"):
                drive.frames(QUIET_FRAMES)
    for name, seconds in outages.items():
        print(f"{name}: output again after {seconds:.2f} s")


if __name__ == "__main__":
    main()
