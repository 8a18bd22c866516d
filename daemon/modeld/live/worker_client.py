"""The loop's end of a worker process: the executor of a live session."""

import os
import select
import time
import weakref
from contextlib import ExitStack, suppress

import numpy as np

from modeld.bus.outputs import Messages
from modeld.core.arrays import Floats
from modeld.core.inputs import StepInputs, VehicleState
from modeld.core.pairing import FramePair
from modeld.live import worker_protocol as protocol
from modeld.live.cameras import Cameras
from modeld.live.failover import Blame
from modeld.live.fault_recorder import FaultRecorder
from modeld.live.pool import Fault, Finished, Loaded, Loading, Report
from modeld.session import RoadSession
from modeld.settings import Settings
from modeld.util.errors import DeviceError, explain
from modeld.util.process import FROZEN_AFTER_S, Child, ChildDied, reap

PASSING_ERRORS = (DeviceError, ChildDied, OSError)
"""A GPU error, a killed compiler or a full disk says nothing about the model."""

_FAST_STEP_S = 0.002
"""Waking from sleep costs about 0.1 ms. Spinning saves that, but beside a slow engine it would only steal its core."""
_MAX_SPIN_NS = 3_000_000
_SPARE_PAUSE_S = 10.0
_FINISHED = Finished()


class WorkerLauncher:
    """Starts workers, from a spare process if there is one."""

    def __init__(
        self, settings: Settings, cameras: Cameras, recorder: FaultRecorder | None, stop: int, spare: Child | None
    ) -> None:
        """Every wait for a worker ends when `stop` becomes readable."""
        self.settings, self.cameras, self.recorder, self.stop = settings, cameras, recorder, stop
        self.reports = select.epoll()
        """Readable while any worker has something to report."""
        self._spare, self._spare_after_s = spare, 0.0

    def start(self, job: protocol.Load) -> "WorkerClient":
        self.check()
        spare, self._spare, self._spare_after_s = self._spare, None, 0.0
        return WorkerClient(self, spare or _new_process(), job)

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
        self.reports.close()


def _new_process() -> Child:
    return Child("modeld.live.worker:main", "modeld.spare")


class _ZeroExecutor:
    """For the dummy session of `WorkerClient.warm_caches`."""

    def __init__(self, output_size: int) -> None:
        self.inputs, self._output = StepInputs(), np.zeros(output_size, np.float32)

    def submit(self, pair: FramePair, *, skip: bool) -> None: ...

    def collect(self) -> Floats:
        return self._output

    def reset(self) -> None: ...


class WorkerClient:
    ready: protocol.Ready
    inputs: StepInputs
    messages: Messages
    """These three exist once it has reported `Loaded`."""

    def __init__(self, launcher: WorkerLauncher, child: Child, job: protocol.Load) -> None:
        self._launcher, self._recorder, self._child, self.pid = launcher, launcher.recorder, child, child.pid
        self._descriptors, self._poller = ExitStack(), select.poll()
        self._poller.register(launcher.stop, select.POLLIN)
        self._requested = self._finished = self._wake = -1
        self._idle = False
        self.fast = False
        """Whether its steps are so short that the time to wake up counts."""
        self.marks_ns: tuple[int, ...] = ()
        """When the latest step was submitted, started, finished and collected."""
        self._watch(child.fileno())
        child.send(job)

    def open_session(self, *, mid_drive: bool) -> RoadSession:
        session = RoadSession(self.ready.contract, self, self._launcher.settings.intrinsics, mid_drive=mid_drive)
        self._session: RoadSession = weakref.proxy(session)  # a cycle would keep a dead worker's memory mapped
        self._dummy.decoder = session.decoder
        return session

    def submit(self, pair: FramePair, *, skip: bool) -> None:
        (main, extra), self.marks_ns, self._idle = pair, (time.monotonic_ns(),), False
        protocol.REQUEST.pack_into(self._memory.request, 0, main.stream, main.buffer, extra.stream, extra.buffer, skip)
        os.eventfd_write(self._requested, 1)
        if self._recorder:
            self._recorder.submitted(self.pid, self.ready, self._session)

    def collect(self) -> Floats:
        """Call it once `poll` has reported `Finished`."""
        self.marks_ns += (*protocol.REPLY.unpack(self._memory.reply), time.monotonic_ns())
        if self._recorder:
            self._recorder.collected(self.pid, self._memory.output)
        return self._memory.output

    def reset(self) -> None:
        """It also gives the worker the cameras' present buffers."""
        for buffers in self._launcher.cameras.streams:
            self._child.send(protocol.Map(buffers), buffers.descriptors)
        self._child.send(protocol.Attach())
        self._idle = False

    def poll(self, timeout_s: float) -> Report | None:
        spin_until_ns = time.monotonic_ns() + _MAX_SPIN_NS if timeout_s and self.fast else 0
        while not (events := self._poller.poll(0)) and time.monotonic_ns() < spin_until_ns:
            pass
        if not events and not (timeout_s and (events := self._poller.poll(1000 * timeout_s))):
            frozen = self._child.frozen(beats=self._idle)  # one that is not idle also has a deadline
            return Fault(f"its worker was frozen for {FROZEN_AFTER_S:.0f} s") if frozen else None
        if (self._finished, select.POLLIN) in events:
            os.eventfd_read(self._finished)
            self._idle = True
            return _FINISHED
        if events[0][0] == self._launcher.stop:
            raise InterruptedError
        try:
            return self._receive()
        except OSError as error:
            return Fault(f"its worker's message cannot be read: {error.strerror}", Blame.DEVICE)

    def kill(self, fault: str = "") -> None:
        if self._recorder:
            self._recorder.ended(self.pid, fault)
        self._descriptors.close()
        self._child.kill()

    # The next three only save time. docs/performance.md has the gain of each.

    def wake(self) -> None:
        """A step is about to come. The worker wakes while the frames are paired, and not after."""
        if self.fast:
            os.eventfd_write(self._wake, protocol.MAX_SPIN_NS)

    def update_warps(self, vehicle: VehicleState) -> None:
        """Between frames. A warp on the processor takes milliseconds to follow a calibration, so it is told at once."""
        before = self.inputs.warps.tobytes()
        self._session.update_warps(vehicle)
        if self.inputs.warps.tobytes() != before and self.ready.target.spec.warps_on_host:
            os.eventfd_write(self._wake, 1)

    def warm_caches(self) -> None:
        """While the network runs, takes a dummy output through decoding. After 50 ms that code has left the caches."""
        if not self._poller.poll(0):
            dummy, session = self._dummy, self._session
            dummy.pair, dummy.vehicle = session.pair, session.vehicle
            output = dummy.collect(overwritten=self._launcher.cameras.overwritten(session.pair))
            if output and not self._poller.poll(0):
                next(self.messages.outputs(output, 0, 0.0))

    def _watch(self, descriptor: int) -> None:
        self._poller.register(descriptor, select.POLLIN)
        self._launcher.reports.register(descriptor, select.EPOLLIN)
        self._descriptors.callback(self._launcher.reports.unregister, descriptor)

    def _receive(self) -> Report:
        match self._child.receive():
            case protocol.Phase(name), _:
                return Loading(name)
            case protocol.Ready() as ready, (memory, *events):
                self._connect(ready, memory, events)
                return Loaded(ready.step_s)
            case protocol.Failed(error, in_model), _:
                blame = Blame.MODEL if in_model and not isinstance(error, PASSING_ERRORS) else Blame.DEVICE
                return Fault(explain(error), blame, error)
        return Fault(f"its worker {self._child.ending}")

    def _connect(self, ready: protocol.Ready, memory: int, events: list[int]) -> None:
        for descriptor in events:
            self._descriptors.callback(os.close, descriptor)
        try:
            self.ready, self._memory = ready, protocol.StepMemory(memory, ready.contract.output_size)
        finally:
            os.close(memory)
        self._requested, self._finished, self._wake = events
        self._watch(self._finished)
        self.inputs = self._memory.inputs
        self.messages = Messages(ready.contract, with_raw=self._launcher.settings.raw_predictions)
        zeros = _ZeroExecutor(ready.contract.output_size)
        self._dummy = RoadSession(ready.contract, zeros, self._launcher.settings.intrinsics)
        self.fast = ready.step_s < _FAST_STEP_S and len(os.sched_getaffinity(0)) > 2
