"""The loop's end of a worker process."""

import os
import select
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from modeld.bus.visionipc import StreamBuffers
from modeld.core.crew import Fault, Finished, Loaded, Loading, News
from modeld.core.pairing import Pair
from modeld.service import channel
from modeld.store.task import explain
from modeld.util.process import FROZEN_AFTER_S, Child, reap

_SPIN_IF_STEP_UNDER_S = 0.002
"""Waking from sleep costs about 0.1 ms. Spinning saves that, but beside a slow engine it would only steal its core."""
_SPIN_LIMIT_NS = 3_000_000
_SPARE_PAUSE_S = 10.0
_FINISHED = Finished()


def _new_process() -> Child:
    return Child("modeld.service.worker:main", "modeld.spare")


class Workers:
    """What all workers share: a descriptor that is readable while any has news, and a spare process."""

    def __init__(self, interrupt: int, spare: Child | None) -> None:
        """No wait for a worker outlasts `interrupt` becoming readable."""
        self.interrupt, self.news = interrupt, select.epoll()
        self._spare, self._spare_after_s = spare, 0.0

    def hire(self, job: channel.Load) -> "Worker":
        self.check()
        spare, self._spare, self._spare_after_s = self._spare, None, 0.0
        return Worker(self, spare or _new_process(), job)

    def keep_spare(self) -> None:
        """Importing the libraries takes half of a worker's start, so the next one does that beforehand."""
        if not self._spare and time.monotonic() >= self._spare_after_s:
            self._spare_after_s = time.monotonic() + _SPARE_PAUSE_S
            with suppress(OSError):  # all goes on without one
                self._spare = _new_process()

    def check(self) -> None:
        reap()
        if self._spare and (self._spare.exit_code is not None or self._spare.frozen()):
            self._spare.kill()
            self._spare = None

    def close(self) -> None:
        if self._spare:
            self._spare.kill()
        reap(wait=True)
        self.news.close()


class Worker:
    ready: channel.Ready
    mailbox: channel.Mailbox

    def __init__(self, workers: Workers, child: Child, job: channel.Load) -> None:
        self._workers, self._child, self.pid = workers, child, child.pid
        self._descriptors, self._poller = ExitStack(), select.poll()
        self._poller.register(workers.interrupt, select.POLLIN)
        self._requested = self._finished = self._roused = -1
        self._spin_ns, self._idle = 0, False
        self._watch(child.fileno())
        child.send(job)

    @property
    def quick(self) -> bool:
        """Whether its steps are so short that waking up counts."""
        return bool(self._spin_ns)

    def attach(self, streams: Sequence[StreamBuffers]) -> None:
        for buffers in streams:
            self._child.send(channel.Map(buffers), buffers.descriptors)
        self._child.send(channel.Attach())
        self._idle = False

    def limber(self) -> None:
        """The worker limbers its engine, and sleeps again."""
        os.eventfd_write(self._roused, 1)

    def rouse(self) -> None:
        """A step is about to be asked for. The worker wakes while the frames are paired, and not after."""
        if self._spin_ns:
            os.eventfd_write(self._roused, channel.ROUSED_NS)

    def start_step(self, pair: Pair, *, skip: bool) -> None:
        main, extra = pair
        channel.REQUEST.pack_into(self.mailbox.request, 0, main.stream, main.buffer, extra.stream, extra.buffer, skip)
        os.eventfd_write(self._requested, 1)
        self._idle = False

    def silent(self) -> bool:
        """Whether it has no news."""
        return not self._poller.poll(0)

    def news(self, timeout_s: float) -> News | None:
        spin_until_ns = time.monotonic_ns() + self._spin_ns if timeout_s else 0
        while not (events := self._poller.poll(0)) and time.monotonic_ns() < spin_until_ns:
            pass
        if not events and not (timeout_s and (events := self._poller.poll(1000 * timeout_s))):
            frozen = self._idle and self._child.frozen()  # one that is not idle has a deadline
            return Fault(f"its worker was frozen for {FROZEN_AFTER_S:.0f} s") if frozen else None
        if (source := self._finished if (self._finished, select.POLLIN) in events else events[0][0]) == self._finished:
            os.eventfd_read(self._finished)
            self._idle = True
            return _FINISHED
        if source == self._workers.interrupt:
            raise InterruptedError
        try:
            return self._heard()
        except OSError as error:
            return Fault(f"its worker cannot be heard: {error.strerror}")

    def close(self) -> None:
        self._descriptors.close()
        self._child.kill()

    def _watch(self, descriptor: int) -> None:
        self._poller.register(descriptor, select.POLLIN)
        self._workers.news.register(descriptor, select.EPOLLIN)
        self._descriptors.callback(self._workers.news.unregister, descriptor)

    def _heard(self) -> News:
        match self._child.receive():
            case Loading() as loading, _:
                return loading
            case channel.Ready() as ready, (memory, *events):
                for descriptor in events:
                    self._descriptors.callback(os.close, descriptor)
                self._requested, self._finished, self._roused = events
                self._watch(self._finished)
                self.ready, self.mailbox = ready, channel.Mailbox(memory, ready.contract.output_size)
                os.close(memory)
                if ready.step_s < _SPIN_IF_STEP_UNDER_S and len(os.sched_getaffinity(0)) > 2:
                    self._spin_ns = _SPIN_LIMIT_NS
                return Loaded(ready.contract.history_steps, ready.step_s)
            case channel.Failed(error, for_good), _:
                return Fault(explain(error), error, for_good)
        return Fault(f"its worker {self._child.ending}")
