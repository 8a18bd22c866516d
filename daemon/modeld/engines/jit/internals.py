"""Every use of tinygrad's private API. Its version is pinned exactly, and this is the file to read on upgrading."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from tinygrad import Context, Device, Tensor, UOp, codegen, dtypes
from tinygrad.codegen.opt import KernelOptError, Opt, OptOps, postrange
from tinygrad.device import Buffer, TinyELF
from tinygrad.engine.jit import _TinyJit
from tinygrad.helpers import DEV, Target
from tinygrad.renderer import Renderer
from tinygrad.renderer.cstyle import CUDARenderer
from tinygrad.uop.ops import AxisType, KernelInfo, Ops

from modeld.core.arrays import Bytes
from modeld.engines.jit.search import Space
from modeld.engines.jit.winners import Opts

with Context(DEV="PYTHON"):  # the import makes a tensor, which would otherwise probe every device
    from tinygrad.nn import onnx as tiny_onnx

_FIXED_PREFIX = "modeld_"
_PADDED_TENSOR_CORES = (-1, 2, 1)  # any core, padding allowed, really used


def default_device(device: str) -> Context:
    """Keeps tinygrad from probing for a default. The user's DEV stays, since it may also choose a compiler."""
    kind = device.partition(":")[0]
    return Context() if DEV.device == kind else Context(DEV=kind)


def onnx_operator(name: str, opset: int) -> Callable[..., Any]:
    if (found := tiny_onnx.onnx_ops.get(name)) is None:
        raise NotImplementedError("it has no such operator")
    if isinstance(found, dict):
        return found[max((key for key in found if key.version <= opset), key=lambda key: key.version)]
    return found


def wants_python(operator: str, position: int, value: NDArray[Any]) -> bool:
    """Whether the operator takes this constant input as Python numbers, not as a tensor."""
    if (operator, position) == ("Gather", 1):
        return value.ndim <= 1
    return position in tiny_onnx.required_input_python_consts.get(operator, ())


def stock_runner(path: str, constants: Mapping[str, NDArray[Any]]) -> Callable[[dict[str, Tensor]], dict[str, Tensor]]:
    """tinygrad's own ONNX runner, told the small integers that it would otherwise need a C compiler to read."""
    runner = tiny_onnx.OnnxRunner(path)
    runner._python_const_cache |= {name: x.tolist() for name, x in constants.items() if x.dtype.kind == "i"}
    return runner


def fixed_kernel(name: str, body: UOp) -> UOp:
    """A kernel that is not searched, because its speed depends on memory that a search does not have."""
    return cast(UOp, body.sink(arg=KernelInfo(name=_FIXED_PREFIX + name)))


@dataclass(frozen=True)
class Kernel:
    ast: UOp

    @property
    def key(self) -> str:
        return str(self.ast.key.hex()[:20])

    @property
    def searchable(self) -> bool:
        return not self.ast.arg.name.startswith(_FIXED_PREFIX)

    def with_opts(self, opts: Opts | None) -> UOp:
        if opts is None:
            return self.ast
        native = [Opt(OptOps[name], axis, _PADDED_TENSOR_CORES if name == "TC" else arg) for name, axis, arg in opts]
        return self.ast.replace(arg=replace(self.ast.arg, opts_to_apply=tuple(native)))


@dataclass(frozen=True)
class View:
    """Part of a buffer."""

    buffer: int
    """Its identity, the same as `buffer_id` of the tensor that owns it."""
    buffer_bytes: int
    offset: int
    size: int
    dtype: str


@dataclass(frozen=True)
class Call:
    kernel: Kernel
    arguments: tuple[View, ...]
    keep_alive: UOp
    """Identities are addresses of Python objects."""


def buffer_id(tensor: Tensor) -> int:
    return id(_memory(tensor))


def _buffer(uop: UOp) -> Buffer:
    return cast(Buffer, uop.buffer)  # never one that spans several devices


def _memory(tensor: Tensor) -> Buffer:
    return _buffer(tensor.uop.base).base


def schedule(tensors: Sequence[Tensor]) -> list[Call]:
    """The kernels that a TinyJit would capture from realising the tensors, without touching the device."""

    def view(uop: UOp) -> View:
        buffer = _buffer(uop)
        return View(id(buffer.base), buffer.base.nbytes, buffer.offset, buffer.size, np.dtype(buffer.dtype.fmt).name)

    # Reused scratch memory would chain kernels that could run side by side.
    with Context(NO_MEMORY_PLANNER=1):
        linear = Tensor.schedule_linear(*tensors)
    return [Call(Kernel(call.src[0]), tuple(map(view, call.src[1:])), call) for call in linear.src]


class TunedJit(_TinyJit[None]):
    """A TinyJit that captures on its first call, and compiles each kernel with the optimisations chosen for it."""

    def __init__(self, function: Callable[..., None], choose: Callable[[Kernel], Opts | None]) -> None:
        super().__init__(function)
        self.cnt, self._choose = 1, choose

    def add_linear(self, linear: UOp, var_vals: dict[str, int]) -> None:
        def tuned(call: UOp) -> UOp:
            if call.src[0].op is not Ops.SINK:
                return call
            kernel = Kernel(call.src[0])
            return call.replace(src=(kernel.with_opts(self._choose(kernel)), *call.src[1:]))

        super().add_linear(linear.replace(src=tuple(map(tuned, linear.src))), var_vals)

    def __reduce__(self) -> tuple[Any, ...]:
        return _TinyJit, (None, self.captured)


@dataclass(frozen=True)
class Binary:
    """A compiled kernel. `arguments` and `written` are positions among its call's arguments."""

    name: str
    code: bytes
    grid: tuple[int, ...]
    block: tuple[int, ...]
    arguments: tuple[int, ...]
    written: tuple[int, ...]
    elf: TinyELF


@dataclass(frozen=True)
class Compiler:
    """Can be sent to another process. For CUDA it needs NVRTC but no GPU, and gives machine code in place of PTX."""

    renderer_type: type[Renderer]
    target: Target

    @classmethod
    def for_cuda(cls, arch: str) -> "Compiler":
        return cls(CUDARenderer, Target(device="NV", arch=arch))

    @classmethod
    def for_device(cls, device: str) -> "Compiler":
        renderer = Device[device].renderer
        return cls(type(renderer), renderer.target)

    def check(self, source: str) -> None:
        _renderer(self).compiler.compile(source)

    def compile(self, kernel: Kernel, opts: Opts | None) -> Binary:
        program = codegen.do_to_program(kernel.with_opts(opts), _renderer(self))
        info, elf = program.arg, program.to_elf()
        grid, block = tuple(map(int, info.global_size)), info.local_size or (1, 1, 1)
        return Binary(elf.name, elf.lib, grid, block, info.globals, info.outs, elf)

    def spaces(self, kernel: Kernel) -> list[Space]:
        """Without tensor cores, and with them on each choice of axes that takes them."""
        renderer, spaces = _renderer(self), []
        for axis in (None, 0, 1, 2):
            scheduler = postrange.Scheduler(_before_opts(kernel.ast), renderer)
            scheduler.convert_loop_to_global()
            try:
                if axis is not None:
                    scheduler.apply_opt(Opt(OptOps.TC, axis, _PADDED_TENSOR_CORES))
            except KernelOptError:
                continue

            def sizes(axes: Iterable[int], shape: list[int] = scheduler.full_shape) -> tuple[int, ...]:
                return tuple(int(shape[axis]) for axis in axes)

            outputs = scheduler.axes_of(AxisType.GLOBAL if renderer.has_local else AxisType.WEAK)
            spaces.append(Space(sizes(outputs), sizes(scheduler.axes_of(AxisType.REDUCE)), axis, renderer.has_local))
        return spaces


@functools.cache
def _renderer(compiler: Compiler) -> Renderer:
    with Context(CCACHE=0):  # a search would fill tinygrad's disk cache with losers
        return compiler.renderer_type(compiler.target)


def _before_opts(ast: UOp) -> UOp:
    """The kernel as `full_rewrite_to_sink` has it when it applies optimisations."""
    c, rewrite = codegen, cast(Any, codegen.graph_rewrite)
    ast = rewrite(rewrite(ast, c.multi_pm), c.pm_mops, bottom_up=True)
    ast = rewrite(rewrite(ast, c.pm_load_collapse), c.pm_split_ranges + c.pm_flatten_range, ctx={})
    ast = rewrite(ast, c.sym + c.pm_flatten_range)
    return cast(UOp, rewrite(ast, c.pm_flatten_range + c.pm_simplify_ranges, ctx={}))


def device_arch(device: str) -> str:
    return Device[device].renderer.target.arch


def time_binary(device: str, binary: Binary, tensors: Sequence[Tensor]) -> float:
    """Runs the kernel on the tensors of its call, and returns the seconds that it took."""
    program = Device[device].runtime(binary.elf)
    buffers = [_memory(tensors[position]).ensure_allocated()._buf for position in binary.arguments]
    run: Any = program
    values = [None] * (len(binary.elf.signature) - len(buffers))  # a CPU kernel's thread number
    return float(run(*buffers, global_size=binary.grid, local_size=binary.block, vals=values, wait=True))


def allocated(tensor: Tensor) -> Tensor:
    """A JIT only takes a tensor as an argument once it has memory."""
    _memory(tensor).ensure_allocated()
    return tensor


def write(tensor: Tensor, data: Bytes, offset: int = 0) -> None:
    """Copies into a tensor's memory. `Tensor.assign` would schedule and compile a kernel for each size of frame."""
    source = Buffer("PYTHON", data.size, dtypes.uint8, opaque=data.data)
    _memory(tensor).view(data.size, dtypes.uint8, offset).ensure_allocated().copy_from(source)
