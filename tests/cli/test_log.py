import csv
import io
import json

import pytest

from modeld_msgs import encode
from tests.support.data import reference
from tests.support.recordings import write_log


@pytest.fixture
def log(tmp_path):
    lines = [{"y": [0.1, 0.2]}, {"y": [1.5, float("nan")]}]
    events = [
        encode("initData", {"gitBranch": '=cmd|"x",\ny', "deviceType": 99}, time_ns=1),
        encode(
            "modelV2",
            {"frameId": 7, "laneLines": lines, "confidence": "green", "rawPredictions": b"ab"},
            valid=False,
            time_ns=2,
        ),
        encode("carState", {"vEgo": 3.3}, time_ns=3),
        encode("modeldTiming", {"frameId": 1}, time_ns=4),
    ]
    return write_log(tmp_path / "rlog.bz2", events)


def test_json_lines(modeld, log):
    start, model, car, forks = map(json.loads, modeld("log", log.parent).output.splitlines())
    assert (start["data"]["deviceType"], car["data"]["vEgo"]) == (99, 3.3)
    assert (model["service"], model["logMonoTime"], model["valid"]) == ("modelV2", 2, False)
    assert [model["data"][name] for name in ("laneLines", "confidence", "rawPredictions")] == [
        [{"y": [0.1, 0.2]}, {"y": [1.5, None]}],
        "green",
        "YWI=",
    ]
    assert forks == {
        "logMonoTime": 4,
        "service": "unknown",
        "valid": True,
    }  # in a log that is not ours, that slot may be anything


def test_fields(modeld, log):
    found = modeld("log", log, "-f", "laneLines[1].y[0],laneLines.y.0", "-f", "vEgo").output.splitlines()
    assert [json.loads(line)["data"] for line in found] == [
        {"laneLines[1].y[0]": 1.5, "laneLines.y.0": [0.1, 1.5]},
        {"vEgo": 3.3},
    ]


def test_csv_keeps_text_as_text(modeld, log):
    output = modeld("log", log, "--csv", "-s", "initData,modelV2", "-f", "gitBranch,laneLines.0").output
    assert list(csv.reader(io.StringIO(output))) == [
        ["logMonoTime", "service", "valid", "gitBranch", "laneLines.0.y.0", "laneLines.0.y.1"],
        ["1", "initData", "True", '\'=cmd|"x",\ny', "", ""],
        ["2", "modelV2", "False", "", "0.1", "0.2"],
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("-s", "modelv2"), "did you mean modelV2"),
        (("-s", "carState", "-f", "vego"), "did you mean vEgo"),
        (("--csv",), "add --service"),
    ],
)
def test_a_wrong_selection_is_named(modeld, log, flags, message):
    assert message in modeld.refuses("log", log, *flags)


def test_a_real_log(modeld):
    process = modeld("log", reference("data/real/demo--0/qlog.bz2"))
    assert (len(list(map(json.loads, process.output.splitlines()))), process.warnings) == (8237, [])


def test_a_field_may_name_its_service_and_the_envelope(modeld, log):
    assert (
        modeld("log", log, "--csv", "-f", "logMonoTime,carState.vEgo").output
        == "logMonoTime,service,valid,vEgo\n3,carState,True,3.3\n"
    )


def test_old_slots_missing_schemas_and_empty_selections_are_told(modeld):
    qlog = reference("data/real/demo--0/qlog.bz2")
    assert modeld("log", qlog, "-s", "driverMonitoringState", "-f", "isRHD").output.count('"isRHD": false') == 121
    assert "no schema for the content of radarState" in modeld("log", qlog, "-s", "radarState").log
    assert "no message in" in modeld("log", qlog, "-s", "liveDelay").log
