"""Driver monitoring: a process with its own camera stream, model and publisher, which the road model never meets."""

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress

import zmq

from modeld.bus.driver_state import DRIVER_SERVICE, driver_state
from modeld.bus.inputs import apply_event
from modeld.bus.outputs import TIMING_SERVICE
from modeld.bus.sockets import Socket, Sockets, receive
from modeld.bus.visionipc import StreamBuffers
from modeld.core.driver import driver_inputs
from modeld.core.geometry import Stream
from modeld.core.nv12 import Image
from modeld.core.turns import wait_ns
from modeld.engines.base import Engine
from modeld.engines.factory import open_engine, warm_up
from modeld.engines.processes import collect_by_hand, collect_if_due
from modeld.models.contract import Contract
from modeld.models.reader import read_contract
from modeld.service.cameras import Cameras
from modeld.service.logs import logging_to, repeats
from modeld.settings import Settings
from modeld.store.fetch import fetched
from modeld.store.task import Task
from modeld.util.process import Parent
from modeld_msgs import MessageError, decode

_CAMERA_CHECK_MS = 500

log = logging.getLogger(__name__)


class _Monitor:
    def __init__(self, settings: Settings, contract: Contract, engine: Engine, sockets: Sockets, publisher: Socket):
        self._settings, self._contract, self._engine, self._publisher = settings, contract, engine, publisher
        self._world, self._step_ns, self._road_frame_ns = settings.world, int(1e9 * warm_up(engine, contract.view)), 0
        self._cameras, self._images = Cameras(sockets, [Stream.DRIVER]), list[Image]()
        self._calibration = sockets.subscriber("liveCalibration", also=settings.remote_endpoints)
        self._timing = sockets.subscriber(TIMING_SERVICE)

    def serve(self, loop: Parent) -> None:
        self._cameras.start(self._attach)
        collect_by_hand()
        while True:
            loop.beat()
            collect_if_due()
            if not self._cameras.sockets[Stream.DRIVER].poll(_CAMERA_CHECK_MS):
                self._cameras.refresh()
                continue
            self._await_turn()
            self._cameras.read(Stream.DRIVER, time.monotonic_ns())
            self._step()

    def _attach(self, streams: Sequence[StreamBuffers]) -> None:
        self._images = [Image(pixels, buffers.layout) for buffers in streams for pixels in buffers.map()]
        self._engine.attach([image.pixels for image in self._images])

    def _await_turn(self) -> None:
        """A GPU runs one process at a time, whatever their priorities, so this one keeps to the road model's gaps."""
        self._note_road_step()
        if wait := wait_ns(time.monotonic_ns(), self._road_frame_ns, self._step_ns):
            self._timing.poll(wait // 1_000_000, zmq.POLLIN)
            self._note_road_step()

    def _note_road_step(self) -> None:
        if data := receive(self._timing):
            self._road_frame_ns = decode(data).modeldTiming.receivedMonoTime

    def _step(self) -> None:
        if (data := receive(self._calibration)) and not self._settings.calibration:
            with suppress(MessageError):  # the loop reports it
                apply_event(self._world, "liveCalibration", data)
        if not (pair := self._cameras.take()):
            return
        frame, image, started_ns = pair.main, self._images[pair.main.buffer], time.monotonic_ns()
        raw = self._engine.step(image, image, driver_inputs(frame.layout, self._world))
        now_ns, valid = time.monotonic_ns(), not self._cameras.overwritten(pair)
        self._step_ns += (now_ns - started_ns - self._step_ns) // 8
        times, with_raw = (now_ns, (now_ns - started_ns) / 1e9), self._settings.raw_predictions
        if data := driver_state(raw, self._contract.heads, frame.frame_id, *times, with_raw=with_raw, valid=valid):
            self._publisher.send(data)
        else:
            log.error("driver frame %d gave a non-finite output", frame.frame_id, extra=repeats("nan"))


@logging_to(logging.StreamHandler())
def main(loop: Parent) -> None:
    if not isinstance(settings := loop.receive()[0], Settings):
        return
    with ExitStack() as stack:
        with loop.busy():
            files = fetched(settings.driver_model or "", settings.home, settings.sources, Task(patience=1))
            path, sockets = stack.enter_context(files), stack.enter_context(Sockets(settings.endpoints))
            contract = read_contract(path, driver=True)
            publisher = sockets.publisher(DRIVER_SERVICE)
            engine = stack.enter_context(closing(open_engine(contract, settings.engine_options)))
            monitor = _Monitor(settings, contract, engine, sockets, publisher)
        if contract.toy:
            log.warning("%s is %s: it cannot monitor a driver", contract.name, contract.toy)
        log.info("monitoring the driver: %s with %s", contract.name, engine.description)
        monitor.serve(loop)
