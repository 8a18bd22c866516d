"""Made drives, the three ways to run a model on them, and how their outputs are stored and compared."""

import functools
import json
import lzma
import math
import re
import time
from typing import NamedTuple

import numpy as np
import zstandard

from modeld_msgs import decode, service_of, split_log
from tests.release.product import DRIVER, HEIGHT, NARROW, OUTPUTS, STORED, WIDE, WIDTH, Daemon

TOLERANCE = 1e-4
"""Of a field's norm. It allows for the order of float32 sums on another CPU, and for nothing else."""

CORRECTED_LISTS = re.compile(r"(laneLines|roadEdges)\.\d\.t")
"""Only their length is compared. The lines' times, which `old_fields` fills, now end in NaN where the plan ends, as
openpilot's do. The vectors of each openpilot release check their values."""


class Case(NamedTuple):
    layout: str
    rules: str
    driver_layout: str | None = None
    driver_border: str = "fill"

    @property
    def behaviour(self):
        """Every key is given, so correcting the rules of a version or a family's default changes nothing here."""
        return ",".join(["2026-06", *(f"{k}={v}" for k, v in zip(_KEYS.split(), self.rules.split(), strict=True))])


_KEYS = """lateral_smoothing longitudinal_smoothing action_delay lateral_delay action_scale curvature
curvature_feedback stop_speed finishing_state after_drop old_fields"""
CASES = {
    case.layout: case
    for case in (
        Case(
            "supercombo-2023-11", "0 0 0 car fixed head true plan true skip-keeping-desire true", "driver-84", "clamp"
        ),
        Case("supercombo-2024-10", "0 0 0 car fixed head false plan true skip-keeping-desire true", "driver-596"),
        Case("split-2025-03", "0 0 0 live fixed head true plan true skip-keeping-desire true"),
        Case("split-2025-07", "0.1 0.3 0 live fixed plan false plan true skip-keeping-desire true", "driver-551"),
        Case("off-policy", "0 0.3 0.075 live fixed plan false plan true skip false"),
        Case("merged", "0 0.3 0.075 live speed head true car false run false"),
        Case("big-2026-06", "0 0.3 0.075 live speed head true car false run false"),
        Case("stateful", "0 0.3 0.075 live speed head true car false run false", "driver"),
    )
}


class Drive(NamedTuple):
    frame_ids: list[int]
    messages: dict[int, dict]
    """What the car sends before each of these frames."""
    block: int
    """The size of the pictures' squares. Large ones keep a fault recording small."""

    def picture(self, stream, frame_id):
        """NV12. Whole numbers only, so that every machine draws the same."""
        y, x = np.indices((HEIGHT * 3 // 2, WIDTH)) // self.block * self.block
        return (40 + abs((x * (1 + stream) + y * (1 + frame_id % 3) + 23 * frame_id) % 320 - 160)).astype(np.uint8)


_START = {
    "liveCalibration": {"rpyCalib": [0.0, 0.015625, -0.0078125]},
    "liveDelay": {"lateralDelay": 0.25},
    "carControl": {"latActive": True},
}
_NUDGE = {"leftBlinker": True, "steeringPressed": True, "steeringTorque": 1}
DRIVE = Drive(
    [*range(1, 15), *range(18, 121)],  # long enough to fill every history
    {
        1: _START | {"carState": {"vEgo": 12}},
        6: {"carState": {"vEgo": 20, "leftBlinker": True}},
        9: {"carState": {"vEgo": 24} | _NUDGE},
        22: {"carState": {"vEgo": 0.25}, "carControl": {"latActive": False}, "driverMonitoringState": {"isRHD": True}},
        26: {"carState": {"vEgo": 31}},
    },
    block=4,
)
FAULT_DRIVE = Drive(
    [1, 2, 3, 4, 8, 9, 10], {1: _START | {"carState": {"vEgo": 14}}, 2: {"carState": {"vEgo": 22} | _NUDGE}}, block=32
)
_KEPT_FRAMES = {*range(1, 29), 60, 100, 110, 120}
_DRIVER_FRAMES = (2, 10, 20, 60)
_TIMINGS = ("modelExecutionTime", "gpuExecutionTime", "logMonoTime")


def times_ns(frame_id):
    """The start and the end of a frame."""
    return (eof_ns := 10**12 + frame_id * 50_000_000) - 15_000_000, eof_ns


def model_flags(product, case, *, driver=True):
    """Writes the stand-ins, which are too big to store. A layout and a seed always give the same weights."""
    if not (product.folder / case.layout).exists():
        product("standin", "tiny", "--layout", case.layout, "--out", f"{case.layout}/")
    flags = ["--model", f"./{case.layout}", "--behaviour", case.behaviour, "--raw-predictions"]
    if not (driver and case.driver_layout):
        return flags
    if not (path := product.folder / f"{case.driver_layout}.onnx").exists():
        product("standin", "tiny", "--layout", case.driver_layout, "--out", path)
        path.with_suffix(".behaviour.toml").write_text(f'version = "2026-06"\ndriver_border = "{case.driver_border}"')
    return [*flags, "--driver-model", path]


def live(product, case):
    with Daemon(product, *model_flags(product, case), MODELD_MANAGER=False) as daemon:
        serve(daemon, DRIVE, driver=bool(case.driver_layout))
        daemon.events["driverStateV2"].pop(0, None)
        return digest(event for events in daemon.events.values() for event in events.values())


def serve(daemon, drive, *, driver=False):
    """Each frame waits for the answer to the one before, so a busy machine changes nothing."""

    def send(frame_id, streams, services, *, patient=True):
        for stream in streams:
            daemon.camera.send(stream, frame_id, drive.picture(stream, frame_id), *times_ns(frame_id))
        limit_ns = math.inf if patient else time.monotonic_ns() + 500_000_000
        daemon.wait(lambda: all(frame_id in daemon.events[name] for name in services) or daemon.status_ns > limit_ns)

    while driver and not daemon.events["driverStateV2"]:  # nothing else shows that driver monitoring is ready
        send(0, [DRIVER], OUTPUTS[3:], patient=False)
    for previous, frame_id in zip([0, *drive.frame_ids], drive.frame_ids, strict=False):
        if frame_id in drive.messages:
            daemon.tell(drive.messages[frame_id])
        send(frame_id, [NARROW, WIDE], OUTPUTS[:3], patient=frame_id == previous + 1)  # after a gap, some give none
        if driver and frame_id in _DRIVER_FRAMES:
            send(frame_id, [DRIVER], OUTPUTS[3:])


def replay(product, case):
    report = product.json("replay", STORED / "drive--0", "--out", f"out-{case.layout}", *model_flags(product, case))
    return digest(read_log(product.folder / report["segments"][0]["log"]))


def fault_replay(product, case):
    recording, flags = STORED / "faults" / f"{case.layout}.npz", model_flags(product, case, driver=False)
    (verdict,) = product.json("replay", recording, "--out", "out-faults", *flags)["faults"]
    facts = {key: verdict[key] for key in ("fault", "frames", "compared", "not_finite_then", "not_finite_now")}
    assert verdict["difference"] < TOLERANCE
    return digest(read_log(product.folder / verdict["log"])) | {"verdict": {k: str(v) for k, v in facts.items()}}


PATHS = {"live": live, "replay": replay, "fault": fault_replay}


def read_log(path):
    with zstandard.open(path) as log:
        return [decode(data) for data in split_log(log)]


def digest(events):
    """Each output's fields, by service and frame. Outside the kept frames, it only notes that there was an output."""
    found = {}
    for event in events:
        if (service := service_of(event)) in OUTPUTS:
            frame_id = getattr(event, service).frameId
            kept = frame_id in (_DRIVER_FRAMES if service == "driverStateV2" else _KEPT_FRAMES)
            fields = getattr(event, service).to_dict(verbose=True) if kept else {}
            found[f"{service} {frame_id}"] = dict(_flattened(fields | {"valid": event.valid}))
    return found


def _flattened(value, path=""):
    """A list of numbers becomes its length, its norm, and a weighted sum that changes with any one of them."""
    if isinstance(value, bytes):
        value = np.frombuffer(value, np.float32).tolist()
    if isinstance(value, dict):
        for name in sorted(value.keys() - set(_TIMINGS)):
            yield from _flattened(value[name], f"{path}.{name}".lstrip("."))
    elif isinstance(value, list) and value and isinstance(value[0], float):
        yield path, [len(value), *(float(f"{x:.7g}") for x in (np.linalg.norm(value), _weights(len(value)) @ value))]
    elif isinstance(value, list):
        yield path, len(value)
        for index, item in enumerate(value):
            yield from _flattened(item, f"{path}.{index}")
    elif isinstance(value, float | int | str):  # not the schema's opaque placeholders
        yield path, float(f"{value:.7g}") if isinstance(value, float) else value


@functools.cache
def _weights(count):
    return np.array([(-1) ** (index * index // 3) * (0.5 + index * 37 % 101 / 200) for index in range(count)])


def differences(kept, found):
    """One line for each output that is missing or new, and for each kept field that differs."""
    lines = [f"{name} is {'missing' if name in kept else 'new'}" for name in sorted(kept.keys() ^ found.keys())]
    scales = {}  # a single number may pass through zero, so its scale is its largest value in the drive
    for field, value in (item for fields in kept.values() for item in fields.items()):
        if isinstance(value, float):
            scales[field] = max(scales.get(field, 0), abs(value))
    for name in filter(found.__contains__, kept):
        for field, old in kept[name].items():
            new = found[name].get(field)
            if CORRECTED_LISTS.fullmatch(field) and isinstance(old, list) and isinstance(new, list):
                old, new = old[0], new[0]
            if not _same(old, new, scales.get(field, 0)):
                lines.append(f"{name}: {field} was {old}, and is {new}")
    return lines


def _same(old, new, scale):
    if isinstance(old, float) and isinstance(new, float):
        return abs(old - new) <= TOLERANCE * scale
    if isinstance(old, list) and isinstance(new, list):
        return old[0] == new[0] and all(abs(old[at] - new[at]) <= TOLERANCE * old[1] for at in (1, 2))
    return old == new


def load_outputs(case):
    return json.loads(lzma.decompress((STORED / "outputs" / f"{case.layout}.json.xz").read_bytes()))
