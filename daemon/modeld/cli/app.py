"""The commands, and how their errors end a process."""

import logging
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from modeld.cli.terminal import StderrHandler
from modeld.util.errors import ModeldError
from modeld.util.logs import logging_to

_COMMANDS = (
    "demo",
    "run",
    "feed",
    "replay",
    "compare",
    "log",
    "inspect",
    "compile",
    "standin",
    "bench",
    "status",
    "top",
    "doctor",
    "install-service",
    "models",
    "params",
)
"""Each is a module of this package, with a function of its own name or, for a group, an `app`."""


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"modeld {version('modeld')}")
        raise typer.Exit


def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """The inference daemon of an openpilot-style driving stack. Research software: not for driving a car."""


def app_for(arguments: Sequence[str]) -> typer.Typer:
    """With only the command that the arguments name, if they name one: importing the others takes time."""
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},  # every subcommand inherits it
    )
    app.callback()(_root)
    for command in [name for name in arguments[:1] if name in _COMMANDS] or _COMMANDS:
        module = import_module(f"modeld.cli.{(name := command.replace('-', '_'))}")
        if hasattr(module, "app"):
            app.add_typer(module.app, name=command)
        else:
            app.command()(getattr(module, name))
    return app


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that clean-ups run
    with logging_to(StderrHandler()):
        try:
            app_for(sys.argv[1:])(prog_name="modeld")
        except ModeldError as error:
            logging.getLogger(__name__).error("%s", error)
            sys.exit(error.exit_code)
        except OSError as error:  # a full disk or a forbidden folder, wherever it was met
            logging.getLogger(__name__).error(
                "%s%s", f"{error.filename}: " if error.filename else "", error.strerror or error
            )
            sys.exit(1)
