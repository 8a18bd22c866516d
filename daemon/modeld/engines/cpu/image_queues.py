"""Takes a stateful graph's queues of images out of it, and gives it just the past frames that it reads.

Exporters write the shifting and picking in many ways, so no form is matched. The nodes that merely move pixels are
run on labels in place of pixels, and the labels that come out say which frames were wanted.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper

from modeld.engines.cpu.draft import Draft, become, is_op
from modeld.models.contract import IMAGE_SIGNALS, Input, Network, Signal, Window
from modeld.models.families import STATE_PREFIX
from modeld.models.graph import Loaded

Labels = dict[str, NDArray[np.int32]]
"""Each is `(2 * age + camera) * frame size + position`, or negative for what a queue held at first."""

_MOVES = ("Concat", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")
_CAMERAS = Signal.NARROW_IMAGE, Signal.WIDE_IMAGE
_MAX_DEPTH = 32


def unqueue_images(draft: Draft, network: Network, open_session: Callable[[Loaded], Any]) -> Network:
    """Returns the network with the inputs that the draft has now."""
    images = [spec for spec in network.inputs if spec.signal in IMAGE_SIGNALS]
    queues = [spec for spec in network.inputs if spec.queue and spec.dtype == "uint8" and spec.depth <= _MAX_DEPTH]
    if not queues or [(spec.signal, spec.depth, spec.dtype) for spec in images] != [(Signal.BOTH_IMAGES, 0, "uint8")]:
        return network
    replaced, successors = [*images, *queues], [STATE_PREFIX + queue.name for queue in queues]
    moves, moved = _moves(draft, [spec.name for spec in replaced])
    inside = set(map(id, moves))
    read = [name for name in moved if any(id(reader) not in inside for reader in draft.readers[name])]
    if set(moved) & draft.outputs.keys() != set(successors) or not all(name in draft.makers for name in read):
        return network

    session = open_session(_on_labels(draft, moves, replaced, [*successors, *read]))
    size = math.prod(images[0].shape) // len(_CAMERAS)
    labels = _steady_labels(session, images[0], queues)
    frames = {name: _whole_frames(labels[name], size) for name in read} if labels else {}
    if not frames or not all(frames.values()) or any(len(draft.makers[name].output) > 1 for name in read):
        return network

    given = {
        frame: Input(draft.new_name(), (size,), "uint8", _CAMERAS[frame % 2], Window((frame // 2,)))
        for frame in sorted({frame for wanted in frames.values() for frame in wanted})
    }
    for name, wanted in frames.items():
        joined = draft.insert(maker := draft.makers[name], "Concat", [given[frame].name for frame in wanted], axis=0)
        become(maker, "Reshape", [joined, draft.constant(np.array(labels[name].shape, np.int64))])
    for spec in replaced:
        del draft.inputs[spec.name]
    for name in successors:
        del draft.outputs[name]
    draft.inputs |= {spec.name: _port(spec, TensorProto.UINT8) for spec in given.values()}
    draft.tidy()
    return replace(network, inputs=(*(spec for spec in network.inputs if spec not in replaced), *given.values()))


def _port(spec: Input, kind: int) -> Any:
    return helper.make_tensor_value_info(spec.name, kind, spec.shape)


def _moves(draft: Draft, sources: Sequence[str]) -> tuple[list[NodeProto], list[str]]:
    """The nodes that only rearrange the sources, and all values that hold nothing else."""
    nodes, moved = [], list(sources)
    for node in (node for node in draft.nodes if is_op(node, *_MOVES)):
        data = len(node.input) if node.op_type == "Concat" else 1
        if set(node.input[:data]) <= set(moved) and all(name in draft.constants for name in node.input[data:] if name):
            nodes.append(node)
            moved += node.output
    return nodes, moved


def _on_labels(draft: Draft, nodes: Sequence[NodeProto], inputs: Sequence[Input], outputs: Sequence[str]) -> Loaded:
    ports = [_port(spec, TensorProto.INT32) for spec in inputs]
    return draft.excerpt(nodes, ports, list(map(helper.make_empty_tensor_value_info, dict.fromkeys(outputs))))


def _steady_labels(session: Any, image: Input, queues: Sequence[Input]) -> Labels:
    """The session's outputs once the queues are full. Empty if the queues then still change."""
    newest = np.arange(math.prod(image.shape), dtype=np.int32).reshape(image.shape)
    depth, names = max(queue.depth for queue in queues), [output.name for output in session.get_outputs()]
    states = {queue.name: np.full(queue.shape, np.iinfo(np.int32).min, np.int32) for queue in queues}
    for _ in range(depth + 1):
        labels = dict(zip(names, session.run(names, {image.name: newest} | states), strict=True))
        before, states = states, {name: labels[STATE_PREFIX + name] + newest.size for name in states}
    return labels if all(np.array_equal(before[name], states[name]) for name in states) else {}


def _whole_frames(labels: NDArray[np.int32], size: int) -> list[int]:
    """`2 * age + camera` of each frame in turn. Empty if the labels are anything but whole frames."""
    if labels.size % size:
        return []
    rows = labels.reshape(-1, size)
    frames = rows[:, :1] // size
    return frames.ravel().tolist() if np.array_equal(rows, frames * size + np.arange(size, dtype=np.int32)) else []
