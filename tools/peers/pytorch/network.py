"""Turns an ONNX graph into the calls that its author would have written: linear layers, SDPA, channels last."""

from itertools import accumulate
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from modeld.models.graph import LoadedGraph, attributes_of, constants_of
from modeld.util.errors import ModeldError, first_line
from tools.peers.pytorch.operators import OPERATORS, STATIC_ARGUMENTS, attention, conv, linear
from tools.peers.pytorch.program import Call, Program


def torch_type(dtype: Any, half: torch.dtype) -> torch.dtype:
    return half if np.dtype(dtype) == np.float16 else torch.from_numpy(np.empty(0, dtype)).dtype


class Translator:
    def __init__(self, program: Program, graph: LoadedGraph, half: torch.dtype, *, cudnn: bool) -> None:
        """`half` is the type that stands for float16."""
        self._program, self._half, self._cudnn = program, half, cudnn
        for name, array in (constants_of(graph.model.graph) | graph.weights).items():
            program.constant(name, torch.from_numpy(array.copy()).to(torch_type(array.dtype, half)))

    def add(self, node: onnx.NodeProto) -> None:
        try:
            self._add(node.op_type, node.output, [name or None for name in node.input], attributes_of(node))
        except (LookupError, TypeError, ValueError, RuntimeError) as error:
            reason = f"the PyTorch peer cannot run the {node.op_type} node {node.name}: {first_line(error)}"
            raise ModeldError(f"{reason}; add it in tools/peers/pytorch/operators.py") from error

    def _add(self, op: str, outputs: list[str], inputs: list[Any], options: dict[str, Any]) -> None:
        program, output = self._program, outputs[0]
        if op in STATIC_ARGUMENTS:
            inputs[1:] = [name and program.constants[name].tolist() for name in inputs[1:]]
        if op == "Cast":
            options["to"] = torch_type(onnx.helper.tensor_dtype_to_np_dtype(options["to"]), self._half)

        if op == "Shape":
            shape = program.like[inputs[0]].shape
            program.constant(output, torch.tensor(shape[options.get("start") : options.get("end")]))
        elif op == "Split":
            self._split(outputs, *inputs, axis=options.get("axis", 0))
        elif op == "Conv":
            self._conv(output, *inputs, **options)
        elif op == "Gather" and inputs[1] in program.constants and not program.like[inputs[1]].ndim:
            program.call(output, torch.select, inputs[0], options.get("axis", 0), int(program.constants[inputs[1]]))
        elif op == "MatMul" and inputs[1] in program.constants and program.like[inputs[1]].ndim == 2:
            weight = program.call(f"{output} weight", lambda w: w.T.contiguous(), inputs[1])
            program.call(output, linear, inputs[0], weight)
        elif op == "Slice" and (part := self._whole_part(*inputs)):
            program.call(output, OPERATORS["Identity"], part)
        elif not (op == "Add" and self._bias(output, *inputs)) and not (op == "MatMul" and self._sdpa(output, *inputs)):
            program.call(output, OPERATORS[op], *inputs, **options)

    def _made_by(self, name: str, op: str) -> Call | None:
        call = self._program.calls.get(name)
        return call if call and call.function is OPERATORS[op] else None

    def _split(self, outputs: list[str], x: str, sizes: str | None = None, *, axis: int) -> None:
        program = self._program
        parts = program.like[x].chunk(len(outputs), axis)
        lengths = program.constants[sizes].tolist() if sizes else [part.shape[axis] for part in parts]
        for output, stop, length in zip(outputs, accumulate(lengths), lengths, strict=True):
            program.call(output, torch.narrow, x, axis, stop - length, length)

    def _conv(self, output: str, x: str, weight: str, bias: str | None = None, **options: Any) -> None:
        (stride,), (pad,) = set(options.get("strides", [1])), set(options.get("pads", [0]))
        if set(options.get("dilations", [1])) != {1} or options.get("auto_pad", "NOTSET") != "NOTSET":
            raise ValueError("it is dilated or padded automatically")
        groups, cudnn = options.get("group", 1), self._cudnn
        arrange = _taps_first if groups > 1 and not cudnn else lambda w: w.contiguous(memory_format=torch.channels_last)
        weight = self._program.call(f"{output} weight", arrange, weight)
        self._program.call(output, conv, x, weight, bias, stride=stride, pad=pad, groups=groups, cudnn=cudnn)

    def _bias(self, output: str, *terms: str) -> bool:
        program = self._program
        for product, bias in (terms, terms[::-1]):
            call, fits = program.calls.get(product), program.like[bias].shape == program.like[product].shape[-1:]
            if call and call.function is linear and len(call.arguments) == 2 and bias in program.constants and fits:
                program.call(output, linear, *call.arguments, bias)
                return True
        return False

    def _sdpa(self, output: str, weights: str, v: str) -> bool:
        """Matches Softmax(Where(hidden, -inf, MatMul(q, k) * scale)) as the left factor."""
        program, constants = self._program, self._program.constants
        if not (
            (softmax := self._made_by(weights, "Softmax"))
            and softmax.options.get("axis", -1) in (-1, 3)
            and (where := self._made_by(softmax.inputs[0], "Where"))
            and (scaled := self._made_by(where.inputs[2], "Mul"))
            and (scores := self._made_by(scaled.inputs[0], "MatMul"))
            and {*where.inputs[:2], scaled.inputs[1]} <= constants.keys()
        ):
            return False
        hidden, fill = (constants[name] for name in where.inputs[:2])
        bias = torch.where(hidden, fill, 0).to(program.like[v].dtype)
        causal = torch.equal(bias, torch.full_like(bias, -torch.inf).triu(1))
        mask = None if causal else program.constant(f"{output} mask", bias)
        program.call(output, attention, *scores.inputs, v, mask, scale=float(constants[scaled.inputs[1]]))
        return True

    def _whole_part(self, x: str, *cut: list[int]) -> str | None:
        """The part of a concatenation that a slice takes back out, so that it need not wait for the other parts."""
        if not (joined := self._made_by(x, "Concat")):
            return None
        axis, like = joined.options["axis"], self._program.like
        lengths = [like[part].shape[axis] for part in joined.inputs]
        for part, stop, length in zip(joined.inputs, accumulate(lengths), lengths, strict=True):
            if cut == ([stop - length], [stop], [axis], [1]):
                return part
        return None


def _taps_first(weight: Tensor) -> Tensor:
    """The same tensor, with neighbouring channels side by side in memory."""
    return weight.permute(1, 2, 3, 0).contiguous().permute(3, 0, 1, 2)
