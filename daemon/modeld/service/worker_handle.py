"""The loop's end of a worker."""

import os
import select
import socket
import time
from collections.abc import Sequence
from contextlib import suppress

from modeld.bus.visionipc import StreamBuffers
from modeld.core.errors import ModeldError
from modeld.core.pairing import Pair
from modeld.engines.processes import ending
from modeld.service import channel
from modeld.service.child import kill, spawn

_SPIN_IF_STEP_UNDER_S = 0.002
"""Waking from sleep costs about 0.1 ms. Spinning saves that, but beside a slow engine it would only steal its core."""
_SPIN_LIMIT_NS = 3_000_000


class Worker:
    mailbox: channel.Mailbox

    def __init__(self, job: channel.Load, interrupt: int) -> None:
        """No wait outlasts `interrupt` becoming readable."""
        self._control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._requested, self._finished = os.eventfd(0), os.eventfd(0)
        with theirs:
            self._process = spawn("modeld.service.worker", (theirs.fileno(), self._requested, self._finished))
        self._poller = select.poll()
        for descriptor in (self._finished, self._control, interrupt):
            self._poller.register(descriptor, select.POLLIN)
        self._spin_ns = 0
        self._send(job)

    def wait_ready(self) -> channel.Ready:
        ready, (memory,) = self._answer()
        assert isinstance(ready, channel.Ready)
        self.mailbox = channel.Mailbox(memory, ready.contract.output_size)
        os.close(memory)
        if ready.step_s < _SPIN_IF_STEP_UNDER_S and len(os.sched_getaffinity(0)) > 2:
            self._spin_ns = _SPIN_LIMIT_NS
        return ready

    def attach(self, streams: Sequence[StreamBuffers]) -> None:
        for buffers in streams:
            self._send(channel.Map(buffers), buffers.descriptors)
        self._send(channel.Attach())
        self._answer()

    def reset(self) -> None:
        self._send(channel.Reset())
        self._answer()

    def start_step(self, pair: Pair, *, skip: bool) -> None:
        main, extra = pair
        channel.REQUEST.pack_into(self.mailbox.request, 0, main.stream, main.buffer, extra.stream, extra.buffer, skip)
        os.eventfd_write(self._requested, 1)

    def finish_step(self) -> tuple[int, int]:
        """Waits until the mailbox holds the output. Returns when the engine started and finished."""
        spin_until_ns = time.monotonic_ns() + self._spin_ns
        while not (events := self._poller.poll(0 if time.monotonic_ns() < spin_until_ns else None)):
            pass
        if events[0][0] != self._finished:
            self.check()
        os.eventfd_read(self._finished)
        started_ns, finished_ns = channel.REPLY.unpack(self.mailbox.reply)
        return started_ns, finished_ns

    def fileno(self) -> int:
        """Becomes readable between steps only if the worker has failed; then call `check`."""
        return self._control.fileno()

    def check(self) -> None:
        self._answer()

    def close(self) -> None:
        kill(self._process)
        self._process.wait()
        self._control.close()
        os.close(self._requested)
        os.close(self._finished)

    def _send(self, message: channel.Message, descriptors: Sequence[int] = ()) -> None:
        with suppress(ConnectionError):  # the answer will say why it is gone
            channel.send(self._control, message, descriptors)

    def _answer(self) -> tuple[channel.Message, list[int]]:
        if [descriptor for descriptor, _ in self._poller.poll()] != [self._control.fileno()]:
            raise InterruptedError
        message, descriptors = channel.receive(self._control)
        if isinstance(message, channel.Failed):
            raise message.error
        if message is None:
            how = ending(self._process.wait())
            raise ModeldError(f"the model's worker {how}; see the lines above and the kernel's log, then start again")
        return message, descriptors
