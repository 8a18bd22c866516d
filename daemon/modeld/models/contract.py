"""What a model needs and gives, as data. Engines follow it without knowing of families."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from modeld.core.behaviour import Behaviour
from modeld.core.decode import Heads
from modeld.core.errors import InputError
from modeld.core.inputs import StepInputs

PREDICTIONS = "outputs"
"""The name of the graph output that holds the heads."""


class Family(StrEnum):
    SUPERCOMBO = "supercombo"
    SPLIT = "split"
    SPLIT_OFF_POLICY = "split with off-policy"
    MERGED = "merged"
    STATEFUL = "stateful"
    DRIVER_MONITORING = "driver monitoring"


class Signal(StrEnum):
    """Something that has one value per step."""

    NARROW_IMAGE = "narrow image"
    WIDE_IMAGE = "wide image"
    BOTH_IMAGES = "both images"
    DESIRE = "desire pulse"
    TRAFFIC_CONVENTION = "traffic convention"
    ACTION_T = "action times"
    FEATURES = "features"
    STATE = "state"
    """What the graph's own `next_` output of the input's name held after the previous step."""


HOST_SIGNALS = {
    Signal.DESIRE: StepInputs.DESIRE,
    Signal.TRAFFIC_CONVENTION: StepInputs.TRAFFIC_CONVENTION,
    Signal.ACTION_T: StepInputs.ACTION_T,
}
"""The signals that the host supplies, and where in a step's inputs."""

HEAD_SIGNALS = {Signal.FEATURES: "hidden_state"}
"""The signals that are fed back from a head."""


@dataclass(frozen=True)
class Window:
    """Which past steps make up an input. Steps before the first are zero."""

    ages: tuple[int, ...] = (0,)
    """How many steps ago each row was current, oldest first."""
    span: int = 1
    """Each row is the maximum over this many steps, going back from its age."""

    @classmethod
    def every(cls, skip: int, rows: int, *, newest: int = 0, span: int = 1) -> "Window":
        return cls(tuple(newest + skip * row for row in reversed(range(rows))), span)

    @property
    def all_ages(self) -> list[int]:
        """The age of every step that is read, `span` of them for each row."""
        return [age + back for age in self.ages for back in reversed(range(self.span))]


@dataclass(frozen=True)
class Input:
    name: str
    shape: tuple[int, ...]
    dtype: str
    signal: Signal
    window: Window = Window()


@dataclass(frozen=True)
class Network:
    """One ONNX graph."""

    path: Path
    sha256: str
    inputs: tuple[Input, ...]
    output_size: int
    heads: Heads
    checkpoint: str | None = None

    def check_output(self, size: int) -> None:
        if size != self.output_size:
            raise InputError(f"{self.path} declares {self.output_size} outputs but computes {size}; export it again")


@dataclass(frozen=True)
class Contract:
    family: Family
    networks: tuple[Network, ...]
    """In the order that they run. Their outputs are joined in that order too."""
    image_size: tuple[int, int]
    """Rows and columns of each of a warped frame's six planes."""
    behaviour: Behaviour = field(default_factory=Behaviour)
    toy: str | None = None
    """What it is, if it is not a trained driving model."""

    @property
    def name(self) -> str:
        return " + ".join(network.path.name for network in self.networks)

    @property
    def output_size(self) -> int:
        return sum(network.output_size for network in self.networks)

    @property
    def heads(self) -> Heads:
        """The heads within the joined output. Where a name repeats, the later network's counts."""
        heads, offset = dict[str, range](), 0
        for network in self.networks:
            heads |= {name: range(at.start + offset, at.stop + offset) for name, at in network.heads.items()}
            offset += network.output_size
        return heads

    @property
    def history_depths(self) -> Mapping[Signal, int]:
        """How many past steps of each signal an engine must keep."""
        depths: dict[Signal, int] = {}
        for network in self.networks:
            for spec in network.inputs:
                if depth := max(spec.window.all_ages):
                    depths[spec.signal] = max(depth, depths.get(spec.signal, 0))
        return depths
