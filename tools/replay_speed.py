"""Times `modeld replay` beside decoding the same videos alone. Run `python -m tools.replay_speed SEGMENT MODEL`."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import av

from modeld.replay.sources import NARROW_VIDEOS, WIDE_VIDEOS

ROUNDS = 3


def decoding_rate(videos: list[Path]) -> float:
    """FFmpeg on every core, with no conversion and no copy."""
    start, frames = time.perf_counter(), 0
    for video in videos:
        with av.open(f"file:{video}") as container:
            container.streams.video[0].thread_type = "AUTO"
            frames = sum(1 for _ in container.decode(video=0))
    return frames / (time.perf_counter() - start)


def replay_rate(segment: Path, model: str) -> float:
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "modeld", "replay", str(segment), "--model", model, "--out", out, "--json"]
        return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)["frames_per_second"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("segment", type=Path)
    parser.add_argument("model")
    arguments = parser.parse_args()
    present = (
        [path for name in names if (path := arguments.segment / name).exists()]
        for names in (NARROW_VIDEOS, WIDE_VIDEOS)
    )
    videos = [paths[0] for paths in present if paths]
    rounds = [(decoding_rate(videos), replay_rate(arguments.segment, arguments.model)) for _ in range(ROUNDS)]
    decoding, replay = map(statistics.median, zip(*rounds, strict=True))
    print(f"frames a second: decoding alone {decoding:.0f}, replay {replay:.0f} ({replay / decoding:.0%})")


if __name__ == "__main__":
    main()
