"""The commands, and how their errors end a process."""

import logging
import signal
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from modeld.cli import (
    bench,
    compare,
    compile,
    demo,
    doctor,
    feed,
    inspect,
    install_service,
    log,
    models,
    params,
    replay,
    run,
    standin,
    status,
    top,
)
from modeld.cli.terminal import StderrHandler
from modeld.core.errors import ModeldError
from modeld.service.logs import logging_to

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
_DRIVING = demo, run, feed, replay, compare, log
for module in (*_DRIVING, inspect, compile, standin, bench, status, top, doctor, install_service):
    app.command()(getattr(module, module.__name__.rpartition(".")[2]))
app.add_typer(models.app, name="models")
app.add_typer(params.app, name="params")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"modeld {version('modeld')}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """The inference daemon of an openpilot-style driving stack. Research software: not for driving a car."""


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that clean-ups run
    with logging_to(StderrHandler()):
        try:
            app(prog_name="modeld")
        except ModeldError as error:
            logging.getLogger(__name__).error("%s", error)
            sys.exit(error.exit_code)
        except OSError as error:  # a full disk or a forbidden folder, wherever it was met
            logging.getLogger(__name__).error(
                "%s%s", f"{error.filename}: " if error.filename else "", error.strerror or error
            )
            sys.exit(1)
