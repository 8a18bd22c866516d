"""Runs the contenders one after the other, and sums up."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from modeld.bench.driver import LAYOUT, Driver, Run
from modeld.bus.camera_server import CameraServer
from modeld.bus.sockets import Sockets
from modeld.core.behaviour import Behaviour
from modeld.core.errors import ModeldError
from modeld.engines.devices import choose_target, hardware_name
from modeld.models.contract import Family
from modeld.models.reader import read_contract
from modeld.service.private import private_daemon
from modeld.settings import Settings

_MAX_DIFFERENCE = 0.05

log = logging.getLogger(__name__)


def benchmark(settings: Settings, model: Path, frames: int, *, plain: bool) -> dict[str, Any]:
    contract = read_contract(model, behaviour=settings.behaviour, driver=False)
    target, one_file = choose_target(settings.engine_options), [len(s.parts) for s in contract.sources] == [1]
    standard = contract.family in (Family.MERGED, Family.STATEFUL) and contract.behaviour == Behaviour()
    if plain and not (standard and one_file):
        log.info("the plain loop is left out: it runs only merged and stateful models, from one file")
        plain = False
    ours = _measure("modeld", ["modeld", "run"], settings, model, frames)
    report = {
        "model": contract.name,
        "toy": contract.toy,
        "engine": target.engine,
        "device": target.device,
        "hardware": hardware_name(target),
        "camera": f"{LAYOUT.width}x{LAYOUT.height}",
        "frames": frames,
        "modeld": _summary(ours),
    }
    if not plain:
        return report

    theirs = _measure("the plain loop", ["modeld.bench.plain_loop"], settings, model, frames)
    difference = np.linalg.norm(np.subtract(ours.last_output, theirs.last_output)) / np.linalg.norm(theirs.last_output)
    if not difference < _MAX_DIFFERENCE:
        raise ModeldError(
            f"the two loops' outputs differ by {difference:.1%}, so their times cannot be compared; please report this"
        )
    speedup = np.median(theirs.samples_s["latency"]) / np.median(ours.samples_s["latency"])
    return report | {"plain": _summary(theirs), "output_difference": float(difference), "speedup": float(speedup)}


def _measure(name: str, command: list[str], settings: Settings, model: Path, frames: int) -> Run:
    log.info("timing %s on %d frames at 20 Hz", name, frames)
    with (
        private_daemon(settings, model, command) as (daemon, bus),
        Sockets(bus) as sockets,
        CameraServer(sockets, Driver.layouts()) as camera,
    ):
        return Driver(sockets, camera, daemon).run(frames)


def _summary(run: Run) -> dict[str, Any]:
    def percentiles(samples_s: list[float]) -> dict[str, float]:
        values = 1000 * np.percentile(samples_s, (50, 99, 100))
        return dict(zip(("p50_ms", "p99_ms", "max_ms"), values.round(4).tolist(), strict=True))

    return {name: percentiles(samples) for name, samples in run.samples_s.items()} | {
        "late_frames": run.late,
        "cpu_percent": round(100 * run.cpu_share, 2),
    }
