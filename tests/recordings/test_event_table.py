import io
import math
import random

import capnp
import pytest

from modeld.recordings import event_table
from modeld.recordings.base import Diagnostics
from modeld.recordings.event_table import EventTable
from modeld.recordings.logs import read_log
from modeld_msgs import MessageError, decode, encode, schema, service_of, split_log
from tests.support.data import reference

FIELDS = {
    "carState": {"vEgo": -3.25, "rightBlinker": True, "gearShifter": "reverse"},
    "roadEncodeIdx": {"frameId": 2**32 - 1, "segmentNum": -4, "timestampEof": 2**63 + 5, "type": "qcameraH264"},
    "roadCameraState": {"frameId": 7, "sensor": "os04c10"},
    "carParams": {"steerActuatorDelay": 0.5},
}
MESSAGES = [encode(service, fields, time_ns=2**63 + n) for n, (service, fields) in enumerate(FIELDS.items())]


def checked_values(table):
    """Holds all that the table reads against pycapnp, and counts the values."""
    count = 0
    for data, head in table.select(FIELDS, FIELDS):
        if not head:
            continue
        event = decode(data)
        assert head[:2] == (event.logMonoTime, service_of(event))
        for name, ours in head.scalars._asdict().items() if head.scalars else ():
            theirs = getattr(getattr(event, head.service), name)
            if hasattr(theirs, "raw"):
                ours, theirs = ours.raw, theirs.raw
            assert type(ours) is type(theirs), name
            assert ours == theirs or (math.isnan(ours) and math.isnan(theirs)), name
            count += 1
    return count


@pytest.mark.parametrize("block", [3, 100])
def test_it_reads_the_chosen_services_in_order(monkeypatch, block):
    monkeypatch.setattr(event_table, "_BLOCK_EVENTS", block)
    table = EventTable(b"".join(MESSAGES * 2), 100)
    found = list(table.select(["roadCameraState", "carState"], ["carState"]))
    assert [data for data, _ in found] == [MESSAGES[0], MESSAGES[2]] * 2
    car, camera = (head.scalars for _, head in found[:2])
    assert (car.vEgo, car.leftBlinker, car.rightBlinker, camera) == (-3.25, False, True, None)
    assert table.latest_ns == 2**63 + 3
    assert checked_values(table) > 200


def test_a_message_in_several_segments_is_left_to_pycapnp():
    event = schema().Event.new_message(num_first_segment_words=6, logMonoTime=9)
    event.init("carState").vEgo = 2
    data = event.to_bytes()
    table = EventTable(data + MESSAGES[1], 100)
    assert list(table.select(["carParams"], [])) == [(data, None)]
    assert list(table) == [data, MESSAGES[1]]


@pytest.mark.parametrize("log", ["demo--0/qlog.bz2", "night--1/qlog.zst"])
def test_real_logs_with_their_shorter_structs_read_as_in_pycapnp(log):
    assert checked_values(read_log(reference(f"data/real/{log}"), Diagnostics())) > 20_000


def test_whatever_the_damage_it_agrees_with_pycapnp_and_the_stream():
    values = damaged = 0
    for seed in range(400):
        chance, data = random.Random(seed), bytearray(b"".join(MESSAGES[:3]))
        for _ in range(chance.randint(1, 4)):
            data[chance.randrange(len(data))] = chance.choice((0, 1, 2, 4, 0xFF, chance.randrange(256)))
        data, streamed, damage = bytes(data[: chance.choice((None, None, -3, -8))]), [], None
        try:
            streamed.extend(split_log(io.BytesIO(data)))
        except MessageError as error:
            damage = str(error)
        table = EventTable(data, 100)
        assert (list(table), table.damage) == (streamed, damage), f"seed {seed}"
        try:
            values, damaged = values + checked_values(table), damaged + bool(damage)
        except capnp.KjException:
            pytest.fail(f"seed {seed}: it read what pycapnp refuses")
    assert values > 10_000
    assert damaged > 100
