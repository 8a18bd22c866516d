"""Everything of a step but the network: `prepare` its inputs, run it elsewhere, `conclude` from its output."""

import copy
import struct
from typing import NamedTuple

import numpy as np

from modeld.core.action import Action, horizons_s, lateral_delay_s, next_action
from modeld.core.aim import Aim
from modeld.core.alerts import Confidence, ConfidenceMeter, HardBrakeWarning
from modeld.core.arrays import Floats, all_finite
from modeld.core.behaviour import STEP_S, Behaviour
from modeld.core.decode import T_IDXS, Decoder, Heads, Prediction
from modeld.core.inputs import DESIRES, StepInputs, World
from modeld.core.lane_change import Desire, Direction, LaneChange, State
from modeld.core.optics import Optics
from modeld.core.pairing import DropMeter, Pair
from modeld.core.warp import ROAD_VIEW, View

_PULSES = {desire: [float(at == desire != Desire.NONE) for at in range(DESIRES)] for desire in Desire}
_CONTROLS = struct.Struct(f"={DESIRES}f2f2f2f")
"""The inputs that each step writes, in one call: desire, traffic convention, action times and lateral control."""


class Result(NamedTuple):
    """All that a step's messages say. `raw` and `prediction` are overwritten by the next step."""

    pair: Pair
    valid: bool
    after_gap: bool
    dropped: int
    drop_percent: float
    frame_age: int
    raw: Floats
    prediction: Prediction
    action: Action
    hard_brake: bool
    confidence: Confidence
    lane_change_state: State
    lane_change_direction: Direction


class Pipeline:
    def __init__(
        self,
        heads: Heads,
        behaviour: Behaviour,
        optics: Optics,
        inputs: StepInputs | None = None,
        view: View = ROAD_VIEW,
    ) -> None:
        """`inputs` is where `prepare` writes, such as memory shared with a worker."""
        self.decoder = Decoder(heads, behaviour)
        self._behaviour = behaviour
        self._inputs = inputs or StepInputs()
        self._inputs.planner_state.fill(0)
        self._controls = self._inputs.values[StepInputs.DESIRE.start : StepInputs.LATERAL_CONTROL.stop].data
        self._pair: Pair | None = None
        self._aim = Aim(optics, view)
        self._dummy = np.zeros(max(head.stop for head in heads.values()), np.float32)
        self._drops = DropMeter()
        self._skipped = 0
        self._action = Action()
        self._hard_brake = HardBrakeWarning()
        self._confidence = ConfidenceMeter()
        self._lane_change = LaneChange(
            finishing_state=behaviour.finishing_state, late_direction=behaviour.late_direction
        )
        self._desire = Desire.NONE

    def aim(self, world: World) -> None:
        """Brings the warp matrices up to date. Call it when the calibration arrives, to spare `prepare` the work."""
        if self._pair:
            self._aim.update(self._inputs.warps, self._pair, world)

    @property
    def desire(self) -> Desire:
        return self._lane_change.desire

    def inherit(self, other: "Pipeline") -> None:
        """Carries on where another model's pipeline left off. The other may go on in the shadow, so they trade."""
        self._action, self._drops, self._skipped = other._action, copy.copy(other._drops), other._skipped
        self._hard_brake, other._hard_brake = other._hard_brake, self._hard_brake
        self._confidence, other._confidence = other._confidence, self._confidence
        self._lane_change.inherit(other._lane_change)

    def prepare(self, pair: Pair, world: World, desire: Desire | None = None) -> StepInputs:
        """A model in the shadow is given the `desire` of the one that serves."""
        self._pair = pair
        self._aim.count_step()
        self._aim.update(self._inputs.warps, pair, world)
        behaviour, desire = self._behaviour, self.desire if desire is None else desire
        pulse = _PULSES[Desire.NONE if desire == self._desire else desire]  # the network wants no level
        self._desire = desire
        traffic = not world.right_hand_drive, world.right_hand_drive
        speed = max(world.speed_mps, 0.0) if behaviour.speed_clamp else world.speed_mps
        lateral = speed, lateral_delay_s(world, behaviour) + behaviour.lateral_smoothing_s
        _CONTROLS.pack_into(self._controls, 0, *pulse, *traffic, *horizons_s(world, behaviour), *lateral)
        return self._inputs

    def skips(self, pair: Pair) -> bool:
        """Whether the prepared frame only joins the history, and is not concluded.

        Never twice in a row, or a camera that numbers its frames in twos would silence the model.
        """
        if self._behaviour.after_drop == "run" or self._skipped or not self._drops.missed(pair.main.frame_id):
            return False
        self._skipped = self._drops.update(pair.main.frame_id)[1] + 1
        return True

    def rehearse(self, world: World) -> None:
        """Runs the costly parts of `conclude` on a dummy, to bring their code into the CPU's caches."""
        if all_finite(self._dummy):
            next_action(self.decoder(self._dummy), world, self._behaviour, self._action)

    def conclude(self, pair: Pair, world: World, raw: Floats) -> Result | None:
        """None, with every filter untouched, if the output is not finite."""
        if not all_finite(raw):
            return None
        prediction, frame_id = self.decoder(raw), pair.main.frame_id
        if not prediction.is_finite():  # a huge output can overflow in decoding
            return None
        self._action = next_action(prediction, world, self._behaviour, self._action)
        self._lane_change.update(world, sum(prediction.desire_state.tolist()[3:5]))
        if prediction.planner.size:
            self._inputs.planner_state[2:] = [np.interp(STEP_S, T_IDXS, yaw) for yaw in prediction.planner.T[2:]]
        after_gap, dropped, drop_percent = self._drops.update(frame_id)
        dropped, self._skipped = dropped + self._skipped, 0
        return Result(
            pair,
            self._aim.calibrated,
            after_gap,
            dropped,
            drop_percent,
            max(0, world.camera_frame_id - frame_id),
            raw,
            prediction,
            self._action,
            self._hard_brake.update(prediction.disengage.item(3, 0), prediction.disengage.item(5, 0)),
            self._confidence.update(frame_id, prediction.disengage),
            self._lane_change.state,
            self._lane_change.direction,
        )
