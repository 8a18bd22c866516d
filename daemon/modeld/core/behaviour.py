"""How a network's outputs are to be used: what its file cannot tell."""

from dataclasses import dataclass

STEP_S = 0.05
STEP_NS = 50_000_000


@dataclass(frozen=True)
class Behaviour:
    """The defaults are openpilot's from the second half of 2026."""

    lateral_smoothing_s: float = 0.0
    longitudinal_smoothing_s: float = 0.3
    action_delay_s: float = 0.075
    """Added to the car's delays: one frame of age and half a step."""
    finishing_state: bool = False
    """Whether lane changes pass through `laneChangeFinishing`, as they did until mid 2026."""
