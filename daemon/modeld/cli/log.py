import sys
from itertools import chain
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from modeld.core.errors import InputError


def log(
    file: Annotated[
        Path, Argument(metavar="FILE", help="An rlog or qlog, compressed or not, or its segment's folder.")
    ],
    service: Annotated[list[str] | None, Option("--service", "-s", metavar="NAME", help="Only these services.")] = None,
    field: Annotated[
        list[str] | None, Option("--field", "-f", metavar="PATH", help="Only these fields, such as laneLines.1.y.0.")
    ] = None,
    as_csv: Annotated[bool, Option("--csv/--json", help="CSV, or the default, JSON lines.")] = False,
) -> None:
    """Print a log's messages. --service and --field can be repeated, or take lists with commas."""
    from modeld.replay import dump
    from modeld.replay.logs import read_log
    from modeld.replay.notes import Notes
    from modeld.replay.sources import QLOGS, RLOGS

    services, fields = (
        [name.strip() for given in names or () for name in given.split(",") if name.strip()]
        for names in (service, field)
    )
    services, fields = dump.checked_selection(services, fields)
    if as_csv and not services and not fields:
        raise InputError("a table of every service would have thousands of columns; add --service or --field")
    if file.is_dir():
        file = next((file / name for name in (*RLOGS, *QLOGS) if (file / name).exists()), file / RLOGS[0])
    notes = Notes()
    found = dump.records(read_log(file, notes), services, fields, notes)
    if first := next(found, None):
        (dump.write_csv if as_csv else dump.write_json_lines)(chain([first], found), sys.stdout)
    else:
        notes.warn(f"no message in {file} matches")
