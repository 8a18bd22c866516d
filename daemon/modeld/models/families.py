"""From what a graph declares to its family and the rule for each input. The only place that knows input names."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from modeld.core.decode import Heads
from modeld.core.errors import InputError
from modeld.core.inputs import DESIRES
from modeld.models.contract import Family, Input, Signal, Window

PLANES = 6
STATE_PREFIX = "next_"

_SIGNALS = {
    "img": Signal.NARROW_IMAGE,
    "big_img": Signal.WIDE_IMAGE,
    "new_img": Signal.BOTH_IMAGES,
    "warped": Signal.BOTH_IMAGES,
    "desire": Signal.DESIRE,
    "desire_pulse": Signal.DESIRE,
    "traffic_convention": Signal.TRAFFIC_CONVENTION,
    "action_t": Signal.ACTION_T,
    "features_buffer": Signal.FEATURES,
}
_IMAGES = (Signal.NARROW_IMAGE, Signal.WIDE_IMAGE, Signal.BOTH_IMAGES)


class Port(NamedTuple):
    """An input or output of a graph."""

    shape: tuple[int, ...]
    dtype: str

    def __str__(self) -> str:
        return f"{'x'.join(map(str, self.shape))} {self.dtype}"


Ports = Mapping[str, Port]


def family_of(inputs: Ports, outputs: Ports) -> Family:
    if any(STATE_PREFIX + name in outputs for name in inputs):
        return Family.STATEFUL
    if "input_img" in inputs:
        return Family.DRIVER_MONITORING
    if "features_buffer" in inputs and "input_imgs" in inputs:
        return Family.SUPERCOMBO
    if "features_buffer" in inputs and "img" in inputs:
        return Family.MERGED
    if {"features_buffer", "img", "input_imgs"} & inputs.keys():
        return Family.SPLIT
    raise InputError(f"its inputs ({', '.join(inputs)}) are not those of an openpilot model")


def frame_skip(inputs: Ports) -> int:
    """No file records it: networks with about a hundred rows of history saw every frame, the others every fourth."""
    features = inputs.get("features_buffer")
    return 1 if features and len(features.shape) > 1 and features.shape[1] >= 99 else 4


def image_size(inputs: Ports) -> tuple[int, int]:
    sizes = {port.shape[-2:] for name, port in inputs.items() if _SIGNALS.get(name) in _IMAGES}
    if len(sizes) != 1 or len(size := sizes.pop()) != 2:
        raise InputError("it needs image inputs, all of one size")
    return size[0], size[1]


def window(signal: Signal, rows: int, skip: int, *, split: bool = False) -> Window:
    """The history rule. Only a split model's policy is given this step's features; one graph adds them itself."""
    if signal is Signal.FEATURES:
        return Window.every(skip, rows, newest=0 if split else skip)
    # Pooling keeps a one-step pulse from falling between two rows.
    return Window.every(skip, rows, span=skip if signal is Signal.DESIRE and rows > 1 else 1)


def bind_inputs(inputs: Ports, outputs: Ports, heads: Heads) -> tuple[Input, ...]:
    image = PLANES * math.prod(image_size(inputs))
    row_sizes = {
        Signal.NARROW_IMAGE: image,
        Signal.WIDE_IMAGE: image,
        Signal.BOTH_IMAGES: 2 * image,
        Signal.DESIRE: DESIRES,
        Signal.TRAFFIC_CONVENTION: 2,
        Signal.ACTION_T: 2,
        Signal.FEATURES: len(heads.get("hidden_state", ())),
    }

    def bind(name: str, port: Port) -> Input:
        if (successor := outputs.get(STATE_PREFIX + name)) is not None:
            if successor != port:
                raise InputError(f"its state {name} is {port}, but {STATE_PREFIX}{name} is {successor}")
            return Input(name, *port, Signal.STATE)
        if (signal := _SIGNALS.get(name)) is None:
            raise InputError(f"modeld has nothing to feed its input {name} with")
        if not (row_size := row_sizes[signal]):
            raise InputError(f"its input {name} needs a hidden_state head, and it has none")
        rows, rest = divmod(math.prod(port.shape), row_size)
        if rest:
            raise InputError(f"its input {name} has shape {port.shape}, which is not rows of {row_size} values")
        return Input(name, *port, signal, window(signal, rows, frame_skip(inputs)))

    return tuple(bind(name, port) for name, port in inputs.items())
