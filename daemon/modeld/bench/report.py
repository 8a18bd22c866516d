"""Runs the benchmark, and sums up."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from modeld.bench.launching import Launcher
from modeld.bench.lineup import MODELD, PLAIN, lineup, unfit
from modeld.bench.race import OURS, Lane, Race
from modeld.bench.scene import LAYOUT
from modeld.bench.stepper import Stepper
from modeld.core.behaviour import STEP_S
from modeld.core.errors import InputError
from modeld.engines.cuda.toolkit import ptx_fault
from modeld.engines.devices import hardware_name
from modeld.engines.factory import target_for
from modeld.models.reader import read_contract
from modeld.settings import Settings

FORMAT = 1

Report = dict[str, Any]

log = logging.getLogger(__name__)


def benchmark(
    settings: Settings, model: Path, frames: int, against: Sequence[str], *, plain: bool, starts: int, patience_s: float
) -> Report:
    contract = read_contract(model, behaviour=settings.behaviour, driver=False)
    target = target_for(contract, settings.engine_options)
    peers = lineup(against, target)
    for peer in peers:
        if reason := unfit(peer, contract):
            raise InputError(f"cannot time {peer.name} on {contract.name}: {reason}; leave it out of --against")
    if plain and (reason := unfit(PLAIN, contract) or ptx_fault(target.cuda_ordinal)):
        log.info("the plain loop is left out: %s", reason)
    elif plain and PLAIN not in peers:
        peers.append(PLAIN)

    launcher = Launcher(settings, model, contract)
    with ExitStack() as stack:
        race = Race(stack, launcher, [MODELD if against else MODELD._replace(step=()), *peers])
        race.run(frames, patience_s)
    results = {lane.name: _summary([own for own in race.lanes if own.name == lane.name]) for lane in race.lanes}
    ours = results.pop(OURS)
    del ours["output_difference"]
    if starts_s := [round(launcher.start_s(), 3) for _ in range(starts)]:
        ours |= {"start_s": float(np.median(starts_s)), "starts_s": starts_s}
    report: Report = {
        "format": FORMAT,
        "model": contract.name,
        "toy": contract.toy,
        "engine": target.engine,
        "device": target.device,
        "hardware": hardware_name(target),
        "camera": f"{LAYOUT.width}x{LAYOUT.height}",
        "frames": frames,
        "groups": [list(map(str, group)) for group in race.groups],
        OURS: ours,
        "peers": {name: theirs | _ratios(theirs, ours) for name, theirs in results.items()},
        "failed": race.failed,
    }
    if theirs := report["peers"].get(PLAIN.name):
        report |= {"plain": theirs, "output_difference": theirs["output_difference"]}
        report["speedup"] = theirs["latency_ratio"]
    return report


def _summary(lanes: Sequence[Lane]) -> Report:
    summary: Report = {}
    for lane in lanes:
        summary |= {name: _percentiles(samples_s) for name, samples_s in lane.samples_s.items()}
        if isinstance(lane.contender, Stepper):
            summary["description"] = lane.contender.description
        else:
            summary["late_frames"] = sum(seconds > STEP_S for seconds in lane.samples_s["camera_to_consumer"])
            summary["cpu_percent"] = round(100 * lane.cpu_ns / lane.wall_ns, 2)
    if "step" not in summary and lanes[0].name != OURS:
        summary["step"] = summary["inference"]  # a plain loop's is its one call; a worker's has been limbered
    return summary | {"output_difference": max(lane.difference for lane in lanes)}


def _percentiles(samples_s: list[float]) -> dict[str, float]:
    values = 1000 * np.percentile(samples_s, (50, 99, 100))
    return dict(zip(("p50_ms", "p99_ms", "max_ms"), values.round(4).tolist(), strict=True))


def _ratios(theirs: Report, ours: Report) -> dict[str, float]:
    """Their medians over ours. A peer that has only a step is also set against our whole latency."""
    shared = (name for name in ("step", "latency") if name in theirs and name in ours)
    ratios = {f"{name}_ratio": theirs[name]["p50_ms"] / ours[name]["p50_ms"] for name in shared}
    if "latency" not in theirs:
        ratios["our_latency_over_step"] = ours["latency"]["p50_ms"] / theirs["step"]["p50_ms"]
    return ratios
