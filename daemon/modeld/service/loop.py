"""The frame loop: pair frames, request a step, decode, publish."""

import copy
import logging
import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial

import zmq

from modeld.bus.outputs import OUTPUT_SERVICES, TIMING_SERVICE
from modeld.bus.sockets import Sockets
from modeld.bus.visionipc import StreamBuffers
from modeld.core.agenda import Agenda
from modeld.core.calibrator import Calibrator
from modeld.core.causes import Cause, Ledger
from modeld.core.crew import Member, Step
from modeld.core.errors import Absent, ModeldError
from modeld.core.geometry import Stream
from modeld.core.lane_change import Desire
from modeld.core.pairing import Frame, Pair
from modeld.core.pipeline import Result
from modeld.engines.processes import collect_by_hand, collect_if_due
from modeld.service.cameras import Cameras
from modeld.service.listener import Listener
from modeld.service.logs import repeats
from modeld.service.manager.protocol import Offer
from modeld.service.notify import Notifier
from modeld.service.recording import Recording
from modeld.service.reloading import Reloader
from modeld.service.runner import Runner, Task
from modeld.service.scheduling import RunQueue, favour_loop
from modeld.service.signals import Signals
from modeld.service.status import STATUS_SERVICE, Board
from modeld.service.supervisor import Supervisor
from modeld.settings import Settings
from modeld.util.process import Child, RestartingChild

_RELAY_STOP_S = 1.0  # to remove its socket files

log = logging.getLogger(__name__)


def run(read_settings: Callable[[], Settings], spare: Child | None = None) -> None:
    """Serves until SIGTERM or SIGINT. SIGHUP reads the settings again."""
    settings, supervised = read_settings(), "NOTIFY_SOCKET" in os.environ
    with closing(Signals()) as signals, ExitStack() as stack, suppress(InterruptedError):
        try:
            _Loop(settings, read_settings, signals, stack, spare).serve()
        except Absent as error:
            # The units are not restarted after exit code 2, and at boot a device or an address may only be late.
            raise ModeldError(str(error)) if supervised else error from None
    log.info("stopped")


class _Loop:
    _as_met: Task

    def __init__(
        self,
        settings: Settings,
        read_settings: Callable[[], Settings],
        signals: Signals,
        stack: ExitStack,
        spare: Child | None,
    ) -> None:
        stop = signals.stop
        self._notifier = stack.enter_context(closing(Notifier()))
        sockets = stack.enter_context(Sockets(settings.endpoints))
        # Bound first: a second daemon should fail at once, not after compiling.
        self._publishers = {name: sockets.publisher(name) for name in (*OUTPUT_SERVICES, TIMING_SERVICE)}
        status = sockets.publisher(STATUS_SERVICE)
        self._stop, self._poller, self._cameras = stop, sockets.poller(), Cameras(sockets)
        self._dozer = sockets.poller()
        """Deaf to the car and the helpers. Each wake-up runs cold, so their messages are best read in one go."""
        self._supervisor = stack.enter_context(closing(Supervisor(settings, self._cameras, self._poller, stop, spare)))
        self._crew = self._supervisor.crew
        self._listener = stack.enter_context(closing(Listener(sockets, self._poller, settings)))
        self._ledger = Ledger(int(settings.latency_budget * 1e9))
        self._run_queue = stack.enter_context(closing(RunQueue()))
        self._board = Board(self._supervisor, self._cameras, self._listener, self._ledger, status.send)
        stack.callback(self._board.close)
        self._children = [self._supervisor.manager] if self._supervisor.manager else []
        if settings.driver_model:
            start = partial(Child, "modeld.service.driver_worker:main", "modeld.driver", niceness=10)
            driver = RestartingChild("driver monitoring", start, lambda: settings, self._poller)
            self._children.append(stack.enter_context(closing(driver)))
        if settings.remote_camera:
            start = partial(Child, "modeld.service.relay:main", "modeld.relay")
            relay = RestartingChild("the remote camera's relay", start, lambda: settings, self._poller)
            self._children.append(relay)
            stack.callback(relay.close, _RELAY_STOP_S)
        if settings.metrics_port:
            start = partial(Child, "modeld.monitor.exporter:main", "modeld.metrics", niceness=10)
            exporter = RestartingChild("the metrics' exporter", start, lambda: settings, self._poller)
            self._children.append(stack.enter_context(closing(exporter)))
        self._recording = None
        if (journal := self._supervisor.journal) is not None:
            self._recording = stack.enter_context(closing(Recording(settings, self._cameras, self._poller, journal)))
            self._children.append(self._recording.child)
        self._optics = settings.optics
        self._described: object = None
        self._calibrator = Calibrator() if settings.calibrate else None
        signals.on_reload(Reloader(settings, read_settings, self._listener.world).reload)
        favour_loop(settings)

    def serve(self) -> None:
        cameras, listener, clock = self._cameras, self._listener, time.monotonic_ns
        streams = {subscriber: stream for stream, subscriber in cameras.sockets.items()}
        for source in (*streams, self._supervisor.fileno(), self._stop):
            self._poller.register(source, zmq.POLLIN)
            self._dozer.register(source, zmq.POLLIN)
        cameras.start(self._attach)
        collect_by_hand()

        agenda, roused, dozing = Agenda(clock()), False, False
        while True:
            events = (self._dozer if dozing else self._poller).poll(agenda.wait_ms(clock()))
            now_ns, news, heard = clock(), [], False
            if dozing:
                events, dozing = self._poller.poll(0), False
            for source, _ in events:
                if source in streams:
                    roused = roused or self._rouse()
                    cameras.read(streams[source], now_ns)
                elif isinstance(source, int):
                    news.append(source)
                else:
                    listener.arrived(source)
                    heard = True
            if self._stop in news:
                return

            if pair := cameras.take():
                routine, roused = self._step(pair), False
                agenda.stepped(pair.main.received_ns, now_ns)
                if routine and not news and agenda.put_off_tending(clock()):
                    # A slow engine may need time to follow a calibration, and a wake-up is nothing beside its step.
                    dozing = bool(self._crew.lead and self._crew.lead.worker.quick)
                    continue
            elif agenda.take_camera_check(now_ns):
                cameras.refresh()
                self._ledger.held_up(Cause.CAMERA, clock() - now_ns)
            elif not news and now_ns < agenda.tend_ns:
                if sampling := agenda.take_sampling(now_ns) and not roused:
                    listener.sample()
                if (heard or sampling) and (runner := self._incumbent):
                    runner.aim(listener.world)
                continue
            now_ns, purpose = clock(), self._crew.busy_with
            if not pair:
                listener.sample()
            self._tend(news)
            agenda.tended(now_ns, self._board.due_ns, self._crew.due_s * 1e9, serving=self._board.state == "serving")
            self._ledger.held_up(purpose, clock() - now_ns)

    @property
    def _incumbent(self) -> Runner | None:
        """The one that served the last frame, if it is also to serve the next."""
        seat, lead = self._crew.roster.serving, self._crew.lead
        return lead if seat and self._crew.members[seat].runner is lead else None

    def _rouse(self) -> bool:
        if seat := self._crew.roster.serving:
            self._crew.members[seat].runner.worker.rouse()
        return bool(seat)

    def _tend(self, readable: Sequence[int]) -> None:
        """All that is done between frames."""
        for child in self._children:
            if child.fileno() in readable:
                self._supervisor.heard(child.receive())
            child.check()
        now_ns = time.monotonic_ns()
        self._listener.audit(now_ns)
        chestnut_present = self._listener.world.chestnut_present
        self._supervisor.tend(engaged=self._listener.engaged(now_ns), chestnut_present=chestnut_present)
        if self._board.update(now_ns):
            self._notifier.tell(self._board.summary, starting=self._board.state == "starting")
        if self._recording:
            self._recording.flush()
        if (lead := self._crew.lead) and lead.result:
            self._describe(lead.result.pair.main)
        collect_if_due()

    def _attach(self, streams: Sequence[StreamBuffers]) -> None:
        self._crew.new_drive()
        self._ledger.new_drive(two_cameras=len(streams) == 2)

    def _step(self, pair: Pair) -> bool:
        """Whether it was routine, and left nothing to tend."""
        crew, paired_ns = self._crew, time.monotonic_ns()
        lead = crew.lead
        task = self._as_met = Task(pair, self._listener.world, lead.pipeline.desire if lead else Desire.NONE)
        failures, alone, valid = crew.failures, len(crew.members) == 1, False
        if (member := crew.serve(task, self._meanwhile)) and member.last_step is not Step.SKIPPED:
            valid = self._publish(member, paired_ns, failures)
        else:
            self._ledger.unpublished(pair.main, self._cameras.heard, None if member else Cause.WORKER)
            self._ledger.held_up(Cause.WORKER, time.monotonic_ns() - paired_ns)
            self._keep_inputs()
        crew.shadow(self._as_met)
        return alone and valid and crew.lead is lead and not self._recording and not self._cameras.fault

    def _meanwhile(self) -> None:
        self._keep_inputs()
        self._listener.sample()
        if self._crew.lead:
            self._crew.lead.rehearse()

    def _keep_inputs(self) -> None:
        """For the models in the shadow, which step later."""
        if self._as_met.world is self._listener.world and len(self._crew.members) > 1:
            self._as_met = self._as_met._replace(world=copy.copy(self._as_met.world))

    def _publish(self, member: Member[Offer, Runner], paired_ns: int, failures: int) -> bool:
        """Whether the outputs were valid. `failures` is the crew's count from before the frame."""
        runner, clock, overwritten = member.runner, time.monotonic_ns, member.last_step is Step.OVERWRITTEN
        result = runner.result
        assert result
        if overwritten or not member.valid:
            result = result._replace(valid=False)
        begun_ns, prepared_ns, *stepped_ns = runner.marks_ns
        decoded_ns, sent_ns = clock(), 0
        for service, data in runner.messages.outputs(result, decoded_ns, (decoded_ns - prepared_ns) / 1e9):
            self._publishers[service].send(data)
            sent_ns = sent_ns or clock()

        # Time spent on a worker that failed, or that had to catch up, counts as dispatch.
        frame = result.pair.main
        marks_ns = frame.received_ns, paired_ns, paired_ns + prepared_ns - begun_ns, *stepped_ns, decoded_ns, sent_ns
        slowed_by = Cause.SWAP if self._crew.swapping and failures == self._crew.failures else None
        self._ledger.starved_ns = self._run_queue.waited_ns()
        account = self._ledger.account(frame, self._cameras.heard, marks_ns, slowed_by, overwritten=overwritten)
        tenure = self._board.published(runner, member.seat.model.name, frame.frame_id, sent_ns, valid=result.valid)
        self._publishers[TIMING_SERVICE].send(runner.messages.timing(result, clock(), marks_ns, account, tenure))
        if overwritten:
            self._cameras.faults.report("overwritten", f"frame {frame.frame_id} was overwritten while it was read")
        elif member.valid:
            self._calibrate(result)
        self._remark(result.pair)
        return result.valid

    def _calibrate(self, result: Result) -> None:
        pose, pose_std = result.prediction.pose, result.prediction.pose_std
        if self._calibrator and self._calibrator.update(self._listener.world, pose, pose_std):
            log.info("estimated calibration: %.4f,%.4f,%.4f", *self._calibrator.estimate, extra=repeats("estimate"))

    def _remark(self, pair: Pair) -> None:
        if pair.skewed:
            skew_ms = abs(pair.main.sof_ns - pair.extra.sof_ns) / 1e6
            self._cameras.faults.report("skew", f"the cameras are {skew_ms:.0f} ms out of step")
        if self._listener.world.calibration is None and not self._calibrator:
            log.warning(
                "outputs are marked invalid until a liveCalibration arrives; if none will, pass --calibration 0,0,0",
                extra=repeats("calibration"),
            )

    def _describe(self, main: Frame) -> None:
        if (camera := self._optics.pinhole(main, self._listener.world)) != self._described:
            self._described = camera
            flag = "--wide-focal" if main.stream is Stream.WIDE else "--focal"
            log.info("the main camera's focal length is taken to be %.0f px (%s sets it)", camera.fx, flag)
