"""Starts all contenders together, checks their outputs, and lets them take turns."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import numpy as np

from modeld.bench.driver import Driver
from modeld.bench.launching import Launcher
from modeld.bench.lineup import MODELD, Entrant
from modeld.bench.stepper import Stepper
from modeld.bench.turns import share_periods
from modeld.bench.usage import cpu_ns, wait_until_quiet
from modeld.core.arrays import Floats
from modeld.core.behaviour import STEP_NS
from modeld.core.errors import ModeldError

OURS = MODELD.name

_REHEARSALS = 8
_BLOCK_FRAMES = 50

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Lane:
    """An entrant's loop or its step, and what was measured of it."""

    name: str
    contender: Driver | Stepper
    stack: ExitStack
    difference: float = 0.0
    samples_s: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    cpu_ns: int = 0
    wall_ns: int = 0

    def __str__(self) -> str:
        return f"{self.name}'s {'loop' if isinstance(self.contender, Driver) else 'step'}"


class Race:
    """A peer that fails is stopped, and the others go on."""

    def __init__(self, stack: ExitStack, launcher: Launcher, entrants: Sequence[Entrant]) -> None:
        self.lanes: list[Lane] = []
        self.failed: dict[str, str] = {}
        self.groups: list[dict[Lane, int]] = []
        for entrant in entrants:
            for wanted, start in ((entrant.loop, launcher.loop), (entrant.step, launcher.step)):
                if wanted:
                    own = stack.enter_context(ExitStack())
                    self.lanes.append(Lane(entrant.name, start(entrant, own), own))

    def run(self, frames: int, patience_s: float) -> None:
        self._wait_until_ready(patience_s)
        self._check_outputs()
        wait_until_quiet([lane.contender.pid for lane in self.lanes])
        self.groups = share_periods(self._rehearse())
        turns = "; then ".join(", ".join(map(str, group)) for group in self.groups)
        log.info("timing %d frames at 20 Hz: %s", frames, turns)
        block = _BLOCK_FRAMES if self.groups[1:] else frames
        for done in range(0, frames, block):
            for group in self.groups:
                self._time(group, min(block, frames - done))

    def _wait_until_ready(self, patience_s: float) -> None:
        waiting, started_s = set(self.lanes), time.monotonic()
        while lanes := [lane for lane in self.lanes if lane in waiting]:
            for lane in self._still_running(lanes):
                with self._guarded(lane):
                    if lane.contender.ready():
                        log.info("%s is ready after %.0f s", lane, time.monotonic() - started_s)
                        waiting.remove(lane)
                    elif lane.name != OURS and time.monotonic() - started_s > patience_s:
                        raise ModeldError(f"it was not ready in {patience_s:g} s; raise --patience")

    def _check_outputs(self) -> None:
        ours: dict[type, Floats] = {}  # whose lanes come first
        for lane in self._still_running(self.lanes):
            with self._guarded(lane):
                contender, outputs = lane.contender, lane.contender.trial()
                lane.difference = contender.difference(outputs, ours.setdefault(type(contender), outputs))
                if not lane.difference <= contender.LIMIT:
                    raise ModeldError(f"its outputs differ from modeld's by {lane.difference:.1%}, so it is not timed")

    def _rehearse(self) -> dict[Lane, int]:
        """How long to allow for each turn."""
        turns_ns = defaultdict(list)
        for _ in range(_REHEARSALS):
            due_ns = time.monotonic_ns() + STEP_NS
            for lane in self._still_running(self.lanes):
                with self._guarded(lane):
                    began_ns = time.monotonic_ns()
                    lane.contender.turn()
                    turns_ns[lane].append(time.monotonic_ns() - began_ns)
            _sleep_until(due_ns)
        return {lane: int(np.percentile(turns_ns[lane], 75)) for lane in self.lanes}

    def _time(self, starts_ns: Mapping[Lane, int], frames: int) -> None:
        """The first period follows a pause, so it does not count."""
        due_ns = self._period(starts_ns, time.monotonic_ns(), record=False)
        began_ns, used_ns = time.monotonic_ns(), {lane: cpu_ns(lane.contender.pid) for lane in starts_ns}
        for _ in range(frames):
            due_ns = self._period(starts_ns, due_ns, record=True)
        for lane in starts_ns:
            lane.cpu_ns += cpu_ns(lane.contender.pid) - used_ns[lane]
            lane.wall_ns += time.monotonic_ns() - began_ns

    def _period(self, starts_ns: Mapping[Lane, int], due_ns: int, *, record: bool) -> int:
        """Returns when the next is due. A turn that overruns delays the later ones."""
        for lane in self._still_running(list(starts_ns)):
            _sleep_until(due_ns + starts_ns[lane])
            with self._guarded(lane):
                times_s = lane.contender.turn()
                if record:
                    for name, seconds in times_s.items():
                        lane.samples_s[name].append(seconds)
        return max(due_ns + STEP_NS, time.monotonic_ns())

    def _still_running(self, lanes: list[Lane]) -> Iterator[Lane]:
        return (lane for lane in lanes if lane.name not in self.failed)

    @contextmanager
    def _guarded(self, lane: Lane) -> Iterator[None]:
        try:
            yield
        except ModeldError as error:
            if lane.name == OURS:
                error.args = (f"cannot time {lane}: {error}",)
                raise
            log.warning("going on without %s: %s", lane.name, error)
            self.failed[lane.name] = str(error)
            for other in self.lanes:
                if other.name == lane.name:
                    other.stack.close()
            self.lanes = list(self._still_running(self.lanes))


def _sleep_until(due_ns: int) -> None:
    time.sleep(max(0, due_ns - time.monotonic_ns()) / 1e9)
