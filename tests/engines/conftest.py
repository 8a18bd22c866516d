import contextlib

import pytest

from modeld.engines.base import EngineOptions
from modeld.engines.factory import open_engine
from modeld.models.contract import Contract
from modeld.models.reader import read_contract

TARGETS = {"onnxruntime": ("onnxruntime", "cpu"), "jit-cpu": ("tinygrad", "cpu"), "jit-cuda": ("tinygrad", "cuda")}


@pytest.fixture(params=["onnxruntime", "jit-cpu", pytest.param("jit-cuda", marks=pytest.mark.gpu)])
def target(request):
    return request.param


@pytest.fixture
def engine_for(home):
    with contextlib.ExitStack() as stack:

        def make(model, target, **options):
            contract = model if isinstance(model, Contract) else read_contract(model)
            engine = open_engine(contract, EngineOptions(home, *TARGETS[target], **options))
            return stack.enter_context(contextlib.closing(engine))

        yield make
