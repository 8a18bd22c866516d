"""A message that is laid out once. Filling it is one indexed write, where pycapnp would make hundreds of calls."""

import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from modeld.core.arrays import Floats
from modeld_msgs import schema

_WORD = 8
_SEGMENT_WORDS = 4096  # room for any of our messages in one segment, so that no pointer is far
_FORMATS = {"uint32": "<I", "uint64": "<Q", "float32": "<f", "enum": "<H"}


class Scalar(NamedTuple):
    """Marks a scalar field whose value is passed to `fill` under this name."""

    name: str


class Raw(NamedTuple):
    """Marks a data field that gets the floats passed to `fill` as `raw`."""

    size: int


class _Struct(NamedTuple):
    """Byte offsets of a struct's two sections."""

    data: int
    pointers: int


class Template:
    """`fields` describes an event as nested dicts and lists. Each leaf is one of four things.

    - A NumPy integer, or an array of them: the positions, in the vector passed to `fill`, of a float or a float list.
    - A `Scalar`.
    - A `Raw`.
    - Anything else: a constant.
    """

    def __init__(self, fields: Mapping[str, Any], raw_size: int = 0) -> None:
        builder = schema().Event.new_message(num_first_segment_words=_SEGMENT_WORDS + raw_size)
        builder.from_dict(_blank(fields))
        self._bytes = bytearray(builder.to_bytes())
        self._floats = np.frombuffer(self._bytes, "<f4")
        self._numbers: list[tuple[str, struct.Struct, int]] = []
        self._flags: list[tuple[str, int, int, bool]] = []
        self._moves: list[tuple[int, int]] = []
        self._raw: slice | None = None
        self._locate(fields, schema().Event.schema, self._struct_at(_WORD))
        self._targets, self._sources = np.array(self._moves, np.intp).reshape(-1, 2).T.copy()

    def fill(self, vector: Floats, scalars: Mapping[str, float], raw: Floats | None = None) -> bytearray:
        """The message, which the next call overwrites."""
        data = self._bytes
        self._floats[self._targets] = vector[self._sources]
        if self._raw:
            self._floats[self._raw] = raw
        for name, number, offset in self._numbers:
            number.pack_into(data, offset, scalars[name])
        for name, offset, mask, default in self._flags:
            data[offset] = data[offset] | mask if scalars[name] != default else data[offset] & ~mask
        return data

    def _locate(self, fields: Mapping[str, Any], layout: Any, at: _Struct) -> None:
        for name, value in fields.items():
            field = layout.fields[name]
            slot = field.proto.slot
            pointer = at.pointers + _WORD * slot.offset
            if isinstance(value, Mapping):
                self._locate(value, field.schema, self._struct_at(pointer))
            elif _is_struct_list(value):
                tag = self._target(pointer)
                words, pointers = struct.unpack_from("<HH", self._bytes, tag + 4)
                for position, element in enumerate(value):
                    start = tag + _WORD * (1 + position * (words + pointers))
                    self._locate(element, field.schema.elementType, _Struct(start, start + _WORD * words))
            elif isinstance(value, np.ndarray):
                self._moves += enumerate(value.ravel().tolist(), self._target(pointer) // 4)
            elif isinstance(value, Raw):
                self._raw = slice(start := self._target(pointer) // 4, start + value.size)
            elif isinstance(value, np.integer):
                self._moves.append((at.data // 4 + slot.offset, int(value)))
            elif isinstance(value, Scalar) and slot.type.which() == "bool":
                self._flags.append(
                    (value.name, at.data + slot.offset // 8, 1 << slot.offset % 8, slot.defaultValue.bool)
                )
            elif isinstance(value, Scalar):
                number = struct.Struct(_FORMATS[str(slot.type.which())])
                self._numbers.append((value.name, number, at.data + number.size * slot.offset))

    def _target(self, pointer: int) -> int:
        return pointer + _WORD * (1 + (int.from_bytes(self._bytes[pointer : pointer + 4], "little", signed=True) >> 2))

    def _struct_at(self, pointer: int) -> _Struct:
        start = self._target(pointer)
        return _Struct(start, start + _WORD * int.from_bytes(self._bytes[pointer + 4 : pointer + 6], "little"))


def _is_struct_list(value: object) -> bool:
    return isinstance(value, list) and any(isinstance(element, Mapping) for element in value)


def _blank(value: Any) -> Any:
    """The same message with its lists at full length, and without the scalars that vary."""
    if isinstance(value, Mapping):
        return {name: _blank(child) for name, child in value.items() if not isinstance(child, Scalar | np.integer)}
    if _is_struct_list(value):
        return [_blank(element) for element in value]
    if isinstance(value, Raw):
        return bytes(4 * value.size)
    return [0.0] * value.size if isinstance(value, np.ndarray) else value
