"""Every known layout of openpilot's model files: their names, inputs, heads and opsets."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

from modeld.models.contract import Family
from modeld.models.families import TensorSpec, TensorSpecs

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


@dataclass(frozen=True)
class Graph:
    """One ONNX file."""

    file: str
    opset: int
    inputs: TensorSpecs
    outputs: Outputs
    output_dtype: str = "float16"

    @property
    def big(self) -> bool:
        return self.file.startswith("big_")


@dataclass(frozen=True)
class Layout:
    family: Family
    graphs: tuple[Graph, ...]
    """In the order that they run."""
    note: str
    """What sets it apart, and what about it is assumed."""


def _specs(dtype: str, **shapes: tuple[int, ...]) -> dict[str, TensorSpec]:
    return {name: TensorSpec(shape, dtype) for name, shape in shapes.items()}


def _halves(**shapes: tuple[int, ...]) -> dict[str, TensorSpec]:
    return _specs("float16", **shapes)


def _history(
    rows: int, features: tuple[int, ...], extras: TensorSpecs, desire: str = "desire"
) -> dict[str, TensorSpec]:
    first = _halves(**{desire: (1, rows, 8)}, traffic_convention=(1, 2))
    return {**first, **extras, **_halves(features_buffer=(1, *features))}


def _lateral(rows: int) -> dict[str, TensorSpec]:
    return _halves(lateral_control_params=(1, 2), prev_desired_curv=(1, rows, 1))


_FRAMES = (1, 12, 128, 256)
_FLOAT_IMAGES = _halves(input_imgs=_FRAMES, big_input_imgs=_FRAMES)
_BYTE_IMAGES = _specs("uint8", input_imgs=_FRAMES, big_input_imgs=_FRAMES)
_IMAGES = _specs("uint8", img=_FRAMES, big_img=_FRAMES)
_NAV = _halves(nav_features=(1, 256), nav_instructions=(1, 150))
_ACTION_T = _halves(action_t=(1, 2))
_ROAD_HYPOTHESES = PLAN_HYPOTHESES | LINES | LEAD_HYPOTHESES


def _supercombos() -> dict[str, Layout]:
    def layout(
        note: str,
        extras: TensorSpecs,
        heads: Sizes,
        *,
        opset: int = 14,
        images: TensorSpecs = _FLOAT_IMAGES,
        rows: int = 100,
        features: int = 512,
    ) -> Layout:
        inputs = {**images, **_history(rows, (rows - 1, features), extras)}
        outputs = open_ended({**_ROAD_HYPOTHESES, **heads, "hidden_state": features})
        return Layout(Family.SUPERCOMBO, (Graph("supercombo.onnx", opset, inputs, outputs),), note)

    def steering(meta: int, *, sim_pose: bool = False) -> Sizes:
        return DESIRE_STATE | ego(meta, sim_pose=sim_pose) | CURVATURE

    of_2023, of_2024 = DESIRE_STATE | ego(48, sim_pose=True), steering(48, sim_pose=True)
    planner, solution = _halves(lat_planner_state=(1, 4)), {"lat_planner_solution": 264}
    curvs, fast, slow = _halves(lateral_control_params=(1, 2), prev_desired_curvs=(1, 20)), _lateral(100), _lateral(25)
    first = layout("128 features", _halves(nav_features=(1, 64)), of_2023, opset=10, features=128)
    bare = replace(first.graphs[0], outputs=first.graphs[0].outputs._replace(slices={}))
    oldest = replace(bare, inputs={**_FLOAT_IMAGES, **_history(100, (99, 128), {})}, outputs=Outputs(6108, {}))
    layouts = {
        "0.9.0": Layout(Family.SUPERCOMBO, (oldest,), "as 0.9.4, without road_transform or navigation"),
        "0.9.4": Layout(Family.SUPERCOMBO, (bare,), "as 2023-06, without metadata"),
        "2023-06": first,
        "2023-08": layout("nav_instructions", _NAV, of_2023, opset=10, features=128),
        "2023-09": layout("512 features", _NAV, of_2023, opset=10),
        "2023-11": layout("lat_planner_state", planner | _NAV, of_2023 | solution, opset=10),
        "2024-01-curvs": layout("prev_desired_curvs", curvs | _NAV, of_2024),
        "2024-01": layout("prev_desired_curv", fast | _NAV, of_2024),
        "2024-04": layout("no navigation", fast, of_2024),
        "2024-07": layout("53 meta values", fast, steering(53, sim_pose=True)),
        "2024-09": layout("55 meta values, no sim_pose", fast, steering(55)),
        "2024-09-uint8": layout("uint8 images", fast, steering(55), images=_BYTE_IMAGES),
        "2024-10": layout("5 Hz history", slow, steering(55), images=_BYTE_IMAGES, rows=25),
        "2024-12": layout("5 Hz history, no curvature", {}, DESIRE_STATE | ego(), images=_BYTE_IMAGES, rows=25),
        "2025": layout("55 meta values and sim_pose", fast, steering(55, sim_pose=True), images=_BYTE_IMAGES),
        "meta-53": layout("53 meta values, no sim_pose", fast, steering(53)),
        "meta-48": layout("5 Hz history, 48 meta values", slow, steering(48), rows=25),
        "no-desire-state": layout("as meta-48, without desire_state", slow, ego(48) | CURVATURE, rows=25),
        "radar": layout("radar_tracks", fast | _halves(radar_tracks=(1, 192)), of_2024),
        "style": layout("driving_style; the rest assumed", _halves(driving_style=(1, 12)) | _NAV, of_2023, opset=10),
    }
    return {f"supercombo-{name}": value for name, value in layouts.items()}


def _splits() -> dict[str, Layout]:
    Part = tuple[TensorSpecs, Outputs]

    def layout(note: str, opset: int, vision: Part, **policies: Part) -> Layout:
        parts = {"vision": vision, **policies}
        graphs = tuple(Graph(f"driving_{role}.onnx", opset, *part) for role, part in parts.items())
        return Layout(Family.SPLIT_OFF_POLICY if "off_policy" in policies else Family.SPLIT, graphs, note)

    def fed(extras: TensorSpecs, desire: str = "desire", rows: int = 25) -> TensorSpecs:
        return _history(rows, (rows, 512), extras, desire)

    narrow, wide = ego() | HIDDEN, ego() | LINES | LEAD_HYPOTHESES | HIDDEN
    first_vision, last_vision = (_BYTE_IMAGES, open_ended(narrow)), (_IMAGES, padded(_VISION))
    road = padded(_ROAD_HYPOTHESES | DESIRE_STATE | SIM_POSE | CURVATURE)
    lateral, plan = fed(_lateral(25)), PLAN | DESIRE_STATE
    steering = lateral, padded(PLAN_HYPOTHESES | DESIRE_STATE | CURVATURE)
    pulsed, timed = fed({}, "desire_pulse"), fed(_ACTION_T, "desire_pulse")
    off_heads = padded(PLAN | LINES | LEADS | DESIRE_STATE)
    return {
        "split-2025-02": layout("20 Hz history", 14, first_vision, policy=(fed(_lateral(100), rows=100), road)),
        "split-2025-03": layout("5 Hz history", 14, first_vision, policy=(lateral, road)),
        "split-2025-06": layout("img and big_img", 17, (_IMAGES, padded(narrow)), policy=(lateral, road)),
        "split-2025-07": layout("lines and leads in vision", 17, (_IMAGES, padded(wide)), policy=steering),
        "split-input-imgs": layout(
            "as 2025-07, with input_imgs", 17, (_BYTE_IMAGES, open_ended(wide)), policy=steering
        ),
        "split-2025-09": layout("one plan, no curvature", 17, last_vision, policy=(pulsed, padded(plan))),
        "split-desire": layout("as 2025-09, with desire", 17, last_vision, policy=(fed({}), padded(plan))),
        "split-planplus": layout(
            "planplus; the rest assumed", 17, last_vision, policy=(pulsed, padded(plan | {"planplus": 990}))
        ),
        "off-policy": layout(
            "action, and heads repeated across graphs; slices assumed",
            17,
            last_vision,
            off_policy=(timed, off_heads),
            on_policy=(timed, padded(plan | ACTION)),
        ),
        "off-policy-plan": layout(
            "driving_policy.onnx as the second policy, no action; slices assumed",
            17,
            (_IMAGES, padded(narrow)),
            off_policy=(pulsed, off_heads),
            policy=(pulsed, padded(plan)),
        ),
    }


_VISION = ego() | LINES | LEADS | HIDDEN
_STANDARD = _VISION | PLAN | DESIRE_STATE
_BIG = LINES | ego() | PLAN | LEADS | DESIRE_STATE | ACTION
_BIG_HIDDEN = {"hidden_state": 32 * 512}


def _merged() -> dict[str, Layout]:
    def layout(note: str, prefix: str, inputs: TensorSpecs, heads: Sizes) -> Layout:
        graph = Graph(f"{prefix}driving_supercombo.onnx", 20, {**_IMAGES, **inputs}, padded(heads))
        return Layout(Family.MERGED, (graph,), note)

    usual, wide = (_history(n + 1, (n, *row), _ACTION_T, "desire_pulse") for n, *row in ((24, 512), (32, 32, 512)))
    return {
        "merged": layout("the standard network", "", {"features_buffer": usual["features_buffer"]} | usual, _STANDARD),
        "big-2026-06": layout("action, 512 features", "big_", usual, _BIG | HIDDEN),
        "big-merged": layout("action, 32 x 512 features", "big_", wide, _BIG | _BIG_HIDDEN),
    }


def _stateful() -> dict[str, Layout]:
    def layout(note: str, heads: Sizes, *, big: bool = False, image: str = "new_img", interim: bool = False) -> Layout:
        frame, steps, features = (6, 128, 256), 128 if big else 96, heads["hidden_state"]
        inputs = _specs("uint8", **{image: (2, *frame)})
        inputs |= _specs("float32", desire=(8,), traffic_convention=(1, 2), action_t=(1, 2))
        if interim:
            inputs |= _specs("uint8", state_img_q=(5, *frame), state_big_img_q=(5, *frame))
            inputs |= _specs("float32", state_prev_feat=(1, features))
        else:
            inputs |= _specs("uint8", state_img_q=(2, 5, *frame))
        inputs |= _specs("float32", state_desire_q=(steps + 4, 1, 8), state_feat_q=(steps, 1, features))
        graph = Graph(f"{'big_' * big}driving_supercombo.onnx", 20, inputs, exact(heads), "float32")
        return Layout(Family.STATEFUL, (graph,), note)

    pad = {"pad": 2}
    standard = _STANDARD | pad
    return {
        "stateful-warped": layout("as stateful-interim, with warped", standard, image="warped", interim=True),
        "stateful-interim": layout("a queue per camera, and state_prev_feat of assumed shape", standard, interim=True),
        "stateful": layout("the standard network", standard),
        "stateful-units": layout("traffic_units after pad", standard | {"traffic_units": 4}),
        "big-stateful": layout("action, 16384 features", _BIG | _BIG_HIDDEN | pad, big=True),
    }


def _drivers() -> dict[str, Layout]:
    def layout(note: str, outputs: Outputs, opset: int, pixels: str = "uint8") -> Layout:
        inputs = {"input_img": TensorSpec((1, 960 * 1440), pixels), "calib": TensorSpec((1, 3), "float32")}
        graph = Graph("dmonitoring_model.onnx", opset, inputs, outputs, "float32")
        return Layout(Family.DRIVER_MONITORING, (graph,), note)

    return {
        "driver-84": layout("fixed offsets, pixels divided by 255", Outputs(84, {}), 14, "float32"),
        "driver-596": layout("fixed offsets", Outputs(596, {}), 14),
        "driver-595": layout("fixed offsets, no poor vision", Outputs(595, {}), 14),
        "driver-551": layout("no sleep_prob", exact(driver(sleep=False)), 17),
        "driver": layout("553 outputs", exact(driver(sleep=True)), 17),
    }


LAYOUTS: dict[str, Layout] = _supercombos() | _splits() | _merged() | _stateful() | _drivers()
