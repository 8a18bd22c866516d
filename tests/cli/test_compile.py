"""`modeld compile` and `modeld inspect`."""

import hashlib
import json
import signal

import pytest

from modeld.core.nv12 import Nv12
from modeld.core.synthetic import head_errors, synthetic_steps
from modeld.engines.base import EngineOptions
from modeld.engines.factory import open_engine
from modeld.models.reader import read_contract
from tests.support.echo import image_echo

JIT = ("--engine", "tinygrad", "--device", "cpu")


def files(folder):
    return {path: path.read_bytes() for path in folder.glob("cache/*/*")}, sorted(folder.glob("cache/[!t]*"))


def test_a_build_its_receipt_and_what_cannot_spoil_it(modeld, layout, tmp_path, caplog):
    model = layout("driver")

    def compile_model(*flags, **environment):
        return modeld.start("compile", model, *JIT, *flags, MODELD_HOME=tmp_path, **environment)

    first = compile_model("--chunk", "--max-error", 0.5, "--json", MODELD_CAMERAS="640x480, 320x200,640X480").wait()
    receipt = json.loads(first.output)
    (stored,), (chunk,) = tmp_path.glob("cache/*/receipt.json"), tmp_path.glob("cache/*/*.chunk01of01")
    assert json.loads(stored.read_text()) == receipt
    assert receipt["source_sha256"] == [hashlib.sha256(model.read_bytes()).hexdigest()]
    assert receipt["artifact"]["sha256"] == hashlib.sha256(chunk.read_bytes()).hexdigest()
    assert receipt["cameras"] == [vars(Nv12.padded(640, 480)), vars(Nv12.padded(320, 200))]
    assert (receipt["tinygrad"], receipt["behaviour"], receipt["device"]) == ("0.14.0", "2026-12", "CPU")
    assert 0 < receipt["validation"]["error"] < 1e-4
    assert (receipt["validation"]["limit"], receipt["validation"]["limit_overridden"]) == (0.5, True)

    before = files(tmp_path)
    killed = compile_model(MODELD_CAMERAS="").expect(
        "was tried on 640x480,320x200 and is now wanted for 1928x1208,1344x760"
    )
    killed.expect("compiling").popen.kill()
    killed.wait(-signal.SIGKILL)
    assert "over the limit of 1e-12" in compile_model("--max-error", 1e-12).wait(1).errors[0]
    assert files(tmp_path) == before

    # A size that it was not tried on needs no new build.
    contract = read_contract(model)
    step = next(synthetic_steps(contract.view, [(1000, 700)], 1))
    ours, theirs = (
        open_engine(contract, EngineOptions(tmp_path, name, "cpu")).step(*step)[None] for name in ("tinygrad", "auto")
    )
    assert max(head_errors(ours, theirs, {"all": range(ours.size)}).values()) < 1e-3
    assert "using the cached build" in caplog.text


@pytest.mark.long
def test_a_rebuild_keeps_the_form_and_the_limit(modeld, tmp_path):
    command = "compile", image_echo(tmp_path / "echo.onnx"), *JIT, "--json"
    modeld(*command, "--chunk", "--max-error", 0.5, MODELD_HOME=tmp_path)
    (stored,) = tmp_path.glob("cache/*/receipt.json")
    stored.write_text(stored.read_text().replace('"0.14.0"', '"0.13.0"'))
    again = modeld(*command, MODELD_HOME=tmp_path)
    assert 'tinygrad was "0.13.0" and is now "0.14.0"' in again.warnings[0]
    assert (json.loads(again.output)["chunked"], json.loads(again.output)["validation"]["limit"]) == (True, 0.5)


def test_onnxruntime_builds_nothing_and_says_so(modeld, layout):
    files = sorted(layout("split-2025-09").iterdir())
    assert "nothing was built" in modeld("compile", *files, "--device", "cpu").output
    assert "--chunk is for tinygrad" in modeld.refuses("compile", *files, "--device", "cpu", "--chunk")


def test_a_refusal_comes_before_any_compiling(modeld, layout, tmp_path):
    (tmp_path / "driving_vision.onnx").symlink_to(layout("split-2025-09") / "driving_vision.onnx")
    assert "without its policy" in modeld.refuses("compile", tmp_path, *JIT, MODELD_HOME=tmp_path)
    assert not (tmp_path / "cache").exists()


def test_inspect(modeld, layout):
    folder = layout("split-2025-03")
    text = " ".join(modeld("inspect", folder, "--behaviour", "lateral_smoothing=0.2").output.split())
    for expected in (
        "family split behaviour 0.9.9,lateral_smoothing=0.2 history 101 steps, frame skip 4",
        "prev_desired_curv 1x25x1 float16 curvature at t-97, t-93, ..., t-1",
        "hidden_state 117:629",
        "checkpoint modeld/seed-0",
        hashlib.sha256((folder / "driving_policy.onnx").read_bytes()).hexdigest(),
    ):
        assert expected in text
    assert [net["role"] for net in json.loads(modeld("inspect", folder, "--json").output)["networks"]] == [
        "vision",
        "policy",
    ]
