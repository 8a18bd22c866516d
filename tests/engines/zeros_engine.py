"""The least that a new engine needs. Its network gives zeros."""

from modeld.engines.registry import EngineSpec


class ZerosEngine:
    description = "zeros on the CPU"

    def __init__(self, contract, device, options, building):
        import numpy as np

        self._output = np.zeros(contract.output_size, np.float32)

    def step(self, narrow, wide, inputs):
        return self._output

    def _nothing(self, *_):
        """It has no history and holds nothing."""

    attach = prepare_launch = skip = reset = close = _nothing


SPEC = EngineSpec("zeros", ZerosEngine)
