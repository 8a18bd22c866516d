"""Every real layout, from its files to the messages on the bus."""

import json
import math
import subprocess
import sys

import numpy as np
import onnx
import pytest

from modeld.bus.outputs import Messages
from modeld.core.inputs import VehicleState
from modeld.core.synthetic import synthetic_steps
from modeld.core.warp import CameraIntrinsics
from modeld.devtools.standin import LAYOUTS
from modeld.engines.base import LocalExecutor
from modeld.engines.ort.engine import OrtEngine, open_session
from modeld.engines.tinygrad.engine import upload
from modeld.engines.tinygrad.internals import default_device
from modeld.engines.tinygrad.network import OnnxGraph, Sliceable
from modeld.models.contract import Family, Network, NetworkRole, SourceFile
from modeld.models.graph import load_graph
from modeld.models.model_files import ChunkedFile
from modeld.models.reader import read_contract
from modeld.session import RoadSession
from modeld_msgs import decode
from tests.engines.test_agreement import CPU, GPU, assert_agree
from tests.support.data import golden, reference
from tests.support.sessions import driver_message, pair_of

gpu, long, group = pytest.mark.gpu, pytest.mark.long, pytest.mark.xdist_group
ONE_OF_EACH = (
    "supercombo-2023-11",
    "split-2025-03",
    "off-policy",
    "big-merged",
    "stateful-interim",
    "driver",
    "driver-84",
)


def lengths(message, where=""):
    """Of every list. It also requires every number to be finite."""
    if isinstance(message, dict):
        return {path: n for name, value in message.items() for path, n in lengths(value, f"{where}.{name}").items()}
    if isinstance(message, list):
        return {where: len(message)} | {path: n for item in message for path, n in lengths(item, where + "[]").items()}
    assert not isinstance(message, float) or math.isfinite(message) or where.endswith("s[].t[]"), where
    return {}


@pytest.mark.parametrize("name", [name for name in LAYOUTS if not name.startswith("driver")])
def test_a_driving_layout_publishes_complete_messages(engine_for, layout, name):
    contract = read_contract(layout(name))
    assert (contract.family, contract.big) == (LAYOUTS[name].family, name.startswith("big"))
    session = RoadSession(contract, LocalExecutor(engine_for(contract, "onnxruntime")), CameraIntrinsics())
    messages, vehicle = Messages(contract, with_raw=True), VehicleState(calibration=(0, 0, 0), speed_mps=20)
    for number, (narrow, wide, _) in enumerate(synthetic_steps(contract.view, [(96, 60)], 3), 1):
        result = session.step(pair_of(number, narrow, wide), vehicle)
    events = {service: decode(bytes(data)) for service, data in messages.outputs(result, 0, 0.0)}
    seen = {service: getattr(event, service).to_dict() for service, event in events.items()}

    expected = lengths({service: golden("seq_plan")["messages"][0][service] for service in seen})
    meta, presses = len(contract.heads["meta"]), ".modelV2.meta.disengagePredictions."
    expected[presses + "gasPressProbs"] = 6 if meta == 55 else 5
    expected[presses + "brakePressProbs"] = {55: 6, 53: 5, 48: 0}[meta]
    expected[".modelV2.meta.desireState"] = 0 if name == "supercombo-no-desire-state" else 8
    if name == "supercombo-0.9.0":
        expected |= {f".cameraOdometry.roadTransformTrans{part}": 0 for part in ("", "Std")}
    if contract.behaviour.line_times:
        expected |= {f".modelV2.{lines}[].t": 33 for lines in ("laneLines", "roadEdges")}
    if contract.behaviour.temporal_pose:
        expected |= {f".modelV2.temporalPose.{part}": 3 for part in ("trans", "transStd", "rot", "rotStd")}
    assert lengths(seen) == expected
    assert all(event.valid for event in events.values())
    assert seen["modelV2"]["big"] == seen["drivingModelData"]["big"] == contract.big
    assert seen["modelV2"]["rawPredictions"] == result.raw.tobytes()
    assert seen["modelV2"]["action"]["desiredCurvature"] != 0


@pytest.mark.parametrize("name", [name for name in LAYOUTS if name.startswith("driver")])
def test_a_driver_layout_publishes_its_fields(engine_for, layout, name):
    contract = read_contract(layout(name))
    raw = engine_for(contract, "onnxruntime").step(*next(synthetic_steps(contract.view, [(1344, 760)], 1)))
    state = driver_message(contract.heads, raw, frame_id=5)
    fixed = name in ("driver-596", "driver-84")
    assert contract.family is Family.DRIVER_MONITORING
    assert (state.frameId, state.rawPredictions, state.poorVisionProb > 0) == (5, b"", fixed)
    for seat in (state.leftDriverData, state.rightDriverData):
        assert [len(seat.faceOrientationStd), len(seat.facePosition), len(seat.readyProb)] == [3, 2, 4 * fixed]
        assert (seat.faceProb > 0, seat.phoneProb > 0, seat.sleepProb > 0) == (
            True,
            not fixed and name != "driver-595",
            name == "driver",
        )


@pytest.mark.parametrize(
    ("name", "target", "limit"),
    [
        pytest.param(ONE_OF_EACH[0], "jit-cpu", CPU, marks=group(ONE_OF_EACH[0])),
        *(pytest.param(name, "jit-cpu", CPU, marks=[long, group(name)]) for name in ONE_OF_EACH[1:]),
        *(pytest.param(name, "jit-cuda", GPU, marks=gpu) for name in ONE_OF_EACH),
    ],
)
def test_the_jit_agrees_with_onnxruntime(engine_for, layout, name, target, limit):
    contract = read_contract(layout(name))
    assert_agree(engine_for(contract, target), OrtEngine(contract), contract, limit)


@pytest.mark.parametrize("device", ["CPU", pytest.param("CUDA", marks=gpu)])
def test_commas_real_network_gives_the_same_numbers_through_our_loader(device):
    path = reference("data/real/dmonitoring-0.7.5.onnx")
    with ChunkedFile([path]) as file:
        source = SourceFile(path.name, (path,), len(file), file.sha256())
    network, declared = Network(NetworkRole.DRIVER, path, (source,), (), "", 0, {}, {}), onnx.load(path).graph
    name, pixels = declared.input[0].name, np.random.default_rng(0).uniform(-1, 1, (1, 76800)).astype(np.float32)
    (expected,) = open_session(load_graph(network)).run(None, {name: pixels})
    with default_device(device):
        graph = OnnxGraph(load_graph(network), lambda array: upload(array, device), float32=True)
        ours = graph({name: Sliceable.of(upload(pixels, device))})(declared.output[0].name).whole().numpy()
    print(f"largest difference {abs(ours - expected).max():.2g} in outputs of up to {abs(expected).max():.2g}")
    assert expected.std() > 0.1
    np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-4)


_LOAD = """
import re, sys
from pathlib import Path
from modeld.engines.compiling.compiler import Compiler, Variant
from modeld.engines.base import EngineOptions
from modeld.engines.devices import Target
from modeld.engines.factory import warm_up
from modeld.models.reader import read_contract

contract = read_contract(Path(sys.argv[1]))
compiler = Compiler(contract, Target("tinygrad", "CUDA"), EngineOptions(Path(sys.argv[2])))
warm_up(compiler.load(compiler.artifact().file, Variant.HANDWRITTEN), contract.view)
print(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
"""


@gpu
@long
@pytest.mark.timeout(900)
def test_the_big_model_agrees_and_loads_in_little_memory(modeld, standin, home):
    model = standin("big")
    receipt = json.loads(modeld.start("compile", model, "--device", "cuda", "--json").wait(timeout_s=800).output)
    peak = 1024 * int(
        subprocess.run([sys.executable, "-c", _LOAD, model, home], capture_output=True, check=True).stdout
    )
    print(f"worst head {receipt['validation']['error']:.2g}; peak {peak / model.stat().st_size:.2f} of its size")
    assert receipt["variant"] == "hand-written kernels"
    assert receipt["validation"]["error"] < GPU
    assert peak < 1.3 * model.stat().st_size
