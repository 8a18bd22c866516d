"""Random-weight models with the shape and cost of real ones, for tests and benchmarks. They cannot drive."""

import onnx

from modeld.models.standin.interface import merged_model, stateful_model
from modeld.models.standin.small import small_body
from modeld.models.standin.tiny import tiny_body

_BODIES = {"small": small_body, "tiny": tiny_body}


def build_standin(kind: str, *, stateful: bool = True, seed: int = 0) -> onnx.ModelProto:
    """The same kind and seed give the same weights, stateful or not."""
    wrap = stateful_model if stateful else merged_model
    return wrap(_BODIES[kind], seed, f"a {kind} stand-in with random weights")
