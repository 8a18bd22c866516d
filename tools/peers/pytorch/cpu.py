"""The counterpart of `Cuda`, with which all else of the peer can be checked without a GPU."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from modeld.core.arrays import Bytes
from tools.peers.pytorch.branches import Piece


class Cpu:
    half, device = torch.float32, torch.device("cpu")

    def host(self, size: int) -> Tensor:
        return torch.zeros(size)

    def pin(self, memory: Bytes) -> None:
        """Any memory will do."""

    def view(self, memory: Bytes) -> Tensor:
        return torch.from_numpy(memory)

    def side_by_side(self, pieces: Sequence[Piece], run: Callable[[Piece], None]) -> None:
        for piece in pieces:
            run(piece)

    def captured(self, work: Callable[[], None]) -> Callable[[], None]:
        return work
