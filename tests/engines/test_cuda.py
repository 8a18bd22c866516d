import mmap
from types import SimpleNamespace

import numpy as np
import pytest

from modeld.core.nv12 import Image
from modeld.engines.base import EngineOptions
from modeld.engines.cuda import driver
from modeld.engines.cuda.engine import dependencies
from modeld.engines.cuda.kernels.rules import FusedTrace
from modeld.engines.devices import choose_target
from modeld.engines.tinygrad.search import TuningResults
from modeld.engines.tinygrad.step import Trace
from modeld.models.reader import read_contract
from modeld.util.errors import ModeldError
from tests.support.frames import steps


def test_a_kernel_waits_only_for_what_it_must():
    accesses = [("ax", "a"), ("ab", "b"), ("ac", "c"), ("abcd", "d"), ("xy", "x"), ("z", "z")]
    assert dependencies((set(used), set(written)) for used, written in accesses) == [[], [0], [0], [2, 1], [0], []]


@pytest.mark.parametrize(
    ("kind", "stateful", "tracing"),
    [
        ("small", True, FusedTrace),
        ("small", True, Trace),
        *(pytest.param("small", False, tracing, marks=pytest.mark.long) for tracing in (FusedTrace, Trace)),
        *(pytest.param("big", stateful, FusedTrace, marks=pytest.mark.long) for stateful in (True, False)),
    ],
)
def test_the_shipped_results_cover_the_real_architecture(standin, tmp_path, kind, stateful, tracing):
    tuned, trace = (
        TuningResults(tmp_path, "CUDA-sm_90"),
        tracing(read_contract(standin(kind, stateful=stateful)), "CUDA"),
    )
    assert len(trace.searchable) > 50
    assert [key for key in trace.searchable if key not in tuned] == [], "see docs/kernels.md on searching again"


def in_shared_memory(image):
    pixels = np.frombuffer(mmap.mmap(-1, image.pixels.size), np.uint8)
    pixels[:] = image.pixels
    return Image(pixels, image.layout)


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["registered", "switched off", "refused"])
def test_frames_are_read_in_place_or_copied(engine_for, standin, monkeypatch, caplog, way):
    given = [(in_shared_memory(narrow), in_shared_memory(wide), inputs) for narrow, wide, inputs in steps(6)]
    buffers = [image.pixels for step in given for image in step[:2]]
    unattached = engine_for(standin(), "jit-cuda")
    expected = [unattached.step(*step).copy() for step in given]

    engine, uploads, upload = engine_for(standin(), "jit-cuda", zero_copy=way != "switched off"), [], driver.Gpu.upload
    # The driver really refuses memory that is already registered.
    engine.attach([buffers[0], buffers[0][:], *buffers[1:]] if way == "refused" else buffers)
    monkeypatch.setattr(driver.Gpu, "upload", lambda *arguments: (uploads.append(1), upload(*arguments)))
    np.testing.assert_array_equal([engine.step(*step).copy() for step in given], expected)
    assert len(uploads) == {"registered": 0, "switched off": 12, "refused": 11}[way]
    assert ("frames will be copied" in caplog.text) == (way == "refused")


@pytest.mark.gpu
def test_a_gpu_without_results_names_the_command(engine_for, standin, caplog):
    engine_for(standin(), "jit-cuda")
    assert f"modeld compile --tune --device cuda {standin()}" in caplog.text


@pytest.mark.parametrize(("status", "absent"), [(100, True), (803, False), (999, False)])
def test_a_broken_gpu_is_not_taken_for_none(monkeypatch, tmp_path, status, absent):
    monkeypatch.setattr(
        driver, "_library", lambda: SimpleNamespace(cuInit=lambda _: status, cuGetErrorString=lambda *_: 0)
    )
    with pytest.raises(ModeldError, match=str(status)) as refusal:
        driver.Gpu(0)
    assert refusal.value.exit_code == (2 if absent else 1)  # systemd restarts only after a 1
    if absent:
        assert choose_target(EngineOptions(tmp_path)).device != "CUDA"
    else:
        with pytest.raises(ModeldError, match="the GPU does not work"):
            choose_target(EngineOptions(tmp_path))
