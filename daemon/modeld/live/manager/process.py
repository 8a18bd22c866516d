"""The manager's process. Its main thread handles one event at a time, and waits for nothing else."""

import logging
import threading
import time
from contextlib import closing
from functools import partial

from modeld.bus.params import ParamsWatcher, ParamValue
from modeld.bus.sockets import Sockets
from modeld.live.manager.forks import DOWNLOAD_KEYS, ForkInterface
from modeld.live.manager.jobs import Context
from modeld.live.manager.manager import Manager
from modeld.live.manager.protocol import LoadFailed, Outcome, Refusal, Serving, Start
from modeld.store import keys
from modeld.util.errors import ModeldError
from modeld.util.logs import logging_to
from modeld.util.process import BEAT_S, Parent

_WATCHED = (keys.RUNNER_CACHE, keys.ACTIVE_BUNDLE, *DOWNLOAD_KEYS, keys.CLEAR_CACHE)


@logging_to(logging.StreamHandler())
def main(loop: Parent) -> None:
    if not isinstance(start := loop.receive()[0], Start):
        return
    try:
        context = Context(start.settings, loop.send)
    except ModeldError as error:  # a restart would not fix the catalog, so report it and stay
        for request, name in (*start.pending, (keys.request_of(None), "the catalog")):
            loop.send(Refusal(request, name, str(error)))
        while loop.receive()[0]:
            pass
        return
    with Sockets(start.settings.endpoints) as sockets, closing(context.jobs):
        _serve(loop, start, context, sockets)


def _serve(loop: Parent, start: Start, context: Context, sockets: Sockets) -> None:
    jobs, watcher, stopping = context.jobs, ParamsWatcher(context.params, _WATCHED), threading.Event()
    context.values = watcher.changes()
    manager = Manager(context, start)
    forks = ForkInterface(context, manager, sockets)
    manager.start(start)

    def on_message(message: object) -> None:
        match message:
            case Outcome():
                manager.on_outcome(message)
            case LoadFailed():
                manager.on_load_failed(message)
            case Serving():
                manager.on_serving(message)
                forks.serving = message

    def on_params(changes: dict[str, ParamValue]) -> None:
        context.values |= changes
        manager.on_params(changes)
        forks.on_params(changes)

    def read_messages() -> None:
        while message := loop.receive()[0]:
            jobs.post(partial(on_message, message))
        jobs.post(stopping.set)

    def watch_params() -> None:
        while True:
            watcher.wait()
            if changes := watcher.changes():
                jobs.post(partial(on_params, changes))

    for target in (read_messages, watch_params):
        threading.Thread(target=target, daemon=True).start()
    tick_at_s = 0.0
    while not stopping.is_set():
        loop.beat()
        manager.update()
        forks.update()
        if not context.lookups:  # one may yet resume a download
            manager.refuse_unanswered()
        if time.monotonic() >= tick_at_s:
            tick_at_s = time.monotonic() + min(BEAT_S, context.settings.check_interval)
            manager.tick()
            forks.tick()
        jobs.handle_next(tick_at_s - time.monotonic())
    forks.stop()
