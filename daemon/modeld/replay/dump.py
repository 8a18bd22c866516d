"""A log's messages as plain values: for JSON lines, or for the rows of a table."""

import base64
import csv
import difflib
import json
import math
import pickle
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import capnp
import numpy as np

from modeld.bus.inputs import input_service
from modeld.recordings.base import Diagnostics
from modeld.recordings.logs import stream_log
from modeld.replay.log_writer import is_ours
from modeld.util.errors import InputError, printable
from modeld_msgs import SERVICES, MessageError, decode, schema, service_of

Record = dict[str, Any]

_ENVELOPE = ("logMonoTime", "service", "valid")
_FORK_SLOTS = ("modelManagerSP", "modeldOptics", "modeldTiming", "modeldStatus")
"""Other forks put other structs there, so they are read only from our own logs."""


def _steps(field: str) -> list[str]:
    return re.findall(r"[^.\[\]]+", field)


def _nearest(name: str, known: Iterable[str]) -> str:
    return "".join(f"; did you mean {match}?" for match in difflib.get_close_matches(name, list(known), 1, 0.3))


def checked_selection(services: Sequence[str], fields: Sequence[str]) -> tuple[list[str], list[str]]:
    """A field may begin with its service. The time, service and flag of a message are always shown."""
    event = schema().Event.schema
    parts = [field.partition(".") for field in fields if field not in (*_ENVELOPE, "segment")]
    services = [*services, *(first for first, _, rest in parts if rest and first in SERVICES)]
    fields = [rest if rest and first in SERVICES else first + dot + rest for first, dot, rest in parts]
    for service in services:
        if service not in event.union_fields:
            raise InputError(f"there is no service {service}{_nearest(service, event.union_fields)}")
    for field in fields:
        known = {path for service in services or event.union_fields for path in _paths(event.fields[service])}
        if (path := ".".join(step for step in _steps(field) if not step.isdecimal())) not in known:
            raise InputError(f"{' or '.join(services) or 'a message'} has no field {field}{_nearest(path, known)}")
    return services, fields


def _paths(field: Any) -> Iterator[str]:
    kind = field.proto.slot.type if field.proto.which() == "slot" else None
    listed = kind is not None and kind.which() == "list" and kind.list.elementType.which() == "struct"
    if kind is None or kind.which() == "struct" or listed:
        for name, child in (field.schema.elementType if listed else field.schema).fields.items():
            yield name
            yield from (f"{name}.{path}" for path in _paths(child))


def records_of(
    logs: Mapping[str, Sequence[Path]], services: Sequence[str], fields: Sequence[str], diagnostics: Diagnostics
) -> Iterator[Record]:
    """From each segment's first usable log. If there are several segments, each record names its own.

    A segment without a usable log raises once the others are done.
    """
    errors = []
    for name, paths in logs.items():
        for path in paths:
            messages = stream_log(path, diagnostics)
            try:
                first = next(messages)
            except InputError as error:
                if path == paths[-1]:
                    errors.append(str(error))
                else:
                    diagnostics.warn(f"{error}; going on without it")
                continue
            for record in records(chain([first], messages), services, fields, diagnostics):
                yield record | {"segment": printable(name)} if len(logs) > 1 else record
            break
    if errors:
        raise InputError("; ".join(errors))


def records(
    messages: Iterator[bytes], services: Sequence[str], fields: Sequence[str], diagnostics: Diagnostics
) -> Iterator[Record]:
    """With `fields`, only messages that have one of them. A service without a schema here has no `data`."""
    ours = False
    for position, message in enumerate(messages):
        try:
            ours = ours or (position == 0 and is_ours(message))
            event = decode(message)
            slot = service_of(event) or "unknown"
            service = input_service(event) or slot
            if service in _FORK_SLOTS and not ours:
                service = "unknown"
            if services and service not in services:
                continue
            record = {"logMonoTime": event.logMonoTime, "service": service, "valid": event.valid}
            data = None if service == "unknown" else _plain(getattr(event, slot))
        except (MessageError, capnp.KjException, UnicodeDecodeError):
            diagnostics.warn("some messages are damaged, and are left out")
            continue
        if data is None and services:
            diagnostics.warn(f"modeld has no schema for the content of {service}, so only its times are shown")
        if not fields:
            yield record if data is None else record | {"data": data}
        elif picked := {field: value for field in fields if (value := _pick(data, _steps(field))) is not None}:
            yield record | {"data": picked}


def _plain(value: Any) -> Any:
    match value:
        case bool() | int() | str():
            return value
        case float():  # every float of these schemas is a float32, which has few digits worth printing
            return float(str(np.float32(value))) if math.isfinite(value) else None
        case bytes() | memoryview():
            return base64.b64encode(value).decode()
        case capnp.lib.capnp._DynamicListReader():
            return list(map(_plain, value))
        case capnp.lib.capnp._DynamicStructReader():
            names = (name for name in value.schema.non_union_fields if value._has(name))
            return {name: plain for name in names if (plain := _plain(getattr(value, name))) is not None}
        case capnp.lib.capnp._DynamicEnum():
            try:
                return str(value)
            except RuntimeError:  # it is newer than our schema
                return value.raw
    return None


def _pick(value: Any, steps: Sequence[str]) -> Any:
    if not steps or value is None:
        return value
    if isinstance(value, dict):
        return _pick(value.get(steps[0]), steps[1:])
    if not isinstance(value, list):
        return None
    if steps[0].isdecimal():
        return _pick(value[int(steps[0])], steps[1:]) if int(steps[0]) < len(value) else None
    return [_pick(element, steps) for element in value]


def write_json_lines(found: Iterable[Record], out: TextIO) -> None:
    out.writelines(json.dumps(record) + "\n" for record in found)


def write_csv(found: Iterable[Record], out: TextIO) -> None:
    """A column for each number: lists and structs are spread out, as in `position.x.0`.

    Any row may add columns to the header, so the rows wait in a temporary file. If `found` raises an `InputError`,
    those before it are still written.
    """

    def cells(value: Any, name: str) -> Iterator[tuple[str, Any]]:
        if isinstance(value, dict | list):
            for key, child in value.items() if isinstance(value, dict) else enumerate(value):
                yield from cells(child, f"{name}.{key}" if name else str(key))
        else:
            yield name, as_cell(value) if isinstance(value, str) else value

    columns, count, refusal = dict.fromkeys(_ENVELOPE), 0, None
    with tempfile.TemporaryFile() as rows:
        try:
            for record in found:
                data = record.pop("data", {})
                row = dict(chain(cells(record, ""), cells(data, "" if isinstance(data, dict) else "data")))
                columns.update(row)  # only its keys matter
                pickle.dump([row.get(name) for name in columns], rows)
                count += 1
        except InputError as error:
            refusal = error
        rows.seek(0)
        writer = csv.writer(out, lineterminator="\n")
        writer.writerow(columns)
        for _ in range(count):
            values = pickle.load(rows)
            writer.writerow(values + [None] * (len(columns) - len(values)))
    if refusal:
        raise refusal


def as_cell(text: str) -> str:
    """A spreadsheet would run text that looks like a formula."""
    return f"'{text}" if text.startswith(tuple("=+-@\t\r")) else text
