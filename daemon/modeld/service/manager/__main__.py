"""The manager's process: its sockets and threads."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial

from modeld.bus.params_watcher import ParamsWatcher
from modeld.bus.sockets import Sockets
from modeld.core.errors import ModeldError
from modeld.service.logs import logging_to
from modeld.service.manager.announcer import SERVICE, Announcer
from modeld.service.manager.desk import Desk
from modeld.service.manager.manager import WATCHED, Manager
from modeld.service.manager.protocol import Refusal, Start
from modeld.store.choice import read_choice
from modeld.store.keys import request_of
from modeld.util.process import Parent

_TICK_S = 1.0


def _publisher(desk: Desk, sockets: Sockets) -> Callable[[bytes], object] | None:
    try:
        return None if desk.settings.fork_manager else sockets.publisher(SERVICE).send
    except ModeldError as error:
        desk.notice(f"{error}; if that is a fork's own manager, set `fork_manager`")
        return None


def _serve(loop: Parent, start: Start, desk: Desk, sockets: Sockets) -> None:
    manager = Manager(desk, Announcer(desk.catalog, _publisher(desk, sockets)), read_choice(desk.settings.home))
    watcher, jobs, gone = ParamsWatcher(desk.params, WATCHED), desk.jobs, threading.Event()

    def listen() -> None:
        while message := loop.receive()[0]:
            jobs.post(partial(manager.heard, message))
        jobs.post(gone.set)

    def watch() -> None:
        while True:
            watcher.wait()
            if changes := watcher.changes():
                jobs.post(partial(manager.changed, changes))

    manager.start(start, watcher.changes())
    for target in (listen, watch):
        threading.Thread(target=target, daemon=True).start()
    tick_at_s = 0.0
    while not gone.is_set():
        if time.monotonic() >= tick_at_s:
            tick_at_s = time.monotonic() + min(_TICK_S, desk.settings.check_interval)
            manager.tick()
        loop.beat()
        manager.settle()
        jobs.serve(tick_at_s - time.monotonic())
    manager.stop()


@logging_to(logging.StreamHandler())
def main(loop: Parent) -> None:
    if not isinstance(start := loop.receive()[0], Start):
        return
    try:
        desk = Desk(start.settings, loop.send)
    except ModeldError as error:  # a restart would not mend the catalog, so it says why and stays
        loop.send(Refusal(request_of(None), "the catalog", str(error)))
        while loop.receive()[0]:
            pass
        return
    with Sockets(start.settings.endpoints) as sockets, closing(desk.jobs):
        _serve(loop, start, desk, sockets)
