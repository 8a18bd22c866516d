"""Writes ONNX graphs with seeded random weights."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper

from modeld.models.families import Ports

OPSET = 20
_IR_VERSION = 10
RECTIFIED_GAIN = math.sqrt(2)
"""Makes up for the half of the signal that a ReLU or GELU removes."""


class Builder:
    """Each method adds nodes and returns the name of their result. Weights are float16."""

    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []

    def op(self, op_type: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        name = f"{op_type.lower()}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(op_type, inputs, [output or name], name, **attributes))
        return output or name

    def constant(self, value: ArrayLike, dtype: str = "float16") -> str:
        name = f"weight_{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def ints(self, *values: int) -> str:
        return self.constant(values, "int64")

    def random(self, shape: Sequence[int], std: float, mean: float = 0.0) -> str:
        return self.constant(mean + std * self._random.standard_normal(shape, np.float32))

    def cast(self, x: str, dtype: str, output: str | None = None) -> str:
        return self.op("Cast", x, output=output, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, x: str, *shape: int) -> str:
        return self.op("Reshape", x, self.ints(*shape))

    def slice(self, x: str, axis: int, start: int, stop: int = 2**63 - 1, step: int = 1) -> str:
        return self.op("Slice", x, self.ints(start), self.ints(stop), self.ints(axis), self.ints(step))

    def select(self, x: str, axis: int, index: int) -> str:
        return self.op("Gather", x, self.constant(index, "int64"), axis=axis)

    def gelu(self, x: str) -> str:
        return self.op("Gelu", x, approximate="tanh")

    def conv(
        self, x: str, channels: int, out: int, size: int = 1, *, stride: int = 1, groups: int = 1, gain: float = 1.0
    ) -> str:
        shape = (out, channels // groups, size, size)
        weight, bias = self.random(shape, gain / math.sqrt(math.prod(shape[1:]))), self._bias(out)
        return self.op("Conv", x, weight, bias, group=groups, strides=[stride] * 2, pads=[size // 2] * 4)

    def linear(self, x: str, width: int, out: int, gain: float = 1.0) -> str:
        """Of one row."""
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

        graph = helper.make_graph(self._nodes, "driving", declare(inputs), declare(outputs), self._constants)
        model = helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=_IR_VERSION, producer_name="modeld"
        )
        helper.set_model_props(model, metadata)
        return model

    def _bias(self, width: int) -> str:
        return self.random([width], 0.02)
