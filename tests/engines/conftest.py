import contextlib

import pytest

from modeld.engines.base import EngineOptions
from modeld.engines.factory import open_engine
from modeld.engines.tinygrad.engine import TinygradEngine, capture
from modeld.models.contract import Contract
from modeld.models.reader import read_contract
from tests.support.frames import SMALL_CAMERAS

TARGETS = {"onnxruntime": ("onnxruntime", "cpu"), "jit-cpu": ("tinygrad", "cpu"), "jit-cuda": ("tinygrad", "cuda")}


@pytest.fixture(params=["onnxruntime", "jit-cpu", pytest.param("jit-cuda", marks=pytest.mark.gpu)])
def target(request):
    return request.param


@pytest.fixture
def engine_for(home, long):
    with contextlib.ExitStack() as stack:

        def make(model, target, *, built=True, **options):
            """Unless `built` or `--long`, the CPU's JIT is captured in this process, which takes a quarter as long."""
            contract = model if isinstance(model, Contract) else read_contract(model)
            if target == "jit-cpu" and not (built or long):
                return TinygradEngine(contract, "CPU", capture(contract, "CPU", lambda kernel: kernel.ast)[0])
            options = ({} if long or target == "jit-cuda" else {"cameras": SMALL_CAMERAS}) | options
            engine = open_engine(contract, EngineOptions(home, *TARGETS[target], **options))
            return stack.enter_context(contextlib.closing(engine))

        yield make
