"""The rule that joins an element-wise operator to the kernel that makes one of its inputs."""

import math
from collections.abc import Sequence

import numpy as np

from modeld.engines.fused.addressing import Matrix, Positions, matrix_of
from modeld.engines.fused.formula import Applied, Formula, Operand, template_of
from modeld.engines.fused.values import Held, Node, Result, Tools
from modeld.engines.jit.network import Value


def elementwise(node: Node, tools: Tools) -> Held | None:
    template = template_of(node.op, node.attributes)
    return applied(template, node.inputs, tools) if template else None


def applied(template: str, inputs: Sequence[Value], tools: Tools) -> Held | None:
    shape = np.broadcast_shapes(*(x.shape for x in inputs))
    whole = (x for x in inputs if isinstance(x, Held) and x.positions.size == math.prod(shape))
    hosts = [(x, result.work) for x in whole if (result := x.open_result)]
    if not hosts:
        return None
    host, work = max(hosts, key=lambda pair: pair[1].number)  # the last to be ready
    positions = host.positions.reshape(shape)

    def as_stored(table: Positions) -> Matrix | None:
        """Where each element of the kernel's result finds its partner."""
        stored = np.empty((work.kernel.rows, work.kernel.columns), np.int32)
        stored.reshape(-1)[positions] = table
        return matrix_of(stored)

    def argument(x: Value) -> Formula | None:
        if isinstance(x, np.ndarray):
            matrix = as_stored(np.arange(x.size, dtype=np.int32).reshape(x.shape))
            return Operand(tools.upload(x.ravel()), matrix, constant=True) if matrix else None
        held = x if isinstance(x, Held) else Held.copy_of(x)
        if (
            isinstance(own := held.source, Result)
            and own.work is work
            and np.array_equal(held.positions, host.positions)
        ):
            return own.formula
        return Operand(held.buffer, matrix, constant=False) if (matrix := as_stored(held.positions)) else None

    arguments = tuple(filter(None, map(argument, inputs)))
    if len(arguments) < len(inputs):
        return None
    result = Result(work, Applied(template, arguments))
    return Held.at(result, positions, lambda buffer: host.arrange(buffer).reshape(shape))
