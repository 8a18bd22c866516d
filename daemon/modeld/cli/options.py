"""Options that several commands share."""

import os
import re
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from modeld.core.errors import InputError
from modeld.settings import Settings, load_settings

MODEL_HELP = "An ONNX file, or a folder that holds one."

Config = Annotated[Path | None, Option(envvar="MODELD_CONFIG", metavar="FILE", help="A TOML file of settings.")]
Model = Annotated[str | None, Option(metavar="M", help=MODEL_HELP)]
Engine = Annotated[str | None, Option(metavar="NAME", help="auto (the default), tinygrad or onnxruntime.")]
Device = Annotated[str | None, Option(metavar="NAME", help="auto (the default), cpu, cuda, or any tinygrad device.")]
BusAddress = Annotated[str | None, Option("--bus", metavar="ADDRESS", help="tcp://127.0.0.1 (the default) or ipc:///FOLDER.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def settings_from(config: Path | None, **flags: Any) -> Settings:
    return load_settings(flags, os.environ, config)


def model_path(settings: Settings) -> Path:
    if not settings.model:
        raise InputError("no model is chosen; pass --model, such as one from `modeld standin small --out small.onnx`")
    return Path(settings.model).expanduser()


def parse_size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d{1,5})[xX](\d{1,5})", text.strip())):
        raise InputError(f"{text!r} is not a size; write WIDTHxHEIGHT, such as 1928x1208")
    return int(match[1]), int(match[2])
