"""From what graphs declare to their family and the rule for each input. The only place that knows input names."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from modeld.core import decode, driver
from modeld.core.behaviour import Behaviour
from modeld.core.decode import Heads
from modeld.core.warp import PLANES, View
from modeld.models.contract import (
    HOST_SIGNALS,
    IMAGE_SIGNALS,
    Contract,
    Family,
    Input,
    Network,
    NetworkRole,
    Queue,
    Signal,
    SourceFile,
    Window,
)
from modeld.util.errors import InputError

STATE_PREFIX = "next_"

_SIGNALS = {
    **dict.fromkeys(("img", "input_imgs"), Signal.NARROW_IMAGE),
    **dict.fromkeys(("big_img", "big_input_imgs"), Signal.WIDE_IMAGE),
    **dict.fromkeys(("new_img", "warped"), Signal.BOTH_IMAGES),
    **dict.fromkeys(("desire", "desire_pulse"), Signal.DESIRE),
    **dict.fromkeys(("prev_desired_curv", "prev_desired_curvs"), Signal.CURVATURE),
    # Zeros say that there is no route to follow, and no radar.
    **dict.fromkeys(("nav_features", "nav_instructions", "radar_tracks", "driving_style"), Signal.CONSTANT),
    "input_img": Signal.DRIVER_IMAGE,
    "traffic_convention": Signal.TRAFFIC_CONVENTION,
    "action_t": Signal.ACTION_T,
    "lateral_control_params": Signal.LATERAL_CONTROL,
    "lat_planner_state": Signal.PLANNER_STATE,
    "calib": Signal.CALIBRATION,
    "features_buffer": Signal.FEATURES,
}
_ONES = {"driving_style": (0, 5)}
_MAX_INPUT_VALUES, _MAX_ROWS = 1 << 28, 1000
_RECURRENT_STATE = "initial_state"  # 0.9 replaced it with features_buffer
_TOO_OLD = "it is from openpilot 0.8 or earlier, which is too old; use a model of 0.9 or later"

_SIZES_OF_2023 = {"plan": 4955, "lane_lines": 528, "lane_lines_prob": 8, "road_edges": 264, "lead": 102, "lead_prob": 3}
_SIZES_OF_2023 |= {"desire_state": 8, "meta": 48, "desire_pred": 32, "pose": 12, "wide_from_device_euler": 6}
_SIZES_OF_2023 |= {"sim_pose": 12, "road_transform": 12, "hidden_state": 128}
_SIZES_OF_2022 = {name: size for name, size in _SIZES_OF_2023.items() if name != "road_transform"}


def _in_order(sizes: Mapping[str, int]) -> Heads:
    return {name: range(stop - sizes[name], stop) for name, stop in zip(sizes, accumulate(sizes.values()), strict=True)}


_UNTABLED: dict[tuple[NetworkRole, int], Heads] = {
    (NetworkRole.WHOLE, 6108): _in_order(_SIZES_OF_2022),  # 0.9.0 to 0.9.2
    (NetworkRole.WHOLE, 6120): _in_order(_SIZES_OF_2023),
    **{(NetworkRole.DRIVER, size): heads for size, heads in driver.FIXED_HEADS.items()},
}
"""The heads of files from before `output_slices`, by their role and number of outputs."""


class TensorSpec(NamedTuple):
    """An input or output of a graph."""

    shape: tuple[int, ...]
    dtype: str

    def __str__(self) -> str:
        return f"{'x'.join(map(str, self.shape))} {self.dtype}"


TensorSpecs = Mapping[str, TensorSpec]


@dataclass(frozen=True)
class Declaration:
    """What one ONNX file says of itself."""

    path: Path
    sources: tuple[SourceFile, ...]
    role: NetworkRole
    inputs: TensorSpecs
    states: Mapping[str, Queue | None]
    output_name: str
    output_size: int
    heads: Heads
    operators: frozenset[str]
    checkpoint: str | None
    toy: str | None


def role_of(name: str, inputs: TensorSpecs, outputs: TensorSpecs) -> NetworkRole:
    """The graph tells all but which of two policies it is."""
    signals = {_SIGNALS.get(key) for key in inputs}
    if _RECURRENT_STATE in inputs and STATE_PREFIX + _RECURRENT_STATE not in outputs:
        raise InputError(_TOO_OLD)
    if Signal.DRIVER_IMAGE in signals:
        return NetworkRole.DRIVER
    if signals & IMAGE_SIGNALS.keys():
        remembers = Signal.FEATURES in signals or any(STATE_PREFIX + key in outputs for key in inputs)
        return NetworkRole.WHOLE if remembers or Signal.DESIRE in signals else NetworkRole.VISION
    if Signal.FEATURES in signals:
        return (
            NetworkRole.OFF_POLICY if "offpolicy" in "".join(filter(str.isalpha, name.lower())) else NetworkRole.POLICY
        )
    raise InputError(
        f"its inputs ({', '.join(inputs)}) are not a known model's; use an openpilot model of 0.9 or later"
    )


def has_fixed_heads(role: NetworkRole, output_size: int) -> bool:
    """Whether its release ignored any table that the file has."""
    return role is NetworkRole.DRIVER and output_size in driver.FIXED_HEADS


def untabled_heads(role: NetworkRole, output_size: int) -> Heads:
    if role is NetworkRole.DRIVER and output_size < driver.OLDEST_SIZE:
        raise InputError(_TOO_OLD)
    if (role, output_size) not in _UNTABLED:
        raise InputError(
            "it has no output_slices in its metadata; use openpilot's own file, or add them when exporting"
        )
    return _UNTABLED[role, output_size]


def family_of(graphs: Sequence[Declaration]) -> Family:
    first = graphs[0]
    if first.role is NetworkRole.DRIVER:
        return Family.DRIVER_MONITORING
    if first.role is NetworkRole.VISION:
        return Family.SPLIT if len(graphs) == 2 else Family.SPLIT_OFF_POLICY
    if first.states:
        return Family.STATEFUL
    return Family.SUPERCOMBO if "input_imgs" in first.inputs else Family.MERGED


def frame_skip(graphs: Sequence[Declaration]) -> int:
    """No file records it: networks with about a hundred rows of history saw every frame, the others every fourth."""
    shapes = [graph.inputs["features_buffer"].shape for graph in graphs if "features_buffer" in graph.inputs]
    return 1 if any(len(shape) > 1 and shape[1] >= 99 for shape in shapes) else 4


def window(signal: Signal, rows: int, skip: int, *, split: bool = False) -> Window:
    """The history rule. Only a split model's policy is given this step's features; one graph adds them itself."""
    if signal is Signal.FEATURES:
        return Window.every(skip, rows, newest=0 if split else skip)
    if signal is Signal.CURVATURE:
        return Window.every(skip, rows, newest=1)
    # Pooling keeps a one-step pulse from falling between two rows.
    return Window.every(skip, rows, span=skip if signal is Signal.DESIRE and rows > 1 else 1)


def contract_of(graphs: Sequence[Declaration], behaviour: Behaviour) -> Contract:
    """`graphs` are in the order that they run."""
    family, view = family_of(graphs), _view(graphs[0], behaviour)
    skip = behaviour.frame_skip or frame_skip(graphs)
    # Features always come from the first network. Any other head comes from the last that has it.
    feedback = {Signal.FEATURES: (graphs[0], graphs[0].heads.get("hidden_state", range(0)))}
    for graph in graphs:
        if behaviour.curvature_feedback and "desired_curvature" in graph.heads:
            feedback[Signal.CURVATURE] = graph, graph.heads["desired_curvature"][:1]
    row_sizes = {signal: at.stop - at.start for signal, at in HOST_SIGNALS.items()}
    row_sizes |= {signal: (at.stop - at.start) * math.prod(view.shape[1:]) for signal, at in IMAGE_SIGNALS.items()}
    row_sizes |= {signal: len(at) for signal, (_, at) in feedback.items()}

    def skip_of(name: str) -> int:
        return 1 if _SIGNALS.get(name) is Signal.CURVATURE and behaviour.curvature_rows == "consecutive" else skip

    def network(graph: Declaration) -> Network:
        inputs = tuple(_bind(graph, name, row_sizes, skip_of(name)) for name in graph.inputs)
        given = {signal: at for signal, (giver, at) in feedback.items() if giver is graph and at}
        output = graph.output_name, graph.output_size, graph.heads
        return Network(graph.role, graph.path, graph.sources, inputs, *output, given, graph.operators, graph.checkpoint)

    toy = next((graph.toy for graph in graphs if graph.toy), None)
    contract = Contract(family, tuple(map(network, graphs)), view, behaviour, skip, toy)
    (driver if family is Family.DRIVER_MONITORING else decode).check_heads(contract.heads)
    if contract.history_depths:
        return contract
    if family is Family.DRIVER_MONITORING:
        return replace(contract, frame_skip=None)
    # A graph that keeps its own history cannot be given a frame without being run.
    return replace(contract, frame_skip=None, behaviour=replace(behaviour, after_drop="run"))


def _view(graph: Declaration, behaviour: Behaviour) -> View:
    if graph.role is NetworkRole.DRIVER:
        return driver.driver_view(fill=behaviour.driver_border == "fill")
    shapes = [port.shape for name, port in graph.inputs.items() if _SIGNALS.get(name) in IMAGE_SIGNALS]
    if any(len(shape) < 3 or shape[-3] % PLANES or shape[-2:] != shapes[0][-2:] for shape in shapes):
        raise InputError(f"its image inputs must be of one size, with {PLANES} planes a frame; export it again")
    return View(shapes[0][-2], shapes[0][-1])


def _bind(graph: Declaration, name: str, row_sizes: Mapping[Signal, int], skip: int) -> Input:
    port, signal = graph.inputs[name], _SIGNALS.get(name)
    if (size := math.prod(port.shape)) > _MAX_INPUT_VALUES:
        raise InputError(f"its input {name} is over the limit of {_MAX_INPUT_VALUES} values; export it smaller")
    if name in graph.states:
        return Input(name, *port, Signal.STATE, queue=graph.states[name])
    if signal is None:
        raise InputError(f"modeld has nothing to feed its input {name} with; export it without that input")
    if signal is Signal.CONSTANT or (signal is Signal.CURVATURE and signal not in row_sizes):
        return Input(name, *port, Signal.CONSTANT, ones=tuple(one for one in _ONES.get(name, ()) if one < size))
    if not (row_size := row_sizes[signal]):
        raise InputError(f"its input {name} needs a hidden_state head, and it has none; export it with one")
    rows, rest = divmod(size, row_size)
    if rest or rows > _MAX_ROWS:
        raise InputError(f"its input {name} is {port}, not up to {_MAX_ROWS} rows of {row_size}; check the export")
    scaled = signal is Signal.DRIVER_IMAGE and graph.output_size == driver.OLDEST_SIZE and port.dtype != "uint8"
    rule = window(signal, rows, skip, split=graph.role is not NetworkRole.WHOLE)
    return Input(name, *port, signal, rule, scale=1 / 255 if scaled else 1.0)
