"""Times `modeld replay` with several numbers of jobs, beside decoding alone. Run `python -m tools.replay_speed`.

It makes its own drives: two 1928x1208 HEVC cameras at a comma three's bit rate, one segment for each job.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
import zstandard

from modeld.core.behaviour import STEP_S
from modeld.core.geometry import AR_OX
from modeld.devtools.demo.drive import MOUNTING, logged_events
from modeld.devtools.demo.render import render
from modeld.devtools.demo.scene import demo_scene
from modeld.recordings.base import Diagnostics
from modeld.recordings.logs import read_log
from modeld.util.memory import core_count
from modeld_msgs import decode, service_of

KEYFRAME_EVERY = 30
BITS_A_SECOND = 10_000_000
VIDEOS = ("fcamera.hevc", "ecamera.hevc")
COLUMNS = (
    "Jobs",
    "Frames a second",
    "Times real time",
    "With start-up",
    "Cores busy",
    "Step, ms",
    "Other work, ms",
    "Waiting, ms",
)


def modeld(*arguments: object) -> str:
    command = [sys.executable, "-m", "modeld", *map(str, arguments)]
    if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
        sys.exit(result.stderr)
    return result.stdout


def encode_group(path: Path) -> bytes:
    """From one keyframe to the next, so that it can be repeated: a moving road, under a sensor's noise."""
    camera, random = AR_OX.narrow, np.random.default_rng(0)
    road = render(demo_scene(0), camera, MOUNTING).pixels.reshape(-1, camera.width).clip(8, 247) - np.uint8(8)
    options = {"preset": "ultrafast", "x265-params": f"log-level=none:bframes=0:keyint={KEYFRAME_EVERY}"}
    with av.open(f"file:{path}", "w", "hevc") as output:
        stream = output.add_stream("libx265", 20, options, width=camera.width, height=camera.height)
        stream.bit_rate = BITS_A_SECOND
        for number in range(KEYFRAME_EVERY):
            pixels = np.roll(road, 4 * number, axis=1) + random.integers(0, 16, road.shape, np.uint8)
            output.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="nv12")))
        output.mux(stream.encode(None))
    return path.read_bytes()


def write_drives(folder: Path, count: int, frames: int, *, one_route: bool) -> list[Path]:
    (video := folder / "video").write_bytes(encode_group(folder / "group") * (frames // KEYFRAME_EVERY))
    segments = [folder / (f"route--{number}" if one_route else f"route{number}--0") for number in range(count)]
    for number, segment in enumerate(segments):
        segment.mkdir()
        for name in VIDEOS:
            (segment / name).hardlink_to(video)
        if number and not one_route:
            (segment / "rlog.zst").hardlink_to(segments[0] / "rlog.zst")
            continue
        log = b"".join(event for at in range(number * frames, (number + 1) * frames) for event in logged_events(at))
        (segment / "rlog.zst").write_bytes(zstandard.compress(log))
    return segments


def decoding_rate(video: Path) -> float:
    """Pairs of frames a second, from FFmpeg on every core, with no conversion and no copy."""
    videos = max(len(VIDEOS), core_count() // 2)  # one decoder cannot keep many cores busy

    def count(_: int) -> int:
        with av.open(f"file:{video}", format="hevc") as container:
            container.streams.video[0].thread_type = "AUTO"
            return sum(1 for _ in container.decode(video=0))

    start_s = time.perf_counter()
    with ThreadPoolExecutor(videos) as pool:
        return sum(pool.map(count, range(videos))) / len(VIDEOS) / (time.perf_counter() - start_s)


def timings_s(log: Path) -> np.ndarray:
    """For each frame: when it was taken up, when its messages were ready, and how long the engine took."""
    timings = (
        event.modeldTiming for event in map(decode, read_log(log, Diagnostics())) if service_of(event) == "modeldTiming"
    )
    return np.array([(each.receivedMonoTime / 1e9, each.sentMonoTime / 1e9, each.inference) for each in timings])


def children_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(segments: list[Path], flags: list[object], out: Path) -> tuple[list[object], str]:
    jobs, used_s, start_s = len(segments), children_s(), time.monotonic()
    report = json.loads(modeld("replay", *segments, *flags, "--jobs", jobs, "--out", out, "--redo", "--json"))
    wall_s, used_s = time.monotonic() - start_s, children_s() - used_s
    each_job = [timings_s(Path(segment["log"])) for segment in report["segments"]]
    taken, ready, step = np.concatenate(each_job).T
    rate, busy_s = len(step) / (ready.max() - taken.min()), (ready - taken).mean()
    period_s = np.mean([np.diff(timings[:, 0]).mean() for timings in each_job])
    return [
        jobs,
        f"{rate:.0f}",
        f"{rate * STEP_S:.1f}",
        f"{report['frames'] / wall_s:.0f}",
        f"{used_s / wall_s:.1f}",
        *(f"{1000 * seconds:.2f}" for seconds in (step.mean(), busy_s - step.mean(), period_s - busy_s)),
    ], report["engine"]


def prepare_model(model: str | None, device: str, folder: Path) -> list[object]:
    if not model:
        modeld("standin", "small", "--out", model := str(folder / "small.onnx"))
    modeld("compile", model, "--device", device)
    return ["--model", model, "--device", device]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="by default, `standin small`")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--jobs", type=int, nargs="+", default=[1, 4, 8])
    parser.add_argument("--frames", type=int, default=360, help=f"in a segment; a multiple of {KEYFRAME_EVERY}")
    parser.add_argument("--one-route", action="store_true", help="consecutive segments, which need lead-ins")
    arguments = parser.parse_args()
    if arguments.frames < 1 or arguments.frames % KEYFRAME_EVERY or min(arguments.jobs) < 1:
        parser.error(f"--frames must be a multiple of {KEYFRAME_EVERY}, and it and --jobs above 0")

    load = os.getloadavg()[0]
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(1) as beside:
        compiled = beside.submit(prepare_model, arguments.model, arguments.device, folder := Path(name))
        segments = write_drives(folder, max(arguments.jobs), arguments.frames, one_route=arguments.one_route)
        flags, bits = compiled.result(), 8 * (folder / "video").stat().st_size / (arguments.frames * STEP_S)
        print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|")
        for jobs in arguments.jobs:
            row, engine = measure(segments[:jobs], flags, folder / "out")
            print("|", " | ".join(map(str, row)), "|", flush=True)
        print(f"\nDecoding both cameras alone, on every core: {decoding_rate(folder / 'video'):.0f} frames a second")
    print(f"{arguments.model or 'standin small'} with {engine}; {core_count()} cores, at a load of {load:.1f} before")
    print(f"{arguments.frames} frames for each job, from two cameras at {bits / 1e6:.1f} Mbit/s each")


if __name__ == "__main__":
    main()
