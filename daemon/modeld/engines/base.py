"""The Engine protocol."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from modeld.core.arrays import Bytes, Floats
from modeld.core.inputs import StepInputs
from modeld.core.nv12 import Image

EngineName = Literal["auto", "tinygrad", "onnxruntime"]


@dataclass(frozen=True)
class EngineOptions:
    home: Path
    """Where compiled artifacts and search results are kept."""
    engine: EngineName = "auto"
    device: str = "auto"
    zero_copy: bool = True
    """Whether a GPU may read frames straight from the camera's memory."""


class Engine(Protocol):
    """Owns one model and its history."""

    description: str

    def attach(self, buffers: Sequence[Bytes]) -> None:
        """Announces the buffers that frames will arrive in, replacing any announced before.

        It only lets the engine prepare them: `step` takes frames from anywhere.
        """

    def step(self, narrow: Image, wide: Image, inputs: StepInputs) -> Floats:
        """The flat output, which the next step may overwrite."""

    def reset(self) -> None:
        """Empties the history."""

    def close(self) -> None: ...
