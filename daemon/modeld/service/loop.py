"""The frame loop: pair frames, request a step, decode, publish."""

import gc
import logging
import signal
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import zmq

from modeld.bus.outputs import OUTPUT_SERVICES, TIMING_SERVICE, Messages
from modeld.bus.sockets import Socket, Sockets
from modeld.bus.visionipc import StreamBuffers
from modeld.core.calibrator import Calibrator
from modeld.core.geometry import Stream
from modeld.core.pairing import Pair
from modeld.core.pipeline import Pipeline, Result
from modeld.service.cameras import Cameras
from modeld.service.channel import Load, Ready
from modeld.service.child import Child
from modeld.service.listener import Listener
from modeld.service.logs import repeats
from modeld.service.worker_handle import Worker
from modeld.settings import Settings

_CAMERA_CHECK_NS = 500_000_000
"""How long frames may be absent before the camera server is asked whether it is there."""

log = logging.getLogger(__name__)


def run(settings: Settings, model: Path) -> None:
    """Serves until SIGTERM or SIGINT."""
    with _stop_signals() as stop, Sockets(settings.endpoints) as sockets, suppress(InterruptedError):
        # Bound first: a second daemon should fail at once, not after compiling.
        publishers = {service: sockets.publisher(service) for service in (*OUTPUT_SERVICES, TIMING_SERVICE)}
        poller = sockets.poller()
        with (
            closing(Worker(Load(model, settings.behaviour, settings.engine_options), stop)) as worker,
            closing(Listener(sockets, poller, settings)) as listener,
            ExitStack() as stack,
        ):
            cameras, children = Cameras(sockets), []
            loop = _Loop(settings, worker.wait_ready(), worker, listener, cameras, publishers)
            if settings.driver_model:
                children.append(Child("driver monitoring", "modeld.service.driver_worker", lambda: settings, poller))
                stack.callback(children[0].close)
            loop.serve(poller, stop, children)
    log.info("stopped")


@contextmanager
def _stop_signals() -> Iterator[int]:
    """A descriptor that becomes readable when the daemon is told to stop."""
    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setblocking(False)
        signal.set_wakeup_fd(writer.fileno())
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: None)
        try:
            yield reader.fileno()
        finally:
            signal.set_wakeup_fd(-1)


class _Loop:
    def __init__(
        self,
        settings: Settings,
        ready: Ready,
        worker: Worker,
        listener: Listener,
        cameras: Cameras,
        publishers: dict[str, Socket],
    ) -> None:
        contract = ready.contract
        self._worker, self._listener, self._cameras, self._publishers = worker, listener, cameras, publishers
        self._new_pipeline = partial(
            Pipeline, contract.heads, contract.behaviour, settings.optics, worker.mailbox.inputs, contract.view
        )
        self._pipeline = self._new_pipeline()
        self._messages = Messages.of(contract, self._pipeline, with_raw=settings.raw_predictions)
        self._optics = settings.optics
        self._last: Result | None = None
        self._described: object = None
        self._calibrator = Calibrator() if settings.calibrate else None
        if contract.toy:
            log.warning("%s is %s: its outputs must never control a vehicle", contract.name, contract.toy)
        log.info("ready: %s (%s family) with %s", contract.name, contract.family, ready.description)

    def serve(self, poller: zmq.Poller, stop: int, children: Sequence[Child]) -> None:
        cameras, worker = self._cameras, self._worker
        streams = {subscriber: stream for stream, subscriber in cameras.sockets.items()}
        for source in (*streams, worker.fileno(), stop):
            poller.register(source, zmq.POLLIN)
        cameras.start(self._attach)
        gc.collect()
        gc.freeze()
        gc.disable()  # it runs between frames instead

        check_at_ns = time.monotonic_ns() + _CAMERA_CHECK_NS
        while True:
            events = poller.poll(_CAMERA_CHECK_NS // 1_000_000)
            now_ns = time.monotonic_ns()
            for source, _ in events:
                if source in streams:
                    cameras.read(streams[source], now_ns)
                elif source == stop:
                    return
                elif source == worker.fileno():
                    worker.check()
                elif isinstance(source, int):
                    next(child for child in children if child.fileno() == source).receive()
                else:
                    self._listener.arrived(source)

            if pair := cameras.take():
                self._step(pair)
            elif now_ns >= check_at_ns:
                cameras.refresh()
            else:
                self._pipeline.aim(self._listener.world)
                continue
            check_at_ns = now_ns + _CAMERA_CHECK_NS
            for child in children:
                child.tend()
            gc.collect()

    def _attach(self, streams: Sequence[StreamBuffers]) -> None:
        self._worker.attach(streams)
        self._worker.reset()  # another run of the camera is another drive
        self._pipeline, self._last = self._new_pipeline(), None

    def _step(self, pair: Pair) -> None:
        pipeline, world, clock = self._pipeline, self._listener.world, time.monotonic_ns
        paired_ns = clock()
        pipeline.prepare(pair, world)
        prepared_ns = clock()
        self._worker.start_step(pair, skip=(skip := pipeline.skips(pair)))
        self._listener.sample()
        self._rehearse()
        started_ns, finished_ns = self._worker.finish_step()
        collected_ns = clock()
        if skip:
            return

        if (result := pipeline.conclude(pair, world, self._worker.mailbox.output)) is None:
            log.error(
                "frame %d gave a non-finite output; emptying the history", pair.main.frame_id, extra=repeats("nan")
            )
            self._worker.reset()
            return
        if self._cameras.overwritten(pair):
            log.warning("frame %d was overwritten while it was read", pair.main.frame_id, extra=repeats("overwritten"))
            result = result._replace(valid=False)
        decoded_ns = clock()

        sent_ns = 0
        for service, data in self._messages.outputs(result, decoded_ns, (decoded_ns - prepared_ns) / 1e9):
            self._publishers[service].send(data)
            sent_ns = sent_ns or clock()
        marks = (
            pair.main.received_ns,
            paired_ns,
            prepared_ns,
            started_ns,
            finished_ns,
            collected_ns,
            decoded_ns,
            sent_ns,
        )
        self._publishers[TIMING_SERVICE].send(self._messages.timing(result, clock(), marks))
        self._last = result
        if self._calibrator and self._calibrator.update(world, result.prediction.pose, result.prediction.pose_std):
            log.info("estimated calibration: %.4f,%.4f,%.4f", *self._calibrator.estimate, extra=repeats("estimate"))
        self._remark(pair)

    def _rehearse(self) -> None:
        """Decodes a dummy while the worker is busy: after 50 ms, that code has left the caches."""
        if self._last:
            self._pipeline.rehearse(self._listener.world)
            self._cameras.overwritten(self._last.pair)
            next(self._messages.outputs(self._last, 0, 0.0))

    def _remark(self, pair: Pair) -> None:
        world = self._listener.world
        if pair.skewed:
            skew_ms = abs(pair.main.sof_ns - pair.extra.sof_ns) / 1e6
            log.warning(
                "the cameras are %.0f ms out of step at frame %d", skew_ms, pair.main.frame_id, extra=repeats("skew")
            )
        if world.calibration is None and not self._calibrator:
            log.warning(
                "outputs are marked invalid until a liveCalibration arrives; if none will, pass --calibration 0,0,0",
                extra=repeats("calibration"),
            )
        if (camera := self._optics.pinhole(pair.main, world)) != self._described:
            self._described = camera
            flag = "--wide-focal" if pair.main.stream is Stream.WIDE else "--focal"
            log.info("the main camera's focal length is taken to be %.0f px (%s sets it)", camera.fx, flag)
