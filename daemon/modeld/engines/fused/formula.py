"""The element-wise arithmetic that a kernel applies to its result before storing it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tinygrad import Tensor

from modeld.engines.fused.addressing import Matrix

_IN_C = {
    "Add": "{} + {}",
    "Sub": "{} - {}",
    "Mul": "{} * {}",
    "Div": "{} / {}",
    "Relu": "relu({})",
    "Elu": "elu({})",
    "Sigmoid": "sigmoid({})",
    "Tanh": "tanhf({})",
    "Erf": "erff({})",
    "Gelu": "gelu({})",
}


@dataclass(frozen=True, eq=False)
class Operand:
    buffer: Tensor
    matrix: Matrix
    constant: bool


@dataclass(frozen=True, eq=False)
class Applied:
    template: str
    arguments: tuple["Formula", ...]


Formula = Operand | Applied
OWN = Applied("x", ())
"""The kernel's own result."""


def template_of(operator: str, attributes: Mapping[str, Any]) -> str | None:
    if operator == "Gelu" and attributes.get("approximate") == "tanh":
        return "gelu_tanh({})"
    return _IN_C.get(operator) if attributes.get("alpha", 1) == 1 else None


def rendered(formula: Formula) -> tuple[str, list[Tensor]]:
    """The declarations that common.cuh describes, and the buffers that they read."""
    names: dict[Formula, str] = {}
    operands: list[Operand] = []
    steps: list[str] = []

    def name(part: Formula) -> str:
        if part not in names and isinstance(part, Operand):
            names[part] = f"__half2float(terms.v{len(operands)})"
            operands.append(part)
        elif part not in names and isinstance(part, Applied):
            value = part.template.format(*map(name, part.arguments))
            names[part] = f"f{len(steps)}"
            steps.append(f"const float {names[part]} = {value};")
        return names[part]

    def fetch(function: str, *, constant: bool) -> str:
        reads = (f"terms.v{i} = from.p{i}[{x.matrix.expression}];" for i, x in numbered if x.constant == constant)
        parameters = "Terms& terms, const Operands& from, unsigned row, unsigned column"
        return f"DEVICE void {function}({parameters}) {{ {' '.join(reads)} }}"

    result, numbered = name(formula), list(enumerate(operands))
    lines = [
        f"struct Operands {{ {' '.join(f'const half* p{i};' for i, _ in numbered)} }};",
        f"struct Terms {{ {' '.join(f'half v{i};' for i, _ in numbered)} }};",
        fetch("fetch_constants", constant=True),
        fetch("fetch_results", constant=False),
        f"DEVICE float finish(float x, const Terms& terms) {{ {' '.join(steps)} return {result}; }}",
    ]
    return "\n".join(lines), [operand.buffer for operand in operands]
