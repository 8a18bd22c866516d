"""`modeld params`: reads and writes openpilot's params."""

import json
import os
import sys
from base64 import b64encode
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from modeld.bus.params import MAX_VALUE_BYTES, Params
from modeld.cli.options import Config, Json, settings_from
from modeld.util.errors import InputError, ModeldError, printable

app = Typer(no_args_is_help=True, rich_markup_mode=None, help="Read and write openpilot's params.")

Key = Annotated[str, Argument(metavar="KEY", help="A param's name, such as ModelManager_ActiveBundle.")]


def _params(config: Path | None) -> Params:
    return Params(settings_from(config).params_root)


@app.command()
def get(key: Key, as_json: Json = False, config: Config = None) -> None:
    """Print a param's value.

    If the param is not set, the exit code is 1, unless you pass --json.
    """
    value = (params := _params(config)).get(key)
    if as_json:
        try:
            print(json.dumps({"key": key, "value": value and value.decode()}))
        except UnicodeDecodeError:
            print(json.dumps({"key": key, "base64": b64encode(value or b"").decode()}))
    elif value is None:
        raise ModeldError(f"{key} is not set in {params.folder}")
    elif sys.stdout.isatty():
        print("\n".join(map(printable, value.decode(errors="backslashreplace").splitlines())))
    else:
        sys.stdout.buffer.write(value)


@app.command(context_settings={"ignore_unknown_options": True})  # so that -0.1 is a value
def put(
    key: Key,
    value: Annotated[str | None, Argument(metavar="[VALUE]", help="The new value, as text.")] = None,
    file: Annotated[
        Path | None, Option("--file", metavar="FILE", help="Read the value from a file. - is standard input.")
    ] = None,
    config: Config = None,
) -> None:
    """Set a param, atomically."""
    if (value is None) == (file is None):
        raise InputError("give either a VALUE or --file")
    _params(config).put(key, _read(file) if file else os.fsencode(value or ""))


@app.command()
def rm(key: Key, config: Config = None) -> None:
    """Remove a param, if it is set."""
    _params(config).remove(key)


def _read(file: Path) -> bytes:
    try:
        with sys.stdin.buffer if file == Path("-") else file.open("rb") as opened:
            return opened.read(MAX_VALUE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from error
