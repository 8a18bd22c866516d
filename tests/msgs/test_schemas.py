import json
from collections import Counter

import pytest

from modeld.recordings.base import Diagnostics
from modeld.recordings.logs import read_log
from modeld_msgs import MessageError, decode, encode, schema, service_of
from tests.support.data import reference

FILES = ("event", "model", "camera", "car", "device", "manager", "modeld")
OUR_SLOTS = {108: "modelManagerSP", 143: "modeldOptics", 144: "modeldTiming", 145: "modeldStatus"}
BITS = {"bool": 1, "enum": 16} | {f"{kind}{n}": n for kind in ("int", "uint", "float") for n in (8, 16, 32, 64)}


def compiled(name):
    first, *nested = name.split(".")
    (node,) = (getattr(schema(file), first) for file in FILES if hasattr(schema(file), first))
    for part in nested:
        node = getattr(node, part)
    return node.schema


def type_name(kind, names):
    which = str(kind.which())
    if which == "list":
        return f"List({type_name(kind.list.elementType, names)})"
    return names.get(getattr(kind, which).typeId) if which in ("struct", "enum") else which


def fields(struct, names):
    for field in struct.fields_list:
        if field.proto.which() == "group":
            yield from fields(field.schema, names)
            continue
        slot, which = field.proto.slot, str(field.proto.slot.type.which())
        entry = {"ord": field.proto.ordinal.explicit, "name": field.proto.name, "type": type_name(slot.type, names)}
        entry |= {"bit": slot.offset * BITS[which]} if which in BITS else {"ptr": slot.offset}
        if which in BITS and (default := getattr(slot.defaultValue, which)):
            entry["default"] = default
        if field.proto.discriminantValue != 0xFFFF:
            entry |= {"tag": field.proto.discriminantValue, "tag_bit": 16 * struct.node.struct.discriminantOffset}
        yield entry


def test_every_offset_is_openpilots():
    layout = json.loads(reference("spec/wire-layout.json").read_text())
    names = {compiled(name).node.id: name for name in (*layout["structs"], *layout["enums"])}
    for name, expected in layout["structs"].items():
        struct = compiled(name)
        sizes = struct.node.struct.dataWordCount, struct.node.struct.pointerCount
        assert sizes == (expected["data_words"], expected["pointers"]), name
        ours = sorted(fields(struct, names), key=lambda entry: entry["ord"])
        for entry, theirs in zip(ours, expected["fields"], strict=True):
            wanted = {key: value for key, value in theirs.items() if key not in ("aka", "sunnypilot", "union")}
            if "tag" in theirs:
                wanted["tag_bit"] = expected["union_tag_bit"][theirs.get("union", "")]
            if name == "Event" and theirs["ord"] in OUR_SLOTS:
                wanted |= {"name": OUR_SLOTS[theirs["ord"]], "type": entry["type"]}
            assert entry | {"type": str(entry["type"]).lower()} == wanted | {"type": str(wanted["type"]).lower()}, name
    for name, enumerants in layout["enums"].items():
        assert compiled(name).enumerants == enumerants


@pytest.mark.parametrize(
    ("log", "count", "car_states", "rpy"),
    [
        ("demo--0/qlog.bz2", 8237, 579, (0, 0.0157, -0.0209)),
        ("night--0/qlog.zst", 5546, 588, (0, -0.0084, -0.0393)),
        ("night--1/qlog.zst", 5580, 600, (0, -0.0084, -0.0393)),
        ("night--2/qlog.zst", 5394, 580, (0, -0.0084, -0.0393)),
        ("snow--1/qlog.zst", 5580, 600, (0, -0.0248, -0.0382)),
    ],
)
def test_real_logs_are_read_whole(log, count, car_states, rpy):
    events = [decode(data) for data in read_log(reference(f"data/real/{log}"), Diagnostics())]
    assert (len(events), Counter(map(service_of, events))["carState"]) == (count, car_states)
    last = {service_of(event): event for event in events}
    assert list(last["liveCalibration"].liveCalibration.rpyCalib) == pytest.approx(rpy, abs=1e-3)
    assert last["roadCameraState"].roadCameraState.sensor == "ox03c10"
    # The car's speed and the model's estimate of it are written by different programs.
    assert last["cameraOdometry"].cameraOdometry.trans[0] == pytest.approx(last["carState"].carState.vEgo, abs=2)
    if "modelV2" in last:
        model = last["modelV2"].modelV2
        assert (model.frameId, len(model.laneLines), model.laneLines[1].x[32]) == (1201, 4, 192)


def test_an_event_survives_the_round_trip():
    event = decode(encode("carState", {"vEgo": 3.5, "gearShifter": "drive"}, valid=False, time_ns=9))
    assert (event.logMonoTime, event.valid, event.carState.vEgo, event.carState.gearShifter) == (9, False, 3.5, "drive")


def test_a_service_from_the_future_is_unknown_not_an_error():
    data = bytearray(encode("carState", {}))
    data[24:26] = (999).to_bytes(2, "little")
    assert service_of(decode(bytes(data))) is None


@pytest.mark.parametrize("data", [b"", b"abc", b"\xff" * 64, encode("carState", {})[:-8]])
def test_rubbish_is_a_message_error(data):
    with pytest.raises(MessageError):
        decode(data)
