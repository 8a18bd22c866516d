"""pycapnp is the reference: a `ScalarReader` gives the same values, or None."""

import random
import struct

import pytest

from modeld.bus.fast_capnp import ScalarReader
from modeld.bus.inputs import apply_event
from modeld.core.inputs import VehicleState
from modeld_msgs import decode, encode, schema

SERVICES = ("deviceState", "roadCameraState", "carState", "carControl", "liveDelay", "driverMonitoringState")
PAYLOAD = 40


def assert_agrees(service, data, payload):
    reference = getattr(decode(data), service)
    names = [name for name, member in vars(type(payload)).items() if isinstance(member, property)]
    assert names
    for name in names:
        expected = getattr(reference, name)
        assert repr(getattr(payload, name)) == repr(getattr(expected, "raw", expected)), name


@pytest.mark.parametrize("service", SERVICES)
def test_every_field_of_an_older_a_present_and_a_newer_schema(service):
    chance, reader, empty = random.Random(0), ScalarReader(service), encode(service, {})
    (ours,) = struct.unpack_from("<H", empty, PAYLOAD - 4)
    for words in range(1, ours + 3):
        data = bytearray(empty[:PAYLOAD] + chance.randbytes(8 * words))
        struct.pack_into("<I", data, 4, len(data) // 8 - 1)
        struct.pack_into("<HH", data, PAYLOAD - 4, words, 0)
        assert_agrees(service, bytes(data), reader(bytes(data)))


def test_it_takes_no_damage_that_pycapnp_would_refuse_or_read_otherwise():
    reader, sound, taken = ScalarReader("carState"), encode("carState", {"vEgo": 3, "leftBlinker": True}), 0
    for bit in range(8 * PAYLOAD):
        data = bytearray(sound)
        data[bit // 8] ^= 1 << bit % 8
        if (payload := reader(bytes(data))) is not None:
            assert_agrees("carState", bytes(data), payload)
            taken += 1
    assert 0 < taken < 8 * PAYLOAD
    assert [reader(sound[:length]) for length in range(len(sound))] == [None] * len(sound)


def test_several_segments_are_left_to_pycapnp():
    event = schema().Event.new_message(num_first_segment_words=4)
    event.init("carState").vEgo = 3
    data = event.to_bytes()
    assert ScalarReader("carState")(data) is None
    apply_event(vehicle := VehicleState(), "carState", data)
    assert vehicle.speed_mps == 3
