"""Everything of a step but the network: `prepare` its inputs, run it elsewhere, `conclude` from its output."""

from typing import NamedTuple

import numpy as np

from modeld.core.action import Action, horizons_s, next_action
from modeld.core.alerts import Confidence, ConfidenceMeter, HardBrakeWarning
from modeld.core.arrays import Floats
from modeld.core.behaviour import Behaviour
from modeld.core.decode import Decoder, Heads, Prediction
from modeld.core.geometry import NARROW_MODEL_FRAME, WIDE_MODEL_FRAME, Pinhole, warp_matrix
from modeld.core.inputs import StepInputs, World
from modeld.core.lane_change import Desire, Direction, LaneChange, State
from modeld.core.optics import Optics
from modeld.core.pairing import DropMeter, Frame, Pair


class Result(NamedTuple):
    """All that a step's messages say. `prediction` is overwritten by the next step."""

    pair: Pair
    valid: bool
    after_gap: bool
    dropped: int
    drop_percent: float
    frame_age: int
    prediction: Prediction
    action: Action
    hard_brake: bool
    confidence: Confidence
    lane_change_state: State
    lane_change_direction: Direction


class Pipeline:
    def __init__(self, heads: Heads, behaviour: Behaviour, optics: Optics, inputs: StepInputs | None = None) -> None:
        """`inputs` is where `prepare` writes, such as memory shared with a worker."""
        self.decoder = Decoder(heads)
        self._behaviour, self._optics = behaviour, optics
        self._inputs = inputs or StepInputs()
        self._pair: Pair | None = None
        self._aimed: tuple[object, ...] = ()
        self._calibrated = False
        self._dummy = np.zeros(max(head.stop for head in heads.values()), np.float32)
        self._drops = DropMeter()
        self._action = Action()
        self._hard_brake = HardBrakeWarning()
        self._confidence = ConfidenceMeter()
        self._lane_change = LaneChange(finishing_state=behaviour.finishing_state)
        self._desire = Desire.NONE

    def camera(self, frame: Frame, world: World) -> Pinhole:
        return self._optics.pinhole(frame, world)

    def aim(self, world: World) -> None:
        """Brings the warp matrices up to date. Call it when the calibration arrives, to spare `prepare` the work."""
        if self._pair is None:
            return
        main, extra = self._pair
        frames = main.stream, main.layout, extra.stream, extra.layout
        aim = (world.calibration, world.device_type, world.sensor, world.declared_cameras, frames)
        if aim != self._aimed:
            self._aimed, self._calibrated = aim, world.calibration is not None
            rpy = world.calibration or (0.0, 0.0, 0.0)
            self._inputs.warps[0] = warp_matrix(self.camera(main, world), NARROW_MODEL_FRAME, rpy)
            self._inputs.warps[1] = warp_matrix(self.camera(extra, world), WIDE_MODEL_FRAME, rpy)

    def prepare(self, pair: Pair, world: World) -> StepInputs:
        self._pair = pair
        self.aim(world)
        inputs, desire = self._inputs, self._lane_change.desire
        inputs.desire.fill(0)
        if desire not in (Desire.NONE, self._desire):  # the network wants a pulse, not a level
            inputs.desire[desire] = 1
        self._desire = desire
        inputs.traffic_convention[0], inputs.traffic_convention[1] = not world.right_hand_drive, world.right_hand_drive
        inputs.action_t[0], inputs.action_t[1] = horizons_s(world, self._behaviour)
        return inputs

    def rehearse(self, world: World) -> None:
        """Runs the costly parts of `conclude` on a dummy, to bring their code into the CPU's caches."""
        if np.isfinite(self._dummy).all():
            next_action(self.decoder(self._dummy), world, self._behaviour, self._action)

    def conclude(self, pair: Pair, world: World, raw: Floats) -> Result | None:
        """None, with every filter untouched, if the output is not finite."""
        if not np.isfinite(raw).all():
            return None
        prediction, frame_id = self.decoder(raw), pair.main.frame_id
        self._action = next_action(prediction, world, self._behaviour, self._action)
        self._lane_change.update(world, sum(prediction.desire_state[3:5].tolist()))
        return Result(
            pair,
            self._calibrated,
            *self._drops.update(frame_id),
            max(0, world.camera_frame_id - frame_id),
            prediction,
            self._action,
            self._hard_brake.update(prediction.disengage.item(3, 0), prediction.disengage.item(5, 0)),
            self._confidence.update(frame_id, prediction.disengage),
            self._lane_change.state,
            self._lane_change.direction,
        )
