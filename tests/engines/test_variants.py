"""A model that overflows in float16 is built in a slower way, and not refused."""

import shutil
from contextlib import closing

import numpy as np
import pytest

from modeld.core.synthetic import head_errors
from modeld.engines.base import EngineOptions
from modeld.engines.compiling import compiler
from modeld.engines.compiling.compiler import Compiler, Variant
from modeld.engines.compiling.validation import BrokenModel, trial_run
from modeld.engines.cuda.driver import CudaError, KernelFault
from modeld.engines.cuda.kernels.rules import FusedTrace
from modeld.engines.devices import Target
from modeld.engines.factory import open_engine
from modeld.engines.ort.engine import OrtEngine, RangeFinder
from modeld.engines.tinygrad import arguments, step
from modeld.engines.tinygrad.arguments import Precision
from modeld.engines.tinygrad.search import TuningResults
from modeld.models.families import TensorSpec
from modeld.models.reader import read_contract
from modeld.util.errors import DeviceError, ModeldError, NotPresent
from modeld.util.process import ChildCrashed, ChildDied
from tests.support.cuda_on_cpu import emulated_engine
from tests.support.echo import echo_model

CAMERAS = ((64, 40),)


def overflowing(path, fault):
    """Four linear layers on the image. `fault` says what leaves float16's range."""
    inputs = {"new_img": TensorSpec((2, 6, 2, 2), "uint8"), "state_sum": TensorSpec((1, 16), "float16")}

    def heads(b):
        x = b.linear(b.reshape(b.cast("new_img", "float16"), 1, -1), 48, 16)
        large = b.linear(x, 16, 16, gain=2000 if fault in ("layer", "state") else 1)
        if fault == "model":
            large = b.op("Sqrt", large)
        b.op("Identity", large if fault == "state" else x, output="next_state_sum")
        small = b.linear(b.op("Add", large, "state_sum"), 16, 16, gain=2**-8 if fault == "rounding" else 2**-12)
        if fault == "rounding":  # far from the limit, but float16 rounds to a quarter there
            offset = b.constant(np.full(16, 256))
            small = b.op("Sub", b.op("MatMul", b.op("Add", small, offset), b.constant(np.eye(16))), offset)
        return {"last": (b.cast(b.linear(small, 16, 8), "float32"), 8)}

    return read_contract(echo_model(path, inputs, heads, extra_outputs={"next_state_sum": inputs["state_sum"]}))


def worst_error(engine, contract):
    ours, theirs = (trial_run(each, contract, CAMERAS).outputs for each in (engine, OrtEngine(contract)))
    return head_errors(ours, theirs, contract.heads)["last"]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def options(request, tmp_path, monkeypatch):
    """The CPU is made to compute in float16 as a GPU does, so its builds stay in this process."""
    if request.param == "cpu":
        for module in (arguments, step, compiler):
            monkeypatch.setattr(module, "is_float32", lambda _, precision=arguments.AS_STORED: precision.everywhere)
        monkeypatch.setattr(compiler, "call", lambda _, function, **options: function())
    return EngineOptions(tmp_path, "tinygrad", request.param, cameras=CAMERAS)


def receipt_of(contract, options):
    _, receipt, file = Compiler(contract, Target("tinygrad", options.device.upper()), options).artifact(exactly=True)
    file.close()
    return receipt


@pytest.mark.parametrize(("fault", "variant"), [("layer", Variant.MIXED), ("state", Variant.FLOAT32)])
def test_the_fastest_variant_that_passes_serves(options, tmp_path, caplog, fault, variant):
    contract = overflowing(tmp_path / "model.onnx", fault)
    receipt, on_gpu = receipt_of(contract, options), options.device == "cuda"
    faster = list(Variant)[not on_gpu : list(Variant).index(variant)]
    assert (receipt["variant"], [entry["variant"] for entry in receipt["rejected"]]) == (variant, faster)
    assert all("non-finite" in entry["reason"] for entry in receipt["rejected"])
    if variant is Variant.MIXED:
        assert [name.partition("_")[0] for name in receipt["float32_values"]] == ["add", "gemm"]
        assert receipt["kernels"]["fused"] == on_gpu

    caplog.clear()
    with closing(open_engine(contract, options)) as engine:
        assert worst_error(engine, contract) < 5e-3
        assert engine.description.endswith(f"with {variant}")
    assert "compiling" not in " ".join(caplog.messages)
    assert "not using general kernels: it gives a non-finite output" in caplog.text
    assert f"using {variant}, the fastest" in caplog.text


@pytest.mark.long
def test_a_wider_limit_brings_back_the_faster_variant(options, tmp_path):
    contract = overflowing(tmp_path / "model.onnx", "rounding")
    options = EngineOptions(**vars(options) | {"kernels": "general"})
    receipt = receipt_of(contract, options)
    general, mixed = receipt["rejected"]
    assert (receipt["variant"], mixed["reason"]) == (Variant.FLOAT32, "it has no value near float16's limit")
    wider = EngineOptions(**vars(options) | {"max_error": 2 * general["error"]})
    assert receipt_of(contract, wider)["variant"] == Variant.GENERAL


def test_nothing_is_built_if_the_reference_fails(options, tmp_path, caplog):
    with pytest.raises(BrokenModel, match="non-finite output on onnxruntime"):
        receipt_of(overflowing(tmp_path / "model.onnx", "model"), options)
    assert "slower one" not in caplog.text


@pytest.mark.skipif(not shutil.which("g++"), reason="it needs g++")
def test_hand_written_kernels_stay_around_the_large_values(tmp_path):
    contract = overflowing(tmp_path / "model.onnx", "layer")
    trial_run(finder := RangeFinder(contract), contract, CAMERAS)
    trace = FusedTrace(contract, "CUDA", Precision(values=finder.large_values))
    assert sum(trace.handwritten(call) is not None for call in trace.graphs["step"]) == 2
    assert worst_error(emulated_engine(contract, trace, TuningResults(tmp_path, "CUDA-sm_90")), contract) < 5e-3


@pytest.mark.parametrize(
    ("fault", "raised"),
    [
        (CudaError("out of memory"), DeviceError),
        (MemoryError(), DeviceError),
        (RuntimeError("CUDA Error 2, out of memory"), DeviceError),
        (ChildDied("the compiler was killed by SIGKILL"), ChildDied),
        (OSError(28, "No space left on device"), OSError),
        (NotPresent("device CUDA:0 is not available"), NotPresent),
        (KernelFault("an illegal address"), None),
        (ChildCrashed("the compiler failed with KeyError"), None),
    ],
    ids=repr,
)
def test_only_a_fault_of_the_build_leads_to_a_slower_variant(standin, tmp_path, monkeypatch, fault, raised):
    tried = []

    def fail(self, descriptor, variant):
        tried.append(variant)
        raise fault if variant is Variant.HANDWRITTEN else ModeldError("the slower variant was tried")

    monkeypatch.setattr(compiler, "call", lambda _, function, **options: function())
    monkeypatch.setattr(Compiler, "_variants", lambda _: list(Variant))
    monkeypatch.setattr(Compiler, "_compile", fail)
    with pytest.raises(raised or ModeldError):
        receipt_of(read_contract(standin()), EngineOptions(tmp_path, device="cpu"))
    assert tried == list(Variant)[: 1 if raised else 2]
    assert not list(tmp_path.rglob("receipt.json"))
