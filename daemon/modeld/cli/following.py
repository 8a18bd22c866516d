"""Following a swap in the daemon's status."""

import logging
import re
import time

import zmq

from modeld.bus.params import Params
from modeld.bus.sockets import Sockets, receive
from modeld.cli.terminal import progress_bar
from modeld.live.failover import FINAL_PHASES
from modeld.live.status import STATUS_SERVICE
from modeld.live.supervisor import Swap
from modeld.monitor.watch import read
from modeld.settings import Settings
from modeld.store import keys
from modeld.util.errors import ModeldError

_SILENCE_S, _PARKED_S = 5, 2
_UNNOTICED_S = 30
"""Long enough for a manager that has only just started."""

log = logging.getLogger(__name__)


def follow(settings: Settings, request: str) -> Swap:
    """Returns when the request has ended, or is on probation while no frames come."""
    with Sockets(settings.endpoints, listen_only=True) as sockets, progress_bar() as bar:
        subscriber, poller, row = sockets.subscriber(STATUS_SERVICE), sockets.poller(), bar.add_task("", total=100)
        poller.register(subscriber, zmq.POLLIN)
        seen_s = driven_s = time.monotonic()
        said, params = set(), Params(settings.params_root)
        while poller.poll(1000 * _SILENCE_S):
            state, swaps = _read(receive(subscriber) or b"")
            driven_s = driven_s if state == "waitingForCamera" else time.monotonic()
            parked = time.monotonic() - driven_s > _PARKED_S
            if swap := swaps.get(request):
                if swap.phase in FINAL_PHASES or (swap.phase == "probation" and parked):
                    return swap
                seen_s = time.monotonic()
                bar.update(row, description=swap.phase, completed=100 * max(swap.progress, 0))
                stuck = swap.phase == "shadowing" and parked
                line = f"{swap.phase}: {'waiting for the camera' if stuck else swap.detail}"
                if (subject := re.sub(r"; next try in \d+ s", "", line)) not in said:
                    said.add(subject)
                    log.info("%s", line)
            elif (active := params.get(keys.ACTIVE_BUNDLE)) and (newer := keys.request_of(active)) != request:
                if newer in swaps or time.monotonic() - seen_s > _PARKED_S:
                    return Swap(request, "", "superseded", "a newer request came")  # before the manager saw this one
            elif time.monotonic() - seen_s > _UNNOTICED_S:
                raise ModeldError(
                    "the daemon has not taken up the request, which stays stored as the choice; check that it has "
                    f"`manager = true` and reads the params in {settings.params_root}"
                )
    raise ModeldError(f"no daemon answers on {settings.bus}; the choice is stored, and applies when one starts")


def _read(data: bytes) -> tuple[str, dict[str, Swap]]:
    if not (message := read(STATUS_SERVICE, data)):
        raise ModeldError(f"what publishes on {STATUS_SERVICE}'s address is not modeld; check --bus")
    status, _ = message
    return status.state, {swap.request: Swap(**vars(swap)) for swap in status.swaps}
