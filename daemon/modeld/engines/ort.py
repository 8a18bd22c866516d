"""The onnxruntime engine, with warp and history in NumPy. It serves CPUs, and is the reference for the JIT."""

import os
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from modeld.core.arrays import Bytes, Floats
from modeld.core.errors import InputError, first_line
from modeld.core.inputs import StepInputs
from modeld.core.nv12 import Image
from modeld.core.warp import Warp
from modeld.models.contract import HEAD_SIGNALS, HOST_SIGNALS, PREDICTIONS, Contract, Input, Network, Signal
from modeld.models.families import STATE_PREFIX
from modeld.models.graph import load_graph

Values = dict[Signal, NDArray[Any]]


def open_session(network: Network) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # its errors also arrive as exceptions
    options.intra_op_num_threads = min(len(os.sched_getaffinity(0)), 8)
    # Its threads may spin within a step, but not through the 50 ms between two.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    graph = load_graph(network, float32=True).SerializeToString()
    try:
        return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its exceptions share no base class
        raise InputError(f"onnxruntime cannot run {network.path}: {first_line(error)}") from error


def _dtype(spec: Input) -> str:
    return "float32" if spec.dtype == "float16" else spec.dtype


class OrtEngine:
    description = "onnxruntime on the CPU"

    def __init__(self, contract: Contract) -> None:
        self._sessions = [(network, open_session(network)) for network in contract.networks]
        self._warps = Warp(*contract.image_size), Warp(*contract.image_size)
        self._past: dict[Signal, deque[NDArray[Any]]] = {
            signal: deque(maxlen=depth) for signal, depth in contract.history_depths.items()
        }
        self._states: dict[str, NDArray[Any]] = {}

    def attach(self, buffers: Sequence[Bytes]) -> None:
        """There is nothing to prepare: the warp reads any memory."""

    def step(self, narrow: Image, wide: Image, inputs: StepInputs) -> Floats:
        images = np.stack([self._warps[0](narrow, inputs.warps[0]), self._warps[1](wide, inputs.warps[1])])
        now: Values = {Signal.BOTH_IMAGES: images, Signal.NARROW_IMAGE: images[0], Signal.WIDE_IMAGE: images[1]}
        now |= {signal: inputs.values[at].copy() for signal, at in HOST_SIGNALS.items()}
        outputs = [self._run(network, session, now) for network, session in self._sessions]
        for signal, past in self._past.items():
            past.appendleft(now[signal])
        return np.concatenate(outputs)

    def reset(self) -> None:
        self._states.clear()
        for past in self._past.values():
            past.clear()

    def close(self) -> None:
        self._sessions.clear()

    def _run(self, network: Network, session: Any, now: Values) -> Floats:
        states = [spec.name for spec in network.inputs if spec.signal is Signal.STATE]
        feed = {spec.name: self._value(spec, now) for spec in network.inputs}
        predictions, *successors = session.run([PREDICTIONS, *(STATE_PREFIX + name for name in states)], feed)
        self._states.update(zip(states, successors, strict=True))
        flat: Floats = predictions.ravel()
        network.check_output(flat.size)
        for signal, head in HEAD_SIGNALS.items():
            if (at := network.heads.get(head)) and signal not in now:
                now[signal] = flat[at.start : at.stop]
        return flat

    def _value(self, spec: Input, now: Values) -> NDArray[Any]:
        if spec.signal is Signal.STATE:
            return self._states[spec.name] if spec.name in self._states else np.zeros(spec.shape, _dtype(spec))
        past, window = self._past.get(spec.signal, ()), spec.window
        rows = np.zeros(spec.shape, _dtype(spec)).reshape(len(window.ages), -1)
        for row, newest in zip(rows, window.ages, strict=True):
            for age in range(newest, min(newest + window.span, len(past) + 1)):
                value = (past[age - 1] if age else now[spec.signal]).ravel()
                row[:] = value if age == newest else np.maximum(row, value)
        return rows.reshape(spec.shape)
