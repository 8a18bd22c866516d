"""An ONNX graph as lazy tensors.

tinygrad supplies the operators. Walking the graph here adds this: constants are folded in NumPy, so a GPU host needs
no C compiler; slices are taken early; weights are stored in the order that kernels read them; and each matrix
product gets a kernel of its own, with plain inputs, and with its bias, activation and residual fused in.
"""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import numpy as np
import onnx
from numpy.typing import NDArray
from tinygrad import Tensor, dtypes

from modeld.engines.tinygrad import internals
from modeld.models.graph import LoadedGraph, attributes_of, constants_of, widen, widened
from modeld.util.errors import InputError, first_line

Box = tuple[range, ...]
"""The indices to take along each axis. Steps are positive."""

_PRODUCTS = ("Conv", "Gemm", "MatMul")
VIEWS = ("Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
CHANNELS_LAST = (0, 2, 3, 1)


def as_slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(indices.start, indices.stop, indices.step) for indices in box)


def _with(box: Box, axis: int, indices: range) -> Box:
    return (*box[:axis], indices, *box[axis + 1 :])


@dataclass(frozen=True)
class Sliceable:
    """A value that is sliced before it is computed.

    tinygrad computes all of a value that has several readers. A graph that slices a concatenation would then wait for
    operands that it does not need, and one that takes two frames from a queue would copy the whole queue.
    """

    shape: tuple[int, ...]
    read: Callable[[Box], Tensor]
    parts: Mapping[int, Sequence["Sliceable"]] = field(default_factory=dict, kw_only=True)
    """By axis, what it is a concatenation of."""

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(tuple(map(int, tensor.shape)), lambda box: tensor[as_slices(box)])

    @classmethod
    def joined(cls, parts: Sequence["Sliceable"], axis: int) -> Self:
        axis %= len(parts[0].shape)
        parts = [inner for part in parts for inner in part.parts.get(axis, [part])]  # one kernel, however it is nested

        def read(box: Box) -> Tensor:
            pieces, start = [], 0
            for part in parts:
                if inside := [index - start for index in box[axis] if 0 <= index - start < part.shape[axis]]:
                    pieces.append(part.read(_with(box, axis, range(inside[0], inside[-1] + 1, box[axis].step))))
                start += part.shape[axis]
            return Tensor.cat(*pieces, dim=axis) if pieces else parts[0].read(_with(box, axis, range(0)))

        shape = parts[0].shape
        return cls(
            (*shape[:axis], sum(part.shape[axis] for part in parts), *shape[axis + 1 :]), read, parts={axis: parts}
        )

    def whole(self) -> Tensor:
        return self.read(tuple(map(range, self.shape)))

    def sliced(self, axis: int, cut: slice) -> "Sliceable":
        axis %= len(self.shape)
        kept = range(self.shape[axis])[cut]
        shape = (*self.shape[:axis], len(kept), *self.shape[axis + 1 :])
        return Sliceable(shape, lambda box: self.read(_with(box, axis, kept[as_slices(box)[axis]])))

    def selected(self, axis: int, index: int) -> "Sliceable":
        axis %= len(self.shape)
        index %= self.shape[axis]
        shape = self.shape[:axis] + self.shape[axis + 1 :]
        return Sliceable(
            shape, lambda box: self.read((*box[:axis], range(index, index + 1), *box[axis:])).squeeze(axis)
        )

    def unsqueezed(self, axis: int) -> "Sliceable":
        axis %= len(self.shape) + 1

        def read(box: Box) -> Tensor:
            tensor = self.read(box[:axis] + box[axis + 1 :]).unsqueeze(axis)
            return tensor[(*[slice(None)] * axis, slice(len(box[axis])))]

        return Sliceable((*self.shape[:axis], 1, *self.shape[axis:]), read)

    def permuted(self, order: Sequence[int]) -> "Sliceable":
        def read(box: Box) -> Tensor:
            return self.read(tuple(box[order.index(axis)] for axis in range(len(order)))).permute(order)

        return Sliceable(tuple(self.shape[axis] for axis in order), read)

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Sliceable":
        """`function` works element by element."""
        return Sliceable(self.shape, lambda box: function(self.read(box)))


Upload = Callable[[NDArray[Any]], Tensor]
Value = Sliceable | NDArray[Any]


class OnnxGraph:
    def __init__(self, loaded: LoadedGraph, upload: Upload, *, float32: bool, wide: Set[str] = frozenset()) -> None:
        """With `float32`, all weights but convolutions' are still stored as float16, and widened when read.

        Without it, only the values named in `wide` are float32, and the nodes that make or read them compute in it.
        """
        model = loaded.model
        if float32:
            widen(model.graph)
        self.proto, self.constants = model.graph, constants_of(model.graph) | loaded.weights
        self._upload, self._float32, self._wide = upload, float32, wide
        self._widened: set[str] = set()  # those of `wide` that the model has as float16
        self._opset = next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 1)
        self._uploaded: dict[tuple[str, tuple[int, ...], str], Tensor] = {}
        self._stored = _stored_values(model.graph)

    def __call__(self, inputs: Mapping[str, Value]) -> Callable[[str], Sliceable]:
        """Returns the look-up of any value by name."""
        values: dict[str, Value] = {**self.constants, **{name: self._placed(name, x) for name, x in inputs.items()}}
        for node in self.proto.node:
            if node.output[0] in self.constants:
                continue
            try:
                wide = not self._wide.isdisjoint([*node.input, *node.output])
                results = (self._evaluate_wide if wide else self._evaluate)(node, values)
            except (AssertionError, TypeError, ValueError, LookupError, RuntimeError) as error:
                raise InputError(
                    f"tinygrad cannot run its {node.op_type} node {node.name}: {first_line(error)}"
                ) from error
            for name, result in zip(node.output, results, strict=False):
                values[name] = self._placed(name, result)
        return lambda name: self._lazy(name, values[name])

    def _evaluate(self, node: onnx.NodeProto, values: Mapping[str, Value]) -> list[Value]:
        given, attributes = {name: values[name] for name in node.input if name}, attributes_of(node)
        if node.op_type == "Shape":
            return [np.array(given[node.input[0]].shape[attributes.get("start") : attributes.get("end")], np.int64)]
        if not any(isinstance(value, Sliceable) for value in given.values()):
            given = {name: widened(np.asarray(x)) for name, x in given.items()} if self._float32 else given
            return [*in_numpy(node, self._opset, given)]

        if picked := _picked(node.op_type, list(given.values()), attributes):
            return [picked]
        if node.op_type == "Split":
            attributes.setdefault("num_outputs", len(node.output))
        operator = partial(
            _CORRECTED.get(node.op_type) or internals.onnx_operator(node.op_type, self._opset), **attributes
        )
        if node.op_type == "Softmax" and self._opset < 13:
            operator = partial(_old_softmax, attributes.get("axis", 1))
        arguments = [self._argument(node, position, values) for position in range(len(node.input))]
        if moved := _moved(node.op_type, arguments, attributes, operator):
            return [moved]
        result = operator(*(x.whole() if isinstance(x, Sliceable) else x for x in arguments))
        return [Sliceable.of(tensor) for tensor in (result if isinstance(result, tuple) else (result,))]

    def _evaluate_wide(self, node: onnx.NodeProto, values: Mapping[str, Value]) -> list[Value]:
        """In float32, on tinygrad's kernels. Results that are not wide go back to float16."""
        given = {name: values[name] for name in node.input if name}
        if not any(isinstance(value, Sliceable) for value in given.values()):
            return self._evaluate(node, values)
        half = any(name in self._widened or _is_float16(value) for name, value in given.items())
        if node.op_type == "Cast" and (half := attributes_of(node)["to"] == onnx.TensorProto.FLOAT16):
            node = onnx.helper.make_node("Cast", node.input, node.output, node.name, to=onnx.TensorProto.FLOAT)
        results = OnnxGraph._evaluate(self, node, {name: _as_float32(value) for name, value in given.items()})
        for position, (name, result) in enumerate(zip(node.output, results, strict=False)):
            if half and isinstance(result, Sliceable) and result.whole().dtype == dtypes.float32:
                if name in self._wide:
                    self._widened.add(name)
                else:
                    results[position] = result.mapped(Tensor.half)
        return results

    def _argument(self, node: onnx.NodeProto, position: int, values: Mapping[str, Value]) -> Any:
        if not (name := node.input[position]):
            return None
        if isinstance(value := values[name], np.ndarray) and internals.wants_python(node.op_type, position, value):
            return value.tolist()
        if self._float32 and node.op_type == "Conv" and isinstance(value, np.ndarray):
            value = widened(value)  # they are few, and each is read for every pixel
        return self._lazy(name, value, _weight_order(node, value.shape) if position == 1 else ())

    def _lazy(self, name: str, value: Value, order: tuple[int, ...] = ()) -> Sliceable:
        if isinstance(value, Sliceable):
            return value
        if not value.ndim:
            return Sliceable.of(Tensor(value))  # a literal in the kernel
        order = order or tuple(range(value.ndim))
        if (key := (name, order, value.dtype.name)) not in self._uploaded:
            self._uploaded[key] = self._upload(np.ascontiguousarray(value.transpose(order)))
        tensor = self._uploaded[key].permute(np.argsort(order).tolist())
        return Sliceable.of(tensor.float() if self._float32 and value.dtype == np.float16 else tensor)

    def _placed(self, name: str, value: Value) -> Value:
        if name not in self._stored or isinstance(value, np.ndarray):
            return value
        if self._stored[name] and len(value.shape) == 4:
            return Sliceable.of(value.whole().permute(CHANNELS_LAST).contiguous().permute(0, 3, 1, 2))
        return Sliceable.of(value.whole().contiguous())


def in_numpy(node: onnx.NodeProto, opset: int, given: Mapping[str, Any]) -> list[NDArray[Any]]:
    from onnx.reference import ReferenceEvaluator  # slow to import, and many graphs have nothing to fold

    if node.op_type in ("Squeeze", "Unsqueeze") and (axes := attributes_of(node).get("axes")):
        # Before opset 13 the evaluator takes them one by one, as if each left the others where they were.
        return [(np.squeeze if node.op_type == "Squeeze" else np.expand_dims)(given[node.input[0]], tuple(axes))]
    return list(map(np.asarray, ReferenceEvaluator(node, opsets={"": opset}).run(None, dict(given))))


def _is_float16(value: Value) -> bool:
    return bool(value.dtype == np.float16 if isinstance(value, np.ndarray) else value.whole().dtype == dtypes.half)


def _as_float32(value: Value) -> Value:
    if isinstance(value, np.ndarray):
        return widened(value)
    return value.mapped(Tensor.float) if _is_float16(value) else value


def _placeholder(x: Tensor) -> NDArray[Any]:
    """Its shape, for NumPy to work on."""
    return np.broadcast_to(0, tuple(map(int, x.shape)))


def _squeeze(x: Tensor, axes: list[int] | None = None) -> Tensor:
    return x.reshape(_placeholder(x).squeeze(None if axes is None else tuple(axes)).shape)


def _unsqueeze(x: Tensor, axes: list[int]) -> Tensor:
    return x.reshape(np.expand_dims(_placeholder(x), axes).shape)


def _split(x: Tensor, split: list[int] | None = None, *, num_outputs: int, axis: int = 0) -> tuple[Tensor, ...]:
    return x.split(split or -(-int(x.shape[axis]) // num_outputs), axis)


_CORRECTED: dict[str, Callable[..., Any]] = {"Squeeze": _squeeze, "Unsqueeze": _unsqueeze, "Split": _split}
"""tinygrad's versions are wrong for several negative axes, and for an uneven split, whose last part must be short."""


def _old_softmax(axis: int, x: Tensor) -> Tensor:
    """Before opset 13 it spans that axis and all later ones. tinygrad's own takes the one axis."""
    return x.flatten(axis).softmax(-1).reshape(x.shape)


def _picked(op: str, inputs: list[Value], attributes: dict[str, Any]) -> Sliceable | None:
    """A gather of evenly spaced rows, which is how exporters write some slices."""
    match op, inputs:
        case "Gather", [Sliceable() as value, np.ndarray(ndim=1) as rows]:
            axis = attributes.get("axis", 0)
        case "GatherND", [Sliceable() as value, np.ndarray(shape=(_, 1)) as rows] if not attributes.get("batch_dims"):
            axis = 0
        case _:
            return None
    wanted = [row + value.shape[axis] * (row < 0) for row in rows.ravel().tolist()]
    if len(wanted) < 2 or wanted[1] <= wanted[0]:
        return None
    cut = slice(wanted[0], wanted[-1] + 1, wanted[1] - wanted[0])
    return value.sliced(axis, cut) if list(range(value.shape[axis])[cut]) == wanted else None


def _moved(
    op: str, arguments: list[Any], attributes: dict[str, Any], operator: Callable[..., Tensor]
) -> Sliceable | None:
    """The result of an operator that slicing can pass through."""
    value: Sliceable = arguments[0]
    match op, arguments[1:]:
        case "Concat", _:
            return Sliceable.joined(arguments, attributes["axis"])
        case (("Cast" | "Identity"), _):
            return value.mapped(operator)
        case "Transpose", _:
            return value.permuted(attributes.get("perm", range(len(value.shape))[::-1]))
        case "Unsqueeze", [[int(axis)]]:
            return value.unsqueezed(axis)
        case "Gather", [int(index)]:
            return value.selected(attributes.get("axis", 0), index)
        case "Slice", [list(starts), list(stops), *rest]:
            axes, steps = [*rest, None, None][:2]
            if min(steps or [1]) > 0:
                for axis, *cut in zip(
                    axes or range(len(starts)), starts, stops, steps or [1] * len(starts), strict=True
                ):
                    value = value.sliced(axis, slice(*cut))
                return value
    return None


def _stored_values(graph: onnx.GraphProto) -> dict[str, bool]:
    """The values that get a buffer, and for each whether a convolution reads it."""
    producers = {node.output[0]: node for node in graph.node}

    def source(name: str) -> str:
        while name in producers and producers[name].op_type in VIEWS:
            name = producers[name].input[0]
        return name

    stored = {
        source(name): False for node in graph.node if node.op_type in ("Gemm", "MatMul") for name in node.input[:2]
    }
    # Heads that were fused into their concatenation would all run in each of its threads.
    joined = (source(name) for node in graph.node if node.op_type == "Concat" for name in node.input)
    stored |= {
        name: False for name in joined if name in producers and producers[name].op_type not in ("Cast", "Concat")
    }
    return stored | {node.input[0]: True for node in graph.node if node.op_type == "Conv"}


def _weight_order(node: onnx.NodeProto, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The order of axes that puts neighbouring reads side by side in memory."""
    if node.op_type == "Conv" and len(shape) == 4:
        return (1, 2, 3, 0) if shape[1] == 1 else CHANNELS_LAST
    if node.op_type in _PRODUCTS and len(shape) == 2 and not attributes_of(node).get("transB"):
        return (1, 0)
    return ()
