"""What nine versions of openpilot fed their networks and published, against the whole of `modeld replay`."""

import json
import math
import re

import av
import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from modeld.cli.app import app_for
from modeld.devtools.standin.builder import Builder
from modeld.models.declaration import encode_slices
from modeld.models.families import TensorSpec
from modeld.models.reader import read_contract
from modeld.recordings.base import Diagnostics
from modeld.recordings.initial_state import initial_events
from modeld.recordings.logs import read_log
from modeld_msgs import decode, encode, service_of
from tests.support.data import GOLDEN, assert_matches, golden
from tests.support.recordings import RPY, write_log

RELEASES = {name: name for name in ("0.9.7", "0.9.8", "0.9.9", "0.10.0", "0.10.1", "0.11.0", "0.11.1")}
RELEASES |= {"space-lab-2025-07": "0.10.0", "op-model16-deep": "0.11.1"}
OLD_NAMES = {"0.9.7": "0.9", "0.9.9": "2025-03", "0.10.1": "2025-07", "op-model16-deep": "2026-01"}
STEPS, FIRST_LUMA = 160, 40
CAR = ("vEgo", "steeringTorque")
CAR_FLAGS = ("leftBlinker", "rightBlinker", "leftBlindspot", "rightBlindspot", "steeringPressed")


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    """Each picture is one grey, which tells the network the step."""
    path = tmp_path_factory.mktemp("video") / "grey.hevc"
    with av.open(str(path), "w", format="hevc") as output:
        options = {"preset": "ultrafast", "x265-params": "log-level=none:bframes=0:lossless=1"}
        stream = output.add_stream("libx265", 20, options, width=96, height=64)
        for step in range(STEPS):
            pixels = np.full((96, 96), FIRST_LUMA + step, np.uint8)
            output.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="yuv420p")))
        output.mux(stream.encode(None))
    return path


def write_network(path, network, raw):
    """It gives the step's row of `raw`, then its small inputs. Returns where each of those is in its output."""
    b, shapes = Builder(0), network["input_shapes"]
    ports = {name: TensorSpec(tuple(shape), "uint8" if "img" in name else "float32") for name, shape in shapes.items()}
    if image := next((name for name in ("img", "input_imgs") if name in shapes), None):
        luma = b.cast(b.select(b.select(b.select(image, 1, 6), 1, 0), 1, 0), "float32")
        step = b.op("Sub", luma, b.constant(FIRST_LUMA, "float32"))
    else:
        stamp = b.select(b.select("features_buffer", 1, -1), 1, 0)
        step = b.op("Sub", b.op("Mul", stamp, b.constant(256, "float32")), b.constant(1, "float32"))
    row = b.op("Clip", b.cast(step, "int64"), b.constant(0, "int64"), b.constant(STEPS - 1, "int64"))
    parts, size, echoes = [b.cast(b.op("Gather", b.constant(raw), row), "float32")], raw.shape[1], {}
    for name, shape in shapes.items():
        if "img" not in name:
            value, length = (b.select(name, 2, 0), shape[1]) if name == "features_buffer" else (name, math.prod(shape))
            parts.append(b.reshape(value, 1, length))
            echoes[name] = range(size, size := size + length)
    b.op("Concat", *parts, axis=1, output="outputs")
    heads = {name: range(raw.shape[1])[slice(*at)] for name, at in network["output_slices"].items()}
    table = encode_slices({name: slice(at.start, at.stop) for name, at in heads.items()})
    onnx.save(b.model(ports, {"outputs": TensorSpec((1, size), "float32")}, {"output_slices": table}), path)
    return size, echoes


def write_model(folder, networks, raw):
    """Returns each input's name and place in `rawPredictions`."""
    folder.mkdir()
    columns = np.split(raw, np.cumsum([network["output_length"] for network in networks])[:-1], axis=1)
    written = {n["file"]: write_network(folder / n["file"], n, own) for n, own in zip(networks, columns, strict=True)}
    echoes, offset = [], 0
    for file in sorted(written, key=lambda file: ("vision" not in file, "off_policy" not in file)):  # as they run
        size, own = written[file]
        echoes += [(name, slice(at.start + offset, at.stop + offset)) for name, at in own.items()]
        offset += size
    return echoes


def events(vectors, steps):
    given = vectors["inputs"]
    start_ns = given["timestampEof"][0] - 30_000_000
    yield encode("initData", {"deviceType": "tizi"}, time_ns=start_ns)
    delays = {name: vectors[name] for name in ("steerActuatorDelay", "longitudinalActuatorDelay")}
    yield encode("carParams", delays, time_ns=start_ns)
    for step in range(steps):
        now = {name: values[step] for name, values in given.items()}
        heard = {
            "carState": {name: now[name] for name in CAR} | {name: bool(now[name]) for name in CAR_FLAGS},
            "carControl": {"latActive": bool(now["latActive"])},
            "liveDelay": {"lateralDelay": now["lateralDelay"]},
            "driverMonitoringState": {"isRHD": bool(now["isRHD"])},
            "roadCameraState": {"frameId": now["cameraStateFrameId"], "sensor": "ox03c10"},
        } | ({"liveCalibration": {"rpyCalib": list(RPY)}} if now["calibrated"] else {})
        eof_ns = now["timestampEof"]
        for service, fields in heard.items():
            yield encode(service, fields, time_ns=eof_ns - 1_000_000)
        stamp = {"timestampSof": eof_ns - 15_000_000, "timestampEof": eof_ns, "segmentId": step}
        for camera, key in (("road", "frameId"), ("wideRoad", "frameIdExtra"), ("driver", "frameId")):
            yield encode(f"{camera}EncodeIdx", stamp | {"frameId": now[key]}, time_ns=eof_ns + 10_000_000)


@pytest.fixture
def replay(video, tmp_path):
    """Returns each service's messages, by frame id."""

    def run(vectors, *flags):
        (segment := tmp_path / "drive--0").mkdir()
        for camera in "fed":
            (segment / f"{camera}camera.hevc").symlink_to(video)
        write_log(segment / "rlog.zst", events(vectors, STEPS))
        arguments = ["replay", segment, "--device", "cpu", "--out", tmp_path / "out", "--json", *flags]
        done = CliRunner().invoke(
            app_for(["replay"]), list(map(str, arguments)), env={"MODELD_RAW_PREDICTIONS": "true"}
        )
        assert done.exit_code == 0, done.exception
        assert not re.search("behaviour|delay|side of the road", str(json.loads(done.stdout)["assumptions"]))
        messages = {name: {} for name in ("modelV2", "drivingModelData", "cameraOdometry", "driverStateV2")}
        for event in map(decode, read_log(tmp_path / "out" / segment.name / "rlog.zst", Diagnostics())):
            if (service := service_of(event)) in messages:
                message = getattr(event, service).to_dict() | {"valid": event.valid}
                messages[service][message["frameId"]] = message
        return messages

    return run


@pytest.mark.parametrize(
    ("release", "behaviour"),
    [*RELEASES.items(), *(pytest.param(*pair, marks=pytest.mark.long) for pair in OLD_NAMES.items())],
)
def test_a_replay_agrees_with_the_release(replay, tmp_path, monkeypatch, release, behaviour):
    # The vectors are of a live start: no calibration for three steps. A replay moves the log's first calibration to
    # the start, as openpilot's model_replay.py does. With that one message left in place, both get the same inputs.
    def without_early_calibration(*arguments, **keywords):
        return [event for event in initial_events(*arguments, **keywords) if event.service != "liveCalibration"]

    monkeypatch.setattr("modeld.recordings.route.initial_events", without_early_calibration)
    vectors, arrays = golden(f"releases/{release}"), dict(np.load(GOLDEN / "releases" / f"{release}.npz"))
    echoes = write_model(tmp_path / "model", vectors["networks"], arrays["raw"])
    messages = replay(vectors, "--model", tmp_path / "model", "--behaviour", behaviour)
    frame_ids, expected = vectors["inputs"]["frameId"], dict(vectors["expected"])
    steps = np.flatnonzero(expected.pop("published"))
    for service in ("modelV2", "drivingModelData", "cameraOdometry"):
        assert list(messages[service]) == [frame_ids[step] for step in steps]

    for step in steps:
        model = messages["modelV2"][frame_ids[step]]
        seen = model | model["action"] | model["meta"] | {
            "modelValid": model["valid"],
            "odometryValid": messages["cameraOdometry"][frame_ids[step]]["valid"],
            "positionXLast": model["position"]["x"][32],
            "leadX0": [lead["x"][0] for lead in model["leadsV3"]],
        }  # fmt: skip
        unset = {"desiredAcceleration": 0, "shouldStop": False}
        wanted = unset | {name: values[step] for name, values in expected.items()}
        fed = {name: wanted.pop(name) for name in list(wanted) if name.startswith("in_")}
        fed |= {name: values[step] for name, values in arrays.items() if name.startswith("in_")}
        fed["in_features_buffer"] = (fed.pop("in_features_from") + 1.0) / 256
        assert_matches(seen, wanted, f"step {step}")
        raw = np.frombuffer(model["rawPredictions"], np.float32)
        inputs = [(f"in_{name.removesuffix('_pulse')}", raw[at]) for name, at in echoes]
        assert {name for name, _ in inputs} == set(fed)
        for name, values in inputs:
            assert np.allclose(values, np.ravel(fed[name]), rtol=1e-5, atol=1e-6), f"step {step}, {name}"

    for whole in vectors["messages"]:
        frame_id, theirs = frame_ids[whole["step"]], whole["modelV2"]
        for service in whole.keys() - {"step"}:
            ours = messages[service][frame_id] | {"modelExecutionTime": vectors["modelExecutionTime"]}  # it is measured
            assert_matches(ours, whole[service], f"step {whole['step']}, {service}")
        model = messages["modelV2"][frame_id]
        assert ("temporalPose" in model) == ("temporalPose" in theirs)
        assert len(model["laneLines"][0]["t"]) == len(theirs["laneLines"][0].get("t", ()))


@pytest.mark.parametrize("release", ["0.9.7", "0.9.9", "0.10.1"])
def test_driver_monitoring_agrees_with_the_release(replay, tmp_path, release):
    vectors, b = golden(f"releases/{release}"), Builder(0)
    raw, expected = (vectors["driver_monitoring"][key] for key in ("raw", "driverStateV2"))
    nothing = b.op("Mul", b.select("calib", 1, 0), b.constant(0, "float32"))
    b.op("Add", b.constant([raw], "float32"), nothing, output="outputs")
    pixels = TensorSpec((1, 960 * 1440), "float32" if release == "0.9.7" else "uint8")
    inputs = {"input_img": pixels, "calib": TensorSpec((1, 3), "float32")}
    onnx.save(
        b.model(inputs, {"outputs": TensorSpec((1, len(raw)), "float32")}, {}), path := tmp_path / "dmonitoring.onnx"
    )
    state = replay(vectors, "--driver-model", path, "--frames", ":3")["driverStateV2"][1]
    assert_matches(state, expected)
    assert (state["poorVisionProb"] > 0) == ("poorVisionProb" in expected)
    assert ("readyProb" in state["leftDriverData"]) == ("readyProb" in expected["leftDriverData"])


def test_outputs_are_valid_from_the_start_and_after_a_non_finite_one_only_with_a_full_history(replay, tmp_path):
    vectors, raw = golden("releases/0.11.1"), np.load(GOLDEN / "releases/0.11.1.npz")["raw"]
    assert not vectors["inputs"]["calibrated"][0]
    raw[5] = np.nan
    write_model(tmp_path / "model", vectors["networks"], raw)
    needed, frame_ids = read_contract(tmp_path / "model").history_steps, vectors["inputs"]["frameId"]
    messages = replay(vectors, "--model", tmp_path / "model", "--behaviour", "0.11.1,after_drop=run")
    for service in ("modelV2", "drivingModelData", "cameraOdometry"):
        assert frame_ids[5] not in messages[service]
    valid = [message["valid"] for message in messages["modelV2"].values()]
    assert valid == [True] * 5 + [False] * needed + [True] * (STEPS - 6 - needed)
    assert valid[-1]


@pytest.mark.parametrize("source", ["log", "configured", "flags", "estimated"])
def test_driver_monitoring_gets_the_road_models_calibration(replay, tmp_path, source):
    vectors, raw, b = golden("releases/0.11.1"), np.load(GOLDEN / "releases/0.11.1.npz")["raw"], Builder(0)
    echo = b.op("Concat", "calib", b.constant(np.zeros((1, 81)), "float32"), axis=1, output="outputs")
    inputs = {"input_img": TensorSpec((1, 960 * 1440), "uint8"), "calib": TensorSpec((1, 3), "float32")}
    onnx.save(b.model(inputs, {echo: TensorSpec((1, 84), "float32")}, {}), path := tmp_path / "dmonitoring.onnx")
    (tmp_path / "fixed.toml").write_text("calibration = [0.01, 0.02, 0.03]")
    flags, wanted = {
        "log": ([], RPY),
        "configured": (["--config", tmp_path / "fixed.toml"], (0.01, 0.02, 0.03)),
        "flags": (["--pitch", 0.05, "--yaw", -0.04], (0, 0.05, -0.04)),
        "estimated": (["--calibrate"], (0, RPY[1], RPY[2] + math.atan2(1, 20))),
    }[source]
    pose = slice(*vectors["networks"][0]["output_slices"]["pose"])
    raw[:, pose] = [20, 1, 0, 0, 0, 0, *[-9] * 6]  # fast, straight, certain, and a little to the right
    write_model(tmp_path / "steady", vectors["networks"], raw)
    models = "--model", tmp_path / "steady", "--behaviour", "0.11.1", "--driver-model", path
    *_, last = replay(vectors, *models, "--frames", ":26", *flags)["driverStateV2"].values()
    assert np.frombuffer(last["rawPredictions"], np.float32)[:3] == pytest.approx(wanted, abs=1e-4)
