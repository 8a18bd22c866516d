"""The rules that give an ONNX graph's nodes to hand-written kernels. A node that no rule takes goes to tinygrad.

A rule sees one node, with the shapes and places of its inputs. It sees no names, and of the weights only whether they
are constant, so it fires on any export of a layer. Only float16 is taken.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx.reference import ReferenceEvaluator
from tinygrad import Tensor, dtypes

from modeld.engines.fused import formula, kernels
from modeld.engines.fused.addressing import Matrix, Positions, matrix_of
from modeld.engines.fused.formula import Applied, Formula, Operand
from modeld.engines.fused.kernels import Attention, Depthwise, Kernel, Norm, Product, Window
from modeld.engines.fused.values import Held, Launch, Length, Result, Scores, Work
from modeld.engines.jit.network import CHANNELS_LAST, VIEWS, Graph, Upload, Value
from modeld.engines.jit.sliceable import Box, Sliceable
from modeld.models.graph import Loaded, attributes_of

_AS_GOOD_AS_MASKED = -1e4

Read = Callable[[Box], Tensor]


class _Node(NamedTuple):
    op: str
    inputs: list[Value]
    """Without the optional ones that are left out at the end."""
    attributes: dict[str, Any]
    generally: Read
    """Reads its result as tinygrad computes it."""


class FusingGraph(Graph):
    def __init__(self, loaded: Loaded, upload: Upload, *, float32: bool, launch: Launch) -> None:
        super().__init__(loaded, upload, float32=float32)
        self._launch = launch

    def _evaluate(self, node: onnx.NodeProto, values: Mapping[str, Value]) -> list[Value]:
        generally = functools.cache(functools.partial(super()._evaluate, node, values))
        names = list(node.input)
        while names and not names[-1]:
            names.pop()
        if not all(names) or not any(isinstance(values[name], Sliceable) for name in names):
            return generally()
        inputs, attributes = [values[name] for name in names], attributes_of(node)
        if _only_moves(node.op_type, inputs, attributes):
            return self._moved(node, values)
        given = _Node(node.op_type, inputs, attributes, lambda box: _lazy(generally()[0]).read(box))
        rules = (self._conv, self._product, self._layer_norm, self._attention, self._unit_length, self._joined)
        taken = (value for rule in rules if len(node.output) == 1 and (value := rule(given)) is not None)
        return [value] if (value := next(taken, None)) else generally()

    def _placed(self, name: str, value: Value) -> Value:
        if isinstance(value, Held | Scores | Length):
            return value
        if name in self._stored and isinstance(value, Sliceable) and _is_half(value):
            return Held.copy_of(value, CHANNELS_LAST if self._stored[name] and len(value.shape) == 4 else ())
        return super()._placed(name, value)

    def _moved(self, node: onnx.NodeProto, values: Mapping[str, Value]) -> list[Value]:
        """NumPy does to the positions what the node would do to the values."""
        name, generally = node.input[0], super()._evaluate
        held, rest = values[name], {other: values[other] for other in node.input[1:] if other}
        assert isinstance(held, Held)
        if node.op_type == "Cast":
            return [held]

        def arrange(number: int, buffer: Tensor) -> Tensor:
            return _lazy(generally(node, rest | {name: Sliceable.of(held.arrange(buffer))})[number]).whole()

        moved = ReferenceEvaluator(node, opsets={"": self._opset}).run(None, rest | {name: held.positions})
        return [Held.at(held.source, np.asarray(x), functools.partial(arrange, i)) for i, x in enumerate(moved)]

    def _conv(self, node: _Node) -> Value | None:
        match node.op, node.inputs:
            case "Conv", [Sliceable(shape=(1, _, _, _)) as x, np.ndarray() as weights, *bias] if _is_half(x):
                placed = _window(x.shape, weights.shape, node.attributes)
            case _:
                return None
        if placed is None or not all(isinstance(value, np.ndarray) for value in bias):
            return None
        (window, shape), groups = placed, node.attributes.get("group", 1)
        size, channels = (shape[2] * shape[3], shape[1]), window.channels
        if groups == 1 and channels % 8 == 0:
            buffer, matrix = _rows(x, CHANNELS_LAST)
            kernel: Kernel = Product(*size, window, matrix)
            weights = _tiled(weights.transpose(CHANNELS_LAST).reshape(len(weights), -1))
        elif groups == channels and _suits_depthwise(weights.shape, channels):
            buffer, matrix = _rows(x, CHANNELS_LAST, 2, dense=True)
            kernel, weights = Depthwise(*size, window, matrix), weights.transpose(1, 2, 3, 0)
        else:
            return None
        result = self._result(kernel, [buffer, self._constant(weights)], shape, CHANNELS_LAST)
        return self._applied("{} + {}", [result, np.reshape(bias[0], (-1, 1, 1))]) if bias else result  # type: ignore

    def _product(self, node: _Node) -> Value | None:
        plain = all(node.attributes.get(key, usual) == usual for key, usual in dict(alpha=1, beta=1, transA=0).items())
        match node.op, node.inputs:
            case "Gemm" | "MatMul", [Sliceable() as x, np.ndarray(ndim=2) as weights, *bias] if plain and _is_half(x):
                weights = weights if node.attributes.get("transB") else weights.T
            case _:
                return None
        rows, (columns, terms) = math.prod(x.shape[:-1]), weights.shape
        if terms % 8 or not x.shape or terms != x.shape[-1]:
            return None
        buffer, matrix = _rows(x)
        kernel = Product(rows, columns, Window(1, rows, terms, rows), matrix)
        result = self._result(kernel, [buffer, self._constant(_tiled(weights))], (*x.shape[:-1], columns))
        return self._applied("{} + {}", [result, *bias]) if bias else result

    def _layer_norm(self, node: _Node) -> Value | None:
        if node.op != "LayerNormalization":
            return None
        x, scale, *bias = node.inputs
        if not isinstance(x, Sliceable) or node.attributes.get("axis", -1) not in (-1, len(x.shape) - 1):
            return None
        normal = self._normalised(x, node.attributes.get("epsilon", 1e-5), centred=True)
        scaled = normal and self._applied("{} * {}", [normal, scale])
        return self._applied("{} + {}", [scaled, *bias]) if scaled and bias else scaled

    def _unit_length(self, node: _Node) -> Value | None:
        """x / max(|x|, floor), one node at a time."""
        match node.op, node.inputs:
            case "ReduceL2", [Sliceable() as x, *axes] if node.attributes.get("keepdims", 1):
                reduced = np.ravel(axes or node.attributes.get("axes", ())).tolist()  # type: ignore[arg-type]
                return Length((*x.shape[:-1], 1), node.generally, x) if reduced in ([-1], [len(x.shape) - 1]) else None
            case "Clip" | "Max", [Length() as length, np.ndarray(ndim=0) as floor]:
                return replace(length, read=node.generally, floor=max(length.floor, float(floor)))
            case "Expand", [Length() as length, np.ndarray() as shape] if tuple(shape) == length.vectors.shape:
                return replace(length, read=node.generally, shape=length.vectors.shape)
            case "Div", [Sliceable() as x, Length() as length] if x is length.vectors:
                return self._normalised(x, length.floor**2, centred=False)
        return None

    def _attention(self, node: _Node) -> Value | None:
        """softmax(scale * queries @ keys, masked) @ values, one node at a time."""
        match node.op, node.inputs:
            case "MatMul", [Scores(normalised=True) as scores, Sliceable() as values]:
                return self._attended(scores, values)
            case "MatMul", [Sliceable() as queries, Sliceable() as keys] if _suits_attention(queries, keys):
                shape = (*queries.shape[:-1], keys.shape[-1])
                return Scores(shape, node.generally, queries, keys, np.zeros(shape[-2:], np.float32))
            case "Softmax", [Scores(normalised=False) as scores]:
                last = node.attributes.get("axis", -1 if self._opset >= 13 else 1) in (-1, len(scores.shape) - 1)
                return replace(scores, read=node.generally, normalised=True) if last else None
        live = [value for value in node.inputs if isinstance(value, Sliceable)]
        if len(live) == 1 and isinstance(scores := live[0], Scores) and not scores.normalised:  # type: ignore
            return (adjusted := _adjusted(scores, node)) and replace(adjusted, read=node.generally)
        return None

    def _joined(self, node: _Node) -> Value | None:
        """An element-wise operator joins the formula of the kernel that makes one of its inputs."""
        template = formula.template_of(node.op, node.attributes) if node.op in formula.OPERATORS else None
        return self._applied(template, node.inputs) if template else None

    def _applied(self, template: str, inputs: Sequence[Value]) -> Held | None:
        shape = np.broadcast_shapes(*(value.shape for value in inputs))
        hosts = {x.source: x for x in inputs if isinstance(x, Held) and isinstance(x.source, Result)}
        open_ = [source for source, x in hosts.items() if not source.launched and x.positions.size == math.prod(shape)]
        if not open_:
            return None
        source = max(open_, key=lambda source: source.work.number)  # the last to be ready
        host, size = hosts[source], (source.work.kernel.rows, source.work.kernel.columns)
        if host.positions.size != math.prod(size):
            return None

        def as_stored(table: Positions) -> Matrix | None:
            stored = np.full(math.prod(size), -1, np.int32)
            stored[host.positions.reshape(shape)] = table
            return matrix_of(stored.reshape(size)) if stored.min() >= 0 else None

        def argument(x: Value) -> Formula | None:
            if isinstance(x, np.ndarray):
                matrix = as_stored(np.arange(x.size, dtype=np.int32).reshape(x.shape))
                return matrix and Operand(self._constant(x), matrix, constant=True)
            held = x if isinstance(x, Held) else Held.copy_of(x)
            same_work = isinstance(held.source, Result) and held.source.work is source.work
            if same_work and np.array_equal(held.positions, host.positions):
                return held.source.formula  # type: ignore[union-attr]
            return (matrix := as_stored(held.positions)) and Operand(held.buffer, matrix, constant=False)

        arguments = [found for x in inputs if (found := argument(x))]
        if len(arguments) < len(inputs):
            return None
        result = Result(source.work, Applied(template, tuple(arguments)))
        return Held.at(result, host.positions.reshape(shape), lambda buffer: host.arrange(buffer).reshape(shape))

    def _normalised(self, x: Sliceable, epsilon: float, *, centred: bool) -> Held | None:
        if x.shape[-1] % 8 or x.shape[-1] > kernels.MAX_NORM_COLUMNS or not _is_half(x):
            return None
        buffer, matrix = _rows(x)
        kernel = Norm(math.prod(x.shape[:-1]), x.shape[-1], centred, matrix)
        return self._result(kernel, [buffer, self._constant(np.float32([epsilon]))], x.shape)  # type: ignore[arg-type]

    def _attended(self, scores: Scores, values: Sliceable) -> Held | None:
        *outer, queries, keys = scores.shape
        if values.shape != (*outer, keys, kernels.HEAD_WIDTH):
            return None
        heads = list(range(len(outer)))
        rows = _rows(scores.queries), _rows(scores.keys, (*heads, len(outer) + 1, len(outer))), _rows(values)
        kernel = Attention(queries, math.prod(outer) * kernels.HEAD_WIDTH, keys, *(matrix for _, matrix in rows))
        constants = self._constant(np.append(np.float32(scores.scale), scores.mask))
        shape, order = (*outer, queries, kernels.HEAD_WIDTH), (len(outer), *heads, len(outer) + 1)
        return self._result(kernel, [*(buffer for buffer, _ in rows), constants], shape, order)

    def _result(self, kernel: Kernel, inputs: list[Tensor], shape: Sequence[int], order: Sequence[int] = ()) -> Held:
        return Held.stored_as(Result(Work(kernel, inputs, self._launch)), shape, order)

    def _constant(self, array: NDArray[Any]) -> Tensor:
        return self._upload(np.ravel(array))


def _lazy(value: Value) -> Sliceable:
    assert isinstance(value, Sliceable)
    return value


def _is_half(value: Sliceable) -> bool:
    return isinstance(value, Held) or value.whole().dtype == dtypes.half


def _only_moves(op: str, inputs: Sequence[Value], attributes: Mapping[str, Any]) -> bool:
    moves = op in (*VIEWS, "Gather", "Split") or (op == "Cast" and attributes["to"] == onnx.TensorProto.FLOAT16)
    return moves and isinstance(inputs[0], Held) and all(isinstance(value, np.ndarray) for value in inputs[1:])


def _rows(x: Sliceable, order: Sequence[int] = (), vector: int = 8, *, dense: bool = False) -> tuple[Tensor, Matrix]:
    """As a matrix, with the last axis of `order` for columns. It is copied if its rows cannot be read in vectors."""
    if isinstance(x, Held):
        positions = x.positions.transpose(order) if order else x.positions
        matrix = matrix_of(positions.reshape(-1, positions.shape[-1]))
        if matrix and matrix.in_vectors(vector) and not (dense and (np.diff(positions.ravel()) != 1).any()):
            return x.buffer, matrix
    return _rows(Held.copy_of(x, order), order, vector)


def _tiled(weights: NDArray[Any]) -> NDArray[Any]:
    """From a row for each output to the order in which product.cu reads them."""
    padded = np.pad(weights, ((0, -weights.shape[0] % 8), (0, -weights.shape[1] % 32)))
    return padded.reshape(len(padded) // 8, 8, -1, 32).swapaxes(1, 2)


def _window(
    image: Sequence[int], weights: Sequence[int], attributes: Mapping[str, Any]
) -> tuple[Window, tuple[int, ...]] | None:
    """And the output's shape."""
    if attributes.get("auto_pad", "NOTSET") != "NOTSET" or set(attributes.get("dilations", [1])) != {1}:
        return None
    strides, pads = attributes.get("strides", (1, 1)), attributes.get("pads", (0,) * 4)
    height, width = ((image[2 + i] + pads[i] + pads[2 + i] - weights[2 + i]) // strides[i] + 1 for i in (0, 1))
    if weights[1] * attributes.get("group", 1) != image[1] or min(height, width) < 1:
        return None
    if (*weights[2:], *strides, *pads) == (1, 1, 1, 1, 0, 0, 0, 0):  # the same kernel as a matrix product's
        return Window(1, height * width, image[1], height * width), (1, weights[0], height, width)
    window = Window(*image[2:], image[1], width, *weights[2:], *strides, *pads[:2], any(pads))  # type: ignore
    return window, (1, weights[0], height, width)


def _suits_depthwise(weights: Sequence[int], channels: int) -> bool:
    multiplier = weights[0] // channels
    return channels % 2 == 0 and (multiplier == 1 or multiplier % 2 == 0) and math.prod(weights[2:]) <= kernels.MAX_TAPS


def _suits_attention(queries: Sliceable, keys: Sliceable) -> bool:
    if len(queries.shape) < 2 or keys.shape[:-1] != (*queries.shape[:-2], queries.shape[-1]):
        return False
    return queries.shape[-1] == kernels.HEAD_WIDTH and keys.shape[-1] <= kernels.MAX_KEYS and _is_half(queries)


def _adjusted(scores: Scores, node: _Node) -> Scores | None:
    """After a scaling, or a mask that all heads share."""
    constants = [value for value in node.inputs if isinstance(value, np.ndarray)]
    if any(math.prod(value.shape[:-2]) > 1 or value.ndim > len(scores.shape) for value in constants):
        return None
    tables = [value.reshape(value.shape[-2:]) for value in constants]
    if np.broadcast_shapes(scores.mask.shape, *(table.shape for table in tables)) != scores.mask.shape:
        return None
    match node.op, tables:
        case "Mul" | "Div", [np.ndarray(size=1) as by] if by > 0 and (node.op == "Mul" or node.inputs[0] is scores):
            factor = float(by.item()) ** (1 if node.op == "Mul" else -1)
            return replace(scores, scale=scores.scale * factor, mask=scores.mask * factor)
        case "Add", [mask]:
            return replace(scores, mask=scores.mask + mask)
        case "Where", [condition, np.ndarray(size=1) as fill] if fill <= _AS_GOOD_AS_MASKED:
            mask = scores.mask + np.where(condition == (node.inputs[2] is scores), fill, 0).astype(np.float32)
            # A row with nothing left would weigh all keys alike.
            return replace(scores, mask=mask) if (mask > _AS_GOOD_AS_MASKED).any(axis=1).all() else None
    return None
