"""The groups of heads that real files are made of, and the three ways that their slices are stored."""

from collections.abc import Mapping
from itertools import accumulate
from typing import NamedTuple

Sizes = Mapping[str, int]
"""Heads in their order, with their lengths."""

LINES = {"lane_lines": 528, "lane_lines_prob": 8, "road_edges": 264}
LEADS = {"lead": 144, "lead_prob": 3}
LEAD_HYPOTHESES = {"lead": 102, "lead_prob": 3}
PLAN = {"plan": 990}
PLAN_HYPOTHESES = {"plan": 4955}
DESIRE_STATE = {"desire_state": 8}
SIM_POSE = {"sim_pose": 12}
CURVATURE = {"desired_curvature": 2}
ACTION = {"action": 4}
HIDDEN = {"hidden_state": 512}


def ego(meta: int = 55, *, sim_pose: bool = False) -> dict[str, int]:
    """The heads about the car itself."""
    first = {"meta": meta, "desire_pred": 32, "pose": 12, "wide_from_device_euler": 6}
    return first | (SIM_POSE if sim_pose else {}) | {"road_transform": 12}


def driver(*, sleep: bool) -> dict[str, int]:
    signs = ["face", "left_eye", "right_eye", "left_blink", "right_blink", "sunglasses", "using_phone"]
    seat = {"face_descs": 12} | {f"{sign}_prob": 1 for sign in signs + ["sleep"] * sleep}
    seats = {f"{name}_{side}": size for side in ("lhd", "rhd") for name, size in seat.items()}
    return seats | {"wheel_on_right": 1, "features": 512}


class Outputs(NamedTuple):
    size: int
    slices: Mapping[str, slice]
    """As the file stores them. Empty if it stores none."""

    def head(self, name: str) -> range:
        return range(self.size)[self.slices[name]]


def exact(sizes: Sizes) -> Outputs:
    """Every bound counts from the start."""
    stops = accumulate(sizes.values())
    slices = {name: slice(stop - size, stop) for (name, size), stop in zip(sizes.items(), stops, strict=True)}
    return Outputs(sum(sizes.values()), slices)


def padded(sizes: Sizes) -> Outputs:
    """Filled to a multiple of four. `pad` counts from the end, so it is `0:None` where nothing is filled."""
    size, slices = exact(sizes)
    pad = -size % 4
    return Outputs(size + pad, {**slices, "pad": slice(-pad, None)})


def open_ended(sizes: Sizes) -> Outputs:
    """As `padded`, but the last head's stop counts from the end too, and an empty `pad` is left out."""
    (size, slices), last = padded(sizes), list(sizes)[-1]
    stop = slices["pad"].start or None
    slices = {**slices, last: slice(slices[last].start, stop)}
    return Outputs(size, {name: at for name, at in slices.items() if stop or name != "pad"})
