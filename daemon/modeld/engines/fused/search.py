"""A hand-written kernel as the subject of a search: its tilings are tried in the order of their promise."""

from collections.abc import Iterable
from dataclasses import dataclass

from modeld.engines.fused.build import as_opts, handwritten_part
from modeld.engines.fused.launches import ENTRY, for_the_gpu, joined
from modeld.engines.fused.trace import Handwritten
from modeld.engines.jit.internals import Binary, Compiler
from modeld.engines.jit.winners import Opts


class InOrder:
    def __init__(self, candidates: Iterable[Opts]) -> None:
        self._left = list(candidates)[::-1]

    def propose(self) -> Opts | None:
        return self._left.pop() if self._left else None

    def report(self, opts: Opts, seconds: float) -> None:
        """The order is fixed."""


@dataclass(frozen=True)
class Tilings:
    """Its workspace is one more argument, after those of its call."""

    handwritten: Handwritten
    arguments: int
    compiler: Compiler

    @property
    def key(self) -> str:
        return self.handwritten.kernel.key

    def compile(self, opts: Opts | None) -> Binary:
        source, extent = joined([handwritten_part(self.handwritten, self.arguments, opts)])
        code, arguments = self.compiler.from_source(for_the_gpu(source)), (self.arguments, *range(self.arguments))
        return Binary(
            ENTRY, code, (extent.blocks, 1, 1), (extent.threads, 1, 1), arguments, (0,), None, extent.shared_bytes
        )

    def search(self, trials: int) -> InOrder:
        return InOrder(map(as_opts, self.handwritten.kernel.tilings()[1 : 1 + trials]))
