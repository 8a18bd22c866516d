import sys
from itertools import chain
from typing import Annotated

from typer import Argument, Option

from modeld.util.errors import InputError


def log(
    sources: Annotated[
        list[str],
        Argument(metavar="SOURCE...", help="Logs, compressed or not; segments, routes, or folders of them."),
    ],
    service: Annotated[list[str] | None, Option("--service", "-s", metavar="NAME", help="Only these services.")] = None,
    field: Annotated[
        list[str] | None, Option("--field", "-f", metavar="PATH", help="Only these fields, such as laneLines.1.y.0.")
    ] = None,
    as_csv: Annotated[bool, Option("--csv/--json", help="CSV, or the default, JSON lines.")] = False,
) -> None:
    """Print a log's messages. --service and --field can be repeated, or take lists with commas."""
    from modeld.recordings.base import Diagnostics
    from modeld.recordings.sources import find_logs
    from modeld.replay import dump

    services, fields = (
        [name.strip() for given in names or () for name in given.split(",") if name.strip()]
        for names in (service, field)
    )
    services, fields = dump.checked_selection(services, fields)
    if as_csv and not services and not fields:
        raise InputError("a table of every service would have thousands of columns; add --service or --field")
    diagnostics = Diagnostics()
    found = dump.records_of(find_logs(sources, diagnostics), services, fields, diagnostics)
    if first := next(found, None):
        (dump.write_csv if as_csv else dump.write_json_lines)(chain([first], found), sys.stdout)
    else:
        diagnostics.warn(f"no message in {', '.join(sources)} matches")
