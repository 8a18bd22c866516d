"""The fastest step that we could write in PyTorch. ../README.md says how it works, and what its options are."""

from collections.abc import Callable
from functools import partial

import torch

from modeld.core.arrays import Bytes, Floats
from modeld.core.inputs import StepInputs
from modeld.devtools.bench import LAYOUT
from modeld.engines.devices import choose_target
from modeld.models.contract import Contract
from modeld.settings import Settings
from modeld.util.errors import ModeldError
from tools.peers.pytorch.branches import Piece, pieces, run_piece
from tools.peers.pytorch.cpu import Cpu
from tools.peers.pytorch.cuda import Cuda
from tools.peers.pytorch.step import BUFFER, CLOCK, FLOATS, build_step

_INDUCTOR = {"assert_indirect_indexing": False, "unroll_reductions_threshold": 10}  # a 3x3 window is unrolled
_TUNING = {
    "gemm-autotune": {"max_autotune_gemm": True},
    "max-autotune": {"max_autotune": True, "coordinate_descent_tuning": True},
}


class Pytorch:
    def __init__(self, contract: Contract, settings: Settings, memory: Bytes, *options: str) -> None:
        target = choose_target(settings.engine_options)
        if target.cuda_ordinal is None and target.device != "CPU":
            raise ModeldError(f"the PyTorch peer runs on CUDA and the CPU, not on {target.device}")
        backend = Cpu() if target.cuda_ordinal is None else Cuda(target.cuda_ordinal)
        torch.set_grad_enabled(False)
        backend.pin(memory)
        self._uploads: list[list[tuple[torch.Tensor, torch.Tensor]]] = []
        if "upload" in options:
            frames = torch.zeros(2, 1, LAYOUT.used_bytes, dtype=torch.uint8, device=backend.device)
            buffers = torch.from_numpy(memory)[..., : LAYOUT.used_bytes].unbind(1)
            self._uploads = [list(zip(frames[:, 0], pair, strict=True)) for pair in buffers]
        else:
            frames = backend.view(memory)

        host_floats, host_output = backend.host(FLOATS), backend.host(contract.output_size)
        self._floats, self._output = host_floats.numpy(), host_output.numpy()
        floats = torch.zeros(FLOATS, device=backend.device)
        self._floats[StepInputs.WARPS] = torch.eye(3).flatten().repeat(2).numpy()
        step = build_step(contract, frames, floats, backend.half, cudnn="cudnn" in options)
        parts, program = pieces(step, serial="serial" in options), step.program
        wanted = program.constants.keys() & {name for piece in parts for name in piece.inputs}
        values = program.variables | {name: program.constants[name].to(backend.device) for name in wanted}
        self._rings = [values[program.calls[push].inputs[0]] for push in step.pushes]
        function = run_piece if "eager" in options else _compiled(options, len(parts))

        def run(piece: Piece) -> None:
            values.update(zip(piece.outputs, function(piece, *(values[name] for name in piece.inputs)), strict=True))

        def work() -> None:
            floats.copy_(host_floats, non_blocking=True)
            backend.side_by_side(parts, run)
            host_output.copy_(values[step.output], non_blocking=True)

        self._run = backend.captured(work)
        self._kept = work  # a CUDA graph does not keep alive the tensors that it uses
        self._clock = 0
        self.description = f"PyTorch {torch.__version__} on {backend.device}, in {len(parts)} pieces"

    def reset(self) -> None:
        self._clock = 0
        for ring in self._rings:
            ring.zero_()

    def staged(self, buffer: int, inputs: StepInputs) -> Callable[[], Floats]:
        return partial(self._step, buffer, inputs)

    def _step(self, buffer: int, inputs: StepInputs) -> Floats:
        if self._uploads:
            for frame, pixels in self._uploads[buffer]:
                frame.copy_(pixels, non_blocking=True)
        else:
            self._floats[BUFFER] = buffer
        self._floats[:CLOCK], self._floats[CLOCK] = inputs.values, self._clock
        self._clock += 1
        self._run()
        return self._output


def _compiled(options: tuple[str, ...], count: int) -> Callable[..., list[torch.Tensor]]:
    torch._dynamo.config.recompile_limit = 2 * count  # each piece is a compilation of the same function
    tuning = {key: value for option in options for key, value in _TUNING.get(option, {}).items()}
    return torch.compile(run_piece, fullgraph=True, dynamic=False, options=_INDUCTOR | tuning)
