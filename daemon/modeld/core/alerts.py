"""The hard-brake warning and the confidence class: filters over the model's disengagement forecasts."""

import math
import operator
from collections import deque
from enum import IntEnum

from modeld.core.arrays import Floats


class Confidence(IntEnum):
    RED = 0
    YELLOW = 1
    GREEN = 2


class HardBrakeWarning:
    """Warns when the probability of braking hard within 2 s has been high for several steps."""

    _OVER_5_LIMITS = (0.05, 0.05, 0.15, 0.15, 0.15)  # oldest first
    _OVER_3_LIMITS = (0.7, 0.7)

    def __init__(self) -> None:
        self._over_5 = deque([0.0] * 5, maxlen=5)
        self._over_3 = deque([0.0] * 2, maxlen=2)

    def update(self, over_3_prob: float, over_5_prob: float) -> bool:
        self._over_3.append(over_3_prob)
        self._over_5.append(over_5_prob)
        return all(map(operator.gt, self._over_3, self._OVER_3_LIMITS)) and all(
            map(operator.gt, self._over_5, self._OVER_5_LIMITS)
        )


class ConfidenceMeter:
    """Averages five forecasts, made 2 s apart, of a disengagement in the next 2 s."""

    _SAMPLE_EVERY_FRAMES = 40
    _GREEN_BELOW, _YELLOW_BELOW = 0.01165, 0.06157

    def __init__(self) -> None:
        self._samples = deque([[0.0] * 5] * 5, maxlen=5)  # newest first
        self._confidence = Confidence.GREEN

    def update(self, frame_id: int, disengage: Floats) -> Confidence:
        if frame_id % self._SAMPLE_EVERY_FRAMES == 0:
            engaged = [(1 - gas) * (1 - brake) * (1 - steer) for gas, brake, steer in disengage[:3].T.tolist()]
            before = [1.0, *engaged[:-1]]
            self._samples.appendleft(
                [1 - now / was if was else math.nan for now, was in zip(engaged, before, strict=True)]
            )
            self._confidence = self._classify(sum(sample[age] for age, sample in enumerate(self._samples)) / 5)
        return self._confidence

    def _classify(self, score: float) -> Confidence:
        if score < self._GREEN_BELOW:
            return Confidence.GREEN
        return Confidence.YELLOW if score < self._YELLOW_BELOW else Confidence.RED
