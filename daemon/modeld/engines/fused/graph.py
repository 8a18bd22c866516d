"""Offers each node of an ONNX graph to the rules. One that no rule takes goes to tinygrad.

A rule sees one node, with the shapes and places of its inputs. It sees no names, and of the weights only that they are
constant, so it fires on any export of a layer. Only float16 is taken.
"""

import functools
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np
import onnx
from tinygrad import Tensor

from modeld.engines.fused.attention import attention
from modeld.engines.fused.elementwise import elementwise
from modeld.engines.fused.layers import convolution, layer_norm, product, unit_length
from modeld.engines.fused.values import Held, Launch, Length, Node, Scores, Tools, is_half
from modeld.engines.jit.network import CHANNELS_LAST, VIEWS, Graph, Upload, Value, in_numpy
from modeld.engines.jit.sliceable import Sliceable
from modeld.models.graph import Loaded, attributes_of

_RULES = (convolution, product, layer_norm, attention, unit_length, elementwise)


class FusingGraph(Graph):
    def __init__(self, loaded: Loaded, upload: Upload, *, float32: bool, wide: Set[str], launch: Launch) -> None:
        super().__init__(loaded, upload, float32=float32, wide=wide)
        self._tools = Tools(upload, launch)

    def _evaluate(self, node: onnx.NodeProto, values: Mapping[str, Value]) -> list[Value]:
        generally = functools.cache(functools.partial(super()._evaluate, node, values))
        names = list(node.input)
        while names and not names[-1]:
            names.pop()
        if not all(names) or not any(isinstance(values[name], Sliceable) for name in names):
            return generally()
        inputs, attributes = [values[name] for name in names], attributes_of(node)
        if isinstance(held := inputs[0], Held) and _only_moves(node.op_type, inputs[1:], attributes):
            return self._moved(node, held, dict(zip(names[1:], inputs[1:], strict=True)))
        if len(node.output) > 1 or any(map(_is_wide_constant, inputs)):
            return generally()
        given = Node(node.op_type, inputs, attributes, self._opset, lambda box: _live(generally()[0]).read(box))
        taken = next(filter(None, (rule(given, self._tools) for rule in _RULES)), None)
        return [taken] if taken else generally()

    def _placed(self, name: str, value: Value) -> Value:
        if isinstance(value, Held | Scores | Length):
            return value
        if name in self._stored and isinstance(value, Sliceable) and is_half(value):
            return Held.copy_of(value, CHANNELS_LAST if self._stored[name] and len(value.shape) == 4 else ())
        return super()._placed(name, value)

    def _moved(self, node: onnx.NodeProto, held: Held, constants: Mapping[str, Value]) -> list[Value]:
        """NumPy does to the positions what the node would do to the values."""
        name, generally = node.input[0], super()._evaluate
        if node.op_type == "Cast":
            return [held]

        def arrange(number: int, buffer: Tensor) -> Tensor:
            return _live(generally(node, {**constants, name: Sliceable.of(held.arrange(buffer))})[number]).whole()

        moved = in_numpy(node, self._opset, {**constants, name: held.positions})
        return [Held.at(held.source, x, functools.partial(arrange, i)) for i, x in enumerate(moved)]


def _live(value: Value) -> Sliceable:
    assert isinstance(value, Sliceable)
    return value


def _is_wide_constant(value: Value) -> bool:
    return isinstance(value, np.ndarray) and value.dtype in (np.float32, np.float64)


def _only_moves(op: str, others: Sequence[Value], attributes: Mapping[str, Any]) -> bool:
    moves = op in (*VIEWS, "Gather", "Split") or (op == "Cast" and attributes["to"] == onnx.TensorProto.FLOAT16)
    return moves and all(isinstance(value, np.ndarray) for value in others)
