"""Compiles a step, for one drive or a batch, and captures it with the copies of its small inputs and its output."""

import os
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from modeld.core.inputs import StepInputs
from modeld.core.nv12 import Nv12
from modeld.engines.devices import choose_target
from modeld.models.contract import Contract
from modeld.settings import Settings
from modeld.util.errors import ModeldError
from tools.peers.pytorch.batching import batched
from tools.peers.pytorch.branches import Piece, pieces, run_piece
from tools.peers.pytorch.cpu import Cpu
from tools.peers.pytorch.cuda import Cuda
from tools.peers.pytorch.step import FLOATS, build_step

_INDUCTOR = {"assert_indirect_indexing": False, "unroll_reductions_threshold": 10}  # a 3x3 window is unrolled
_NEVER_PICKLED = {"compile_threads": 1, "bundle_triton_into_fx_graph_cache": False}
"""A kernel that comes from a compiling process or a cached graph forgets that it was tuned, and is tuned again."""
_TUNING = {
    "gemm-autotune": {"max_autotune_gemm": True},
    "max-autotune": {"max_autotune": True, "coordinate_descent_tuning": True} | _NEVER_PICKLED,
}


def open_backend(settings: Settings) -> Cpu | Cuda:
    target = choose_target(settings.engine_options)
    if target.cuda_ordinal is None and target.device != "CPU":
        raise ModeldError(f"the PyTorch peer runs on CUDA and the CPU, not on {target.device}")
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(settings.home / "cache" / "pytorch"))
    torch.set_grad_enabled(False)
    return Cpu() if target.cuda_ordinal is None else Cuda(target.cuda_ordinal)


class Runner:
    """Write `floats`, call `run`, and read `output`."""

    def __init__(
        self, contract: Contract, backend: Cpu | Cuda, frames: Tensor, layout: Nv12, options: Sequence[str]
    ) -> None:
        """`frames` is (cameras, buffers, bytes). In a batch, it, `floats` and `output` have a row for each drive."""
        batch, first = frames.shape[:-3], (0,) * (frames.ndim - 3)
        host_floats, host_output = backend.host(*batch, FLOATS), backend.host(*batch, contract.output_size)
        self.floats, self.output = host_floats.numpy(), host_output.numpy()
        self.floats[..., StepInputs.WARPS] = torch.eye(3).flatten().repeat(2).numpy()
        floats = torch.zeros(*batch, FLOATS, device=backend.device)
        step = build_step(contract, frames[first], layout, floats[first], backend.half, cudnn="cudnn" in options)
        parts, program = pieces(step, serial="serial" in options), step.program
        rings = [program.calls[name].inputs[0] for name in step.pushes]
        values = {name: (ring := program.variables[name]).new_zeros(*batch, *ring.shape) for name in rings}
        self._rings = list(values.values())
        values |= dict(zip(program.calls[step.warped].inputs, (frames, floats), strict=True))
        wanted = program.constants.keys() & {name for piece in parts for name in piece.inputs}
        values |= {name: program.constants[name].to(backend.device) for name in wanted}
        if batch:
            parts = [piece._replace(calls=tuple(batched(call, program) for call in piece.calls)) for piece in parts]
        function = run_piece if "eager" in options else _compiled(options, len(parts))

        def run(piece: Piece) -> None:
            values.update(zip(piece.outputs, function(piece, *(values[name] for name in piece.inputs)), strict=True))

        def work() -> None:
            floats.copy_(host_floats, non_blocking=True)
            backend.side_by_side(parts, run)
            host_output.copy_(values[step.output], non_blocking=True)

        self.run = backend.captured(work)
        self._kept = work  # a CUDA graph does not keep alive the tensors that it uses
        self.description = f"PyTorch {torch.__version__} on {backend.device}, in {len(parts)} pieces"

    def clear_history(self) -> None:
        for ring in self._rings:
            ring.zero_()


def _compiled(options: Sequence[str], count: int) -> Callable[..., list[Tensor]]:
    torch._dynamo.config.recompile_limit = 2 * count  # each piece is a compilation of the same function
    tuning = {key: value for option in options for key, value in _TUNING.get(option, {}).items()}
    return torch.compile(run_piece, fullgraph=True, dynamic=False, options=_INDUCTOR | tuning)
