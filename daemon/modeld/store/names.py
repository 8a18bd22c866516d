"""Whether a name is a catalog's id or a path."""

import os
import re
from pathlib import Path

from modeld.models.model_files import SAMPLE
from modeld.util.files import user_path

NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,79}"


def local_path(name: str) -> Path | None:
    """What `name` means if it is not a catalog id. A path that exists wins over an id."""
    if name == "sample":
        return SAMPLE
    path = user_path(name)
    return path if os.path.lexists(path) or not re.fullmatch(NAME, name) or name.endswith(".onnx") else None
