"""A step as a list of PyTorch calls on named tensors."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor


class Call(NamedTuple):
    output: str
    function: Callable[..., Tensor]
    arguments: tuple[Any, ...]
    """A string names a tensor."""
    options: dict[str, Any]

    @property
    def inputs(self) -> list[str]:
        return [argument for argument in self.arguments if isinstance(argument, str)]

    def run(self, values: Mapping[str, Tensor]) -> Tensor:
        return self.function(*[values[x] if isinstance(x, str) else x for x in self.arguments], **self.options)


class Program:
    def __init__(self) -> None:
        self.calls: dict[str, Call] = {}
        self.constants: dict[str, Tensor] = {}
        self.variables: dict[str, Tensor] = {}
        """What changes between steps."""
        self.like: dict[str, Tensor] = {}
        """Each value's shape and type."""

    def constant(self, name: str, value: Tensor) -> str:
        self.constants[name], self.like[name] = value, value.to("meta")
        return name

    def variable(self, name: str, value: Tensor) -> str:
        self.variables[name], self.like[name] = value, value.to("meta")
        return name

    def call(self, output: str, function: Callable[..., Tensor], *arguments: Any, **options: Any) -> str:
        """A call on constants is made at once."""
        call = Call(output, function, arguments, options)
        if all(name in self.constants for name in call.inputs):
            return self.constant(output, call.run(self.constants))
        self.calls[output], self.like[output] = call, call.run(self.like)
        return output

    def needed_for(self, results: Iterable[str]) -> list[Call]:
        needed = set(results)
        for call in reversed(self.calls.values()):
            needed.update(call.inputs if call.output in needed else ())
        return [call for call in self.calls.values() if call.output in needed]
