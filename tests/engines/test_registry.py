import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from modeld.engines import registry
from modeld.engines.base import EngineOptions
from modeld.engines.devices import Target, preferred_target
from modeld.settings import load_settings
from modeld.util.errors import InputError
from tests.cli.test_replay import messages
from tests.support.recordings import write_video


@pytest.fixture
def with_zeros(monkeypatch):
    monkeypatch.setattr(registry, "MODULES", [*registry.MODULES, "tests.engines.zeros_engine"])


def test_a_new_engine_is_one_file_and_one_line(modeld, standin, tmp_path):
    """In a copy of the package."""
    engines = shutil.copytree(Path(registry.__file__).parents[1], tmp_path / "copy" / "modeld") / "engines"
    shutil.copy(Path(__file__).with_name("zeros_engine.py"), engines / "zeros.py")
    listing = engines / "registry.py"
    listing.write_text(listing.read_text().replace("\n]\n", '\n    "modeld.engines.zeros",\n]\n'))
    path = f"{tmp_path / 'copy'}:{os.environ.get('PYTHONPATH', '')}"
    write_video(video := tmp_path / "drive.mp4", range(4))
    modeld("replay", video, "--model", standin(), "--engine", "zeros", "--out", tmp_path / "out", PYTHONPATH=path)
    (log,) = (tmp_path / "out").rglob("rlog.zst")
    assert [set(event.modelV2.position.x) for event in messages(log.parent, "modelV2")] == [{0}] * 4


def test_the_setting_accepts_what_is_registered(request):
    with pytest.raises(InputError, match="cannot be 'zeros'"):
        load_settings({"engine": "zeros"}, {})
    request.getfixturevalue("with_zeros")
    assert load_settings({"engine": "Zeros"}, {}).engine == "zeros"


def test_an_engine_gets_only_the_devices_that_it_declares(with_zeros, tmp_path):
    assert preferred_target(EngineOptions(tmp_path, "zeros")) == Target("zeros", "CPU")
    assert preferred_target(EngineOptions(tmp_path, device="cpu")) == Target("onnxruntime", "CPU")
    assert preferred_target(EngineOptions(tmp_path, device="cuda:1")) == Target("tinygrad", "CUDA:1")
    with pytest.raises(InputError, match="the zeros engine runs only on the CPU; use --engine tinygrad for cuda"):
        preferred_target(EngineOptions(tmp_path, "zeros", "cuda"))


def test_listing_the_engines_imports_no_library():
    script = "import sys, modeld.engines.registry as r; r.engines(); print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "modeld.engines.ort" in imported
    assert not {"numpy", "onnx", "onnxruntime", "tinygrad"} & set(imported)
