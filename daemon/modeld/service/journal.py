"""What the loop tells the fault recorder. It is noted while the worker is busy, and sent between frames."""

from dataclasses import dataclass

from modeld.core.arrays import Floats
from modeld.core.inputs import World
from modeld.core.pairing import Pair
from modeld.core.warp import View
from modeld.store.fault_file import Subject


@dataclass
class Stepped:
    worker: int
    model: Subject
    view: View
    number: int
    """How many steps came before it since the worker's history was empty."""
    pair: Pair
    world: World
    skipped: bool
    inputs: Floats
    output: Floats | None = None


@dataclass(frozen=True)
class Ended:
    worker: int
    fault: str = ""


Entry = Stepped | Ended
