"""An onnxruntime session of the file as it is, in float32. Only `run` is timed: no warp, no filling of inputs."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from modeld.core.arrays import Bytes, Floats
from modeld.core.inputs import HOST_SIGNALS, IMAGE_SIGNALS, Signal, StepInputs
from modeld.core.nv12 import Image
from modeld.core.warp import Warp
from modeld.devtools.bench import LAYOUT
from modeld.models.contract import Contract, Input
from modeld.models.families import STATE_PREFIX
from modeld.models.graph import load_graph, widen, widened
from modeld.settings import Settings
from modeld.util.memory import core_count


class BareSession:
    def __init__(self, contract: Contract, settings: Settings, memory: Bytes) -> None:
        (self._network,) = contract.networks
        model, weights = load_graph(self._network)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads = min(core_count(), 8)
        options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would spin into the next turn
        self._weights = [onnxruntime.OrtValue.ortvalue_from_numpy(widened(x).copy()) for x in weights.values()]
        options.add_external_initializers(list(weights), self._weights)
        widen(model.graph)
        self._session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        self._states = [spec.name for spec in self._network.inputs if spec.signal is Signal.STATE]
        self._outputs = [self._network.output_name, *(STATE_PREFIX + name for name in self._states)]
        self._memory, self._warps = memory, [Warp(contract.view) for _ in memory]
        self._past: deque[dict[Signal, NDArray[Any]]] = deque(maxlen=contract.history_steps + 1)
        self.description = f"onnxruntime {onnxruntime.__version__} on {threads} threads, the network alone"
        self.reset()

    def reset(self) -> None:
        self._past.clear()
        self._results: list[NDArray[Any]] = []

    def staged(self, buffer: int, inputs: StepInputs) -> Callable[[], Floats]:
        if self._results:
            flat = self._results[0].ravel()
            self._past[0] |= {signal: flat[at.start : at.stop] for signal, at in self._network.feedback.items()}
        cameras = zip(self._warps, self._memory[:, buffer], inputs.warps, strict=True)
        images = np.stack([warp(Image(pixels, LAYOUT), matrix) for warp, pixels, matrix in cameras])
        now = {signal: images[at] for signal, at in IMAGE_SIGNALS.items()}
        self._past.appendleft(now | {signal: inputs.values[at].copy() for signal, at in HOST_SIGNALS.items()})
        feed = {spec.name: self._value(spec) for spec in self._network.inputs}
        feed |= zip(self._states, self._results[1:], strict=False)

        def run() -> Floats:
            self._results = self._session.run(self._outputs, feed)
            return self._results[0].ravel()

        return run

    def _value(self, spec: Input) -> NDArray[Any]:
        value = widened(spec.constant(spec.dtype))
        if spec.signal in (Signal.STATE, Signal.CONSTANT):
            return value
        window, zeros = spec.window, np.zeros(value.size // len(spec.window.ages), value.dtype)
        rows = [self._past[age][spec.signal].ravel() if age < len(self._past) else zeros for age in window.all_ages]
        return np.reshape(rows, (len(window.ages), window.span, -1)).max(1).reshape(spec.shape)
