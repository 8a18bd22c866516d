"""Reads an event's scalar fields straight from its bytes, which costs a third of what pycapnp does."""

import struct
from collections.abc import Callable
from typing import Any

from modeld_msgs import schema

_WORD = 8
_HEAD = struct.Struct("<IIQ8xH6xIHH")
"""The segment table; the pointer to the event; its time; its union's tag; the pointer to its payload."""
_EVENT = 1 << 48 | 2 << 32  # it comes next, with two words of data and one pointer
_FORMATS = {"uint32": "<I", "float32": "<f", "enum": "<H"}


class ScalarReader:
    """For one service. It knows only the layout that Cap'n Proto's builders give: one segment, payload first."""

    def __init__(self, service: str) -> None:
        field = schema().Event.schema.fields[service]
        self._tag = field.proto.discriminantValue
        self._size = _WORD * field.schema.node.struct.dataWordCount
        slots = {each.name: each.slot for each in field.schema.node.struct.fields if each.which() == "slot"}
        getters = {name: property(getter) for name, slot in slots.items() if (getter := _getter(slot))}
        self._payload = type(service, (bytes,), getters)

    def __call__(self, data: bytes) -> Any:
        """The payload, whose enums are numbers. None for another layout, another service or damage."""
        if len(data) < _HEAD.size:
            return None
        more_segments, words, event, tag, offset, data_words, pointers = _HEAD.unpack_from(data)
        end = _HEAD.size + _WORD * data_words
        whole = end + _WORD * pointers <= _WORD * (1 + words) == len(data)
        if more_segments or event != _EVENT or tag != self._tag or offset or not whole:
            return None
        return self._payload(data[_HEAD.size : end].ljust(self._size, b"\0"))  # what an older schema lacks is zero


def _getter(slot: Any) -> Callable[[bytes], Any] | None:
    if slot.hadExplicitDefault:  # it is stored as a difference from that
        return None
    if (kind := str(slot.type.which())) == "bool":
        byte, mask = slot.offset // 8, 1 << slot.offset % 8
        return lambda section: section[byte] & mask != 0
    if kind in _FORMATS:
        number = struct.Struct(_FORMATS[kind])
        unpack, start = number.unpack_from, number.size * slot.offset
        return lambda section: unpack(section, start)[0]
    return None
