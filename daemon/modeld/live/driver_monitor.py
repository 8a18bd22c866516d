"""Driver monitoring: a process with its own camera stream, model and publisher, so it never delays the road model."""

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing

import zmq

from modeld.bus.outputs import DRIVER_SERVICE, TIMING_SERVICE, driver_state
from modeld.bus.sockets import Sockets, receive
from modeld.bus.visionipc import StreamBuffers
from modeld.core.arrays import Bytes
from modeld.core.behaviour import STEP_NS
from modeld.core.geometry import Stream
from modeld.core.inputs import VehicleState
from modeld.core.pairing import FramePair
from modeld.engines.base import Engine, LocalExecutor
from modeld.engines.factory import open_engine, warm_up
from modeld.live.cameras import Cameras
from modeld.models.contract import Contract
from modeld.models.reader import read_contract
from modeld.session import DriverSession
from modeld.settings import Settings
from modeld.store.operation import Operation
from modeld.store.sources import fetched
from modeld.util.logs import logging_to, repeats
from modeld.util.memory import collect_by_hand, collect_if_due
from modeld.util.process import Parent
from modeld_msgs import decode

_CAMERA_CHECK_MS = 500
_JITTER_NS = 3_000_000  # of cameras and schedulers

log = logging.getLogger(__name__)


class _Monitor:
    def __init__(
        self, settings: Settings, vehicle: VehicleState, model: Contract, engine: Engine, sockets: Sockets
    ) -> None:
        self._with_raw, self._vehicle, self._engine = settings.raw_predictions, vehicle, engine
        self._publisher, self._road_timing = sockets.publisher(DRIVER_SERVICE), sockets.subscriber(TIMING_SERVICE)
        self._step_ns, self._road_frame_ns = int(1e9 * warm_up(engine, model.view)), 0
        self._session = DriverSession(model, LocalExecutor(engine))
        self._cameras, self._buffers = Cameras(sockets, [Stream.DRIVER]), list[Bytes]()

    def serve(self, loop: Parent) -> None:
        self._cameras.start(self._attach)
        collect_by_hand()
        while True:
            loop.beat()
            collect_if_due()
            if arrived := self._cameras.sockets[Stream.DRIVER].poll(_CAMERA_CHECK_MS):
                self._wait_for_turn()
            while loop.has_message():
                self._vehicle.calibration = loop.receive()[0]
                if self._vehicle.calibration is None:  # the loop has ended
                    return
            if not arrived:
                self._cameras.refresh()
                continue
            self._cameras.read(Stream.DRIVER, time.monotonic_ns())
            if pair := self._cameras.take():
                self._on_frame(pair)

    def _on_frame(self, pair: FramePair) -> None:
        frame, started_ns = pair.main._replace(pixels=self._buffers[pair.main.buffer]), time.monotonic_ns()
        self._session.submit(FramePair(frame, frame), self._vehicle)
        now_ns, output = time.monotonic_ns(), self._session.collect(overwritten=self._cameras.overwritten(pair))
        self._step_ns += (now_ns - started_ns - self._step_ns) // 8
        if output:
            self._publisher.send(driver_state(output, now_ns, (now_ns - started_ns) / 1e9, with_raw=self._with_raw))
        else:
            log.error("driver frame %d gave a non-finite output", frame.frame_id, extra=repeats("nan"))

    def _attach(self, streams: Sequence[StreamBuffers]) -> None:
        self._buffers = [pixels for buffers in streams for pixels in buffers.map()]
        self._engine.attach(self._buffers)

    def _wait_for_turn(self) -> None:
        """A GPU runs one process at a time, whatever their priorities, so this one keeps to the road model's gaps."""
        self._read_road_timing()
        if wait := wait_ns(time.monotonic_ns(), self._road_frame_ns, self._step_ns):
            self._road_timing.poll(wait // 1_000_000, zmq.POLLIN)
            self._read_road_timing()

    def _read_road_timing(self) -> None:
        if data := receive(self._road_timing):
            self._road_frame_ns = decode(data).modeldTiming.receivedMonoTime


def wait_ns(now_ns: int, road_frame_ns: int, work_ns: int) -> int:
    """How long to wait for the road model's next step to end; 0 to start at once.

    `road_frame_ns` is when the frame of its last finished step arrived. If two more are overdue, it is not running.
    """
    if now_ns + work_ns + _JITTER_NS <= road_frame_ns + STEP_NS:
        return 0
    return max(0, road_frame_ns + 3 * STEP_NS - now_ns)


@logging_to(logging.StreamHandler())
def main(loop: Parent) -> None:
    """The loop sends the settings and its calibration, and then each new calibration."""
    if not (first_message := loop.receive()[0]):
        return
    settings, vehicle = first_message[0], VehicleState(calibration=first_message[1])
    with ExitStack() as stack:
        with loop.busy():
            files = fetched(settings.driver_model or "", settings.home, settings.sources, Operation(max_failures=1))
            path, sockets = stack.enter_context(files), stack.enter_context(Sockets(settings.endpoints))
            contract = read_contract(path, driver=True)
            engine = stack.enter_context(closing(open_engine(contract, settings.engine_options)))
            monitor = _Monitor(settings, vehicle, contract, engine, sockets)
        if contract.toy:
            log.warning("%s is %s: it cannot monitor a driver", contract.name, contract.toy)
        log.info("monitoring the driver: %s with %s", contract.name, engine.description)
        monitor.serve(loop)
