"""The loop's end of a worker process."""

import os
import select
import socket
import subprocess
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from modeld.bus.visionipc import StreamBuffers
from modeld.core.crew import Fault, Finished, Loaded, Loading, News
from modeld.core.pairing import Pair
from modeld.engines.processes import dying_code, ending
from modeld.service import channel
from modeld.service.child import kill, spawn
from modeld.service.scheduling import demote
from modeld.store.task import explain

_SPIN_IF_STEP_UNDER_S = 0.002
"""Waking from sleep costs about 0.1 ms. Spinning saves that, but beside a slow engine it would only steal its core."""
_SPIN_LIMIT_NS = 3_000_000
_SPARE_PAUSE_S = 10.0
_FINISHED = Finished()


def _event(stack: ExitStack, flags: int = 0) -> int:
    stack.callback(os.close, descriptor := os.eventfd(0, os.EFD_CLOEXEC | flags))
    return descriptor


class Workers:
    """What all workers share: a descriptor that is readable while any has news, a spare, and the burial of the dead."""

    def __init__(self, interrupt: int) -> None:
        """No wait for a worker outlasts `interrupt` becoming readable."""
        self.interrupt, self.news = interrupt, select.epoll()
        self._dying: list[subprocess.Popen[bytes]] = []
        self._spare: Worker | None = None
        self._spare_after_s = 0.0

    def hire(self, job: channel.Load) -> "Worker":
        spare, self._spare, self._spare_after_s = self._spare, None, 0.0
        if spare and spare.ended:
            spare.close()
            spare = None
        worker = spare or Worker(self)
        worker.load(job)
        return worker

    def keep_spare(self) -> None:
        """Importing the libraries takes half of a worker's start, so the next one does that beforehand."""
        if (self._spare and not self._spare.ended) or time.monotonic() < self._spare_after_s:
            return
        if self._spare:
            self._spare.close()
        self._spare, self._spare_after_s = None, time.monotonic() + _SPARE_PAUSE_S
        with suppress(OSError):  # all goes on without one
            self._spare = Worker(self)

    def bury(self, process: subprocess.Popen[bytes]) -> None:
        """Without waiting: one that has a GPU takes many frames to die."""
        if process.returncode is None:
            demote(process.pid)
        kill(process)
        self._dying.append(process)

    def reap(self) -> None:
        self._dying = [process for process in self._dying if process.poll() is None]

    def close(self) -> None:
        if self._spare:
            self._spare.close()
        for process in self._dying:
            process.wait()
        self.news.close()


class Worker:
    ready: channel.Ready
    mailbox: channel.Mailbox

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        with ExitStack() as stack:
            self._control, theirs = map(stack.enter_context, socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            events = _event(stack, os.EFD_SEMAPHORE), _event(stack), _event(stack)
            self._requested, self._finished, self._roused = events
            with theirs:
                self._process = spawn("modeld.service.worker", (theirs.fileno(), *events))
            self._descriptors = stack.pop_all()
        self.pid = self._process.pid
        self._control.setblocking(False)
        self._poller = select.poll()
        self._poller.register(workers.interrupt, select.POLLIN)
        self._watched: tuple[int, ...] = ()
        self._spin_ns = 0

    @property
    def ended(self) -> bool:
        return self._process.poll() is not None

    def load(self, job: channel.Load) -> None:
        self._watched = self._finished, self._control.fileno()
        for descriptor in self._watched:
            self._poller.register(descriptor, select.POLLIN)
            self._workers.news.register(descriptor, select.EPOLLIN)
        self._send(job)

    def attach(self, streams: Sequence[StreamBuffers]) -> None:
        for buffers in streams:
            self._send(channel.Map(buffers), buffers.descriptors)
        self._send(channel.Attach())

    def limber(self, *, always: bool = False) -> None:
        """A step will soon be asked for. The worker limbers its engine, and sleeps again."""
        if self._spin_ns or always:
            os.eventfd_write(self._roused, 1)

    def rouse(self) -> None:
        """A step is about to be asked for. The worker wakes while the frames are paired, and not after."""
        if self._spin_ns:
            os.eventfd_write(self._roused, channel.ROUSED_NS)

    def start_step(self, pair: Pair, *, skip: bool) -> None:
        main, extra = pair
        channel.REQUEST.pack_into(self.mailbox.request, 0, main.stream, main.buffer, extra.stream, extra.buffer, skip)
        os.eventfd_write(self._requested, 1)

    def silent(self) -> bool:
        """Whether it has no news."""
        return not self._poller.poll(0)

    def news(self, timeout_s: float) -> News | None:
        spin_until_ns = time.monotonic_ns() + self._spin_ns if timeout_s else 0
        while not (events := self._poller.poll(0)) and time.monotonic_ns() < spin_until_ns:
            pass
        if not events and not (timeout_s and (events := self._poller.poll(1000 * timeout_s))):
            return None
        if (source := events[0][0]) == self._finished:
            os.eventfd_read(self._finished)
            return _FINISHED
        if source == self._workers.interrupt:
            raise InterruptedError
        try:
            return self._heard()
        except OSError as error:
            return Fault(f"its worker cannot be heard: {error.strerror}")

    def close(self) -> None:
        self._workers.bury(self._process)
        for descriptor in self._watched:
            self._workers.news.unregister(descriptor)
        self._descriptors.close()

    def _send(self, message: channel.Message, descriptors: Sequence[int] = ()) -> None:
        with suppress(OSError):  # its death or its deadline will say more
            channel.send(self._control, message, descriptors)

    def _heard(self) -> News:
        match channel.receive(self._control):
            case Loading() as loading, _:
                return loading
            case channel.Ready() as ready, (memory,):
                self.ready, self.mailbox = ready, channel.Mailbox(memory, ready.contract.output_size)
                os.close(memory)
                if ready.step_s < _SPIN_IF_STEP_UNDER_S and len(os.sched_getaffinity(0)) > 2:
                    self._spin_ns = _SPIN_LIMIT_NS
                return Loaded(ready.contract.history_steps, ready.step_s)
            case channel.Failed(error, for_good), _:
                return Fault(explain(error), error, for_good)
        return Fault(f"its worker {ending(code) if (code := dying_code(self.pid)) else 'ended; see the lines above'}")
