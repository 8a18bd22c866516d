import csv
import io
import json
import tracemalloc

import pytest

from modeld.replay import dump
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


def test_a_folder_of_segments_is_one_table_and_a_broken_log_fails_alone(modeld, tmp_path):
    for name in ("r--2/rlog.zst", "r--9/qlog", "r--10/qlog"):
        (path := tmp_path / name).parent.mkdir()
        write_log(path, [encode("carState", {"vEgo": 3}, time_ns=1)])
    (tmp_path / "r--9/rlog").touch()
    (tmp_path / "r--3--rlog").write_text("rubbish")
    process = modeld.start("log", tmp_path, "--csv", "-f", "vEgo").wait(2)
    assert process.output.splitlines() == [
        "logMonoTime,service,valid,segment,vEgo",
        *(f"1,carState,True,r--{number},3.0" for number in (2, 9, 10)),
    ]
    assert ["r--3--rlog is not a usable log" in error for error in process.errors] == [True]


def test_a_table_is_not_held_in_memory(tmp_path):
    found = ({"logMonoTime": n, "data": {"x": [n / 7] * 50, **({"late": 1} if n == 999 else {})}} for n in range(1000))
    tracemalloc.start()
    with (tmp_path / "table.csv").open("w") as out:
        dump.write_csv(found, out)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    header, first, *_, last = csv.reader((tmp_path / "table.csv").read_text().splitlines())
    assert (header[-1], first[-2:], last[-1]) == ("late", ["0.0", ""], "1")
    assert peak_bytes < 1 << 20
