"""Reads a whole log's times, services and plain fields with array operations. pycapnp takes 10 µs for each event.

Nearly all events have one layout: a single segment that begins with its root. Any other is left to pycapnp.
"""

import io
from collections import namedtuple
from collections.abc import Collection, Iterator
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from modeld_msgs import MessageError, schema, split_log

_WORD = 8
_SHORT_WORDS = 1 << 16
"""A longer message is left to `split_log`, which has the limits."""
_BLOCK_EVENTS = 1 << 16  # whose fields are held at once, at up to 1 kB each
_TYPES = {
    **{f"{kind}{bits}": f"<{kind[0]}{bits // 8}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    "float32": "<f4",
    "float64": "<f8",
    "enum": "<u2",
    "bool": "u1",
}

Integers = NDArray[np.int64]


class Enumerant(NamedTuple):
    raw: int


class Head(NamedTuple):
    time_ns: int
    service: str
    scalars: Any | None
    """Has the payload's numbers, flags and enums, as pycapnp's reader would. None if that reader is needed."""


class EventTable:
    """The messages before any damage, or the first `limit`."""

    def __init__(self, data: bytes, limit: int) -> None:
        self._data = data
        self._words = np.frombuffer(data, "<i8", len(data) // _WORD)
        self._bounds, self.damage = _bounds(data, limit)

        starts, self._ends = np.array(self._bounds[:-1], np.int64), np.array(self._bounds[1:], np.int64)
        table, root, times, tags = (self._words.take(starts + at, mode="clip") for at in range(4))
        _, data_words, pointers = _struct_pointer(root)
        self._pointers = starts + 2 + data_words
        self._usual = ((table | root) & 0xFFFFFFFF == 0) & (data_words >= 2) & (pointers >= 1)
        self._usual &= self._pointers + pointers <= self._ends
        self._times, self._tags = times.view("<u8"), tags & 0xFFFF

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __iter__(self) -> Iterator[bytes]:
        return (self._data[_WORD * start : _WORD * end] for start, end in pairwise(self._bounds))

    @property
    def latest_ns(self) -> int:
        """Of the events with the usual layout, or -1."""
        return int(self._times[self._usual].max()) if self._usual.any() else -1

    def select(self, services: Collection[str], scalar: Collection[str]) -> Iterator[tuple[bytes, Head | None]]:
        """These services' events in order, and any unusual one, which has no head. The `scalar` ones get `scalars`."""
        data, bounds = self._data, self._bounds
        for first in range(0, len(self), _BLOCK_EVENTS):
            block = np.arange(first, min(first + _BLOCK_EVENTS, len(self)))
            heads: dict[int, Head | None] = dict.fromkeys(block[~self._usual[block]].tolist())
            tags = self._tags[usual := block[self._usual[block]]]
            for service in services:
                rows = usual[tags == schema().Event.schema.fields[service].proto.discriminantValue]
                scalars = self._scalars(service, rows) if service in scalar else [None] * len(rows)
                for row, time_ns, own in zip(rows.tolist(), self._times[rows].tolist(), scalars, strict=True):
                    heads[row] = Head(time_ns, service, own)
            for row in sorted(heads):
                yield data[_WORD * bounds[row] : _WORD * bounds[row + 1]], heads[row]

    def _scalars(self, service: str, rows: Integers) -> list[Any | None]:
        layout, at = _layout(service), self._pointers[rows]  # every service has the event's first pointer
        offset, data_words, pointers = _struct_pointer(pointer := self._words[at])
        start = at + 1 + offset
        sound = (pointer & 3 == 0) & (offset >= 0) & (start + data_words + pointers <= self._ends[rows])
        # An older release's struct is shorter, and the fields that it lacks are zero.
        places = np.arange(layout.words)
        section = self._words.take(start[:, None] + places, mode="clip") * (places < data_words[:, None])
        records = map(layout.record._make, zip(*(_column(section, *slot) for slot in layout.slots), strict=True))
        return [record if is_sound else None for record, is_sound in zip(records, sound.tolist(), strict=True)]


def _bounds(data: bytes, limit: int) -> tuple[list[int], str | None]:
    """The word at which each message starts, and then the last one's end. And the damage that follows, if any."""
    halves, stream = memoryview(data)[: len(data) // _WORD * _WORD].cast("I"), io.BytesIO(data)
    bounds, at, end = [0], 0, len(data) // _WORD
    for _ in range(limit):
        # A message begins with how many more segments than one it has, and the first one's words.
        if at < end and not halves[2 * at] and 0 < (size := halves[2 * at + 1]) < _SHORT_WORDS and at + size < end:
            at += 1 + size
        else:
            stream.seek(_WORD * at)
            try:
                at += len(next(split_log(stream))) // _WORD
            except StopIteration:
                break
            except MessageError as error:
                return bounds, str(error)
        bounds.append(at)
    return bounds, None


def _struct_pointer(words: Integers) -> tuple[Integers, Integers, Integers]:
    """The offset of its struct from the next word, and the words of that struct's data and pointers."""
    return words << 32 >> 34, words >> 32 & 0xFFFF, words >> 48 & 0xFFFF


class _Layout(NamedTuple):
    record: Any
    words: int
    slots: list[tuple[str, int]]
    """Each field's type, and its offset in units of that type."""


@cache
def _layout(service: str) -> _Layout:
    """A field that has a default is left out, because it is stored as its difference from that."""
    struct = schema().Event.schema.fields[service].schema
    slots = {name: field.proto.slot for name, field in struct.fields.items() if field.proto.which() == "slot"}
    kinds = {name: str(slot.type.which()) for name, slot in slots.items() if not slot.hadExplicitDefault}
    plain = {name: (kind, slots[name].offset) for name, kind in kinds.items() if kind in _TYPES}
    return _Layout(namedtuple(service, plain), struct.node.struct.dataWordCount, list(plain.values()))


def _column(section: Integers, kind: str, offset: int) -> list[Any]:
    values = section.view(_TYPES[kind])
    values = (values[:, offset // 8] >> offset % 8 & 1).astype(bool) if kind == "bool" else values[:, offset]
    column: list[Any] = values.tolist()
    return list(map(cache(Enumerant), column)) if kind == "enum" else column
