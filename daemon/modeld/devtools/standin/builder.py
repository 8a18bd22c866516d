"""Writes ONNX graphs with seeded random weights."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray
from onnx import helper, numpy_helper

from modeld.models.families import Ports

LATEST_OPSET = 20
_TINYGRAD_DOMAIN = "org.tinygrad"
_IR_VERSION = 10
RECTIFIED_GAIN = math.sqrt(2)
"""Makes up for the half of the signal that a ReLU or GELU removes."""

Gain = float | NDArray[np.float32]
"""One for all of a layer's inputs, or one for each."""


class Builder:
    """Each method adds nodes and returns the name of their result. Weights are float16."""

    def __init__(self, seed: int, opset: int = LATEST_OPSET) -> None:
        self.opset = opset
        self._random = np.random.default_rng(seed)
        # Filled in place, because onnx's helpers copy every weight twice.
        self._model = onnx.ModelProto(ir_version=_IR_VERSION, producer_name="modeld")
        self._graph = self._model.graph

    def op(self, op_type: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        name = f"{op_type.lower()}_{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(op_type, inputs, [output or name], name, **attributes))
        return output or name

    def constant(self, value: ArrayLike, dtype: str = "float16") -> str:
        if self.opset < LATEST_OPSET:  # as the exporters of the time wrote it
            return self.op("Constant", value=numpy_helper.from_array(np.asarray(value, dtype)))
        return self._initializer(np.asarray(value, dtype))

    def ints(self, *values: int) -> str:
        return self.constant(values, "int64")

    def random(self, shape: Sequence[int], std: Gain, mean: float = 0.0) -> str:
        return self._initializer((mean + std * self._random.standard_normal(shape, np.float32)).astype(np.float16))

    def cast(self, x: str, dtype: str, output: str | None = None) -> str:
        return self.op("Cast", x, output=output, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, x: str, *shape: int) -> str:
        return self.op("Reshape", x, self.ints(*shape))

    def slice(self, x: str, axis: int, start: int, stop: int = 2**63 - 1, step: int = 1) -> str:
        return self.op("Slice", x, self.ints(start), self.ints(stop), self.ints(axis), self.ints(step))

    def select(self, x: str, axis: int, index: int) -> str:
        return self.op("Gather", x, self.constant(index, "int64"), axis=axis)

    def split(self, x: str, axis: int, count: int) -> list[str]:
        first = (
            self.op("Split", x, axis=axis, num_outputs=count) if self.opset >= 18 else self.op("Split", x, axis=axis)
        )
        outputs = self._graph.node[-1].output
        outputs.extend(f"{first}_{part}" for part in range(1, count))
        return list(outputs)

    def contiguous(self, x: str) -> str:
        """Equal to Identity. Only the big networks have it."""
        return self.op("Contiguous", x, domain=_TINYGRAD_DOMAIN)

    def silu(self, x: str) -> str:
        return self.op("Mul", x, self.op("Sigmoid", x))

    def gelu(self, x: str) -> str:
        return self.op("Gelu", x, approximate="tanh")

    def conv(
        self, x: str, channels: int, out: int, size: int = 1, *, stride: int = 1, groups: int = 1, gain: float = 1.0
    ) -> str:
        shape = (out, channels // groups, size, size)
        weight, bias = self.random(shape, gain / math.sqrt(math.prod(shape[1:]))), self._bias(out)
        pad = size // 2 if size % 2 else 0  # an even kernel cuts the image into patches
        return self.op("Conv", x, weight, bias, group=groups, strides=[stride] * 2, pads=[pad] * 4)

    def linear(self, x: str, width: int, out: int, gain: Gain = 1.0) -> str:
        """Of each row of a matrix."""
        return self.op("Gemm", x, self.random((out, width), gain / math.sqrt(width)), self._bias(out), transB=1)

    def token_linear(self, x: str, width: int, out: int, gain: float = 1.0) -> str:
        """Of each token, in the form that PyTorch exports."""
        return self.op("Add", self.op("MatMul", x, self.random((width, out), gain / math.sqrt(width))), self._bias(out))

    def layer_norm(self, x: str, width: int) -> str:
        return self.op("LayerNormalization", x, self.random([width], 0.05, 1.0), self._bias(width), axis=-1)

    def model(self, inputs: Ports, outputs: Ports, metadata: dict[str, str]) -> onnx.ModelProto:
        def declare(ports: Ports) -> list[onnx.ValueInfoProto]:
            return [
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
                for name, (shape, dtype) in ports.items()
            ]

        self._graph.name = "driving"
        self._graph.input.extend(declare(inputs))
        self._graph.output.extend(declare(outputs))
        self._model.opset_import.append(helper.make_opsetid("", self.opset))
        if any(node.domain for node in self._graph.node):
            self._model.opset_import.append(helper.make_opsetid(_TINYGRAD_DOMAIN, 1))
        helper.set_model_props(self._model, metadata)
        return self._model

    def _initializer(self, value: NDArray[Any]) -> str:
        name = f"weight_{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(value, name))
        return name

    def _bias(self, width: int) -> str:
        return self.random([width], 0.02)
