"""openpilot's params store: one file for each key."""

import os
from pathlib import Path

MAX_VALUE_BYTES = 16 << 20


def default_root() -> Path:
    if Path("/TICI").exists():  # a comma device
        return Path("/data/params")
    return Path.home() / f".comma{os.environ.get('OPENPILOT_PREFIX', '')}" / "params"


class Params:
    def __init__(self, root: Path) -> None:
        self.folder = root / (os.environ.get("OPENPILOT_PREFIX") or "d")

    def get(self, key: str) -> bytes | None:
        """None if the key is unset, as it also is when its file is empty."""
        try:
            with (self.folder / key).open("rb") as file:
                return file.read(MAX_VALUE_BYTES) or None
        except (FileNotFoundError, NotADirectoryError):
            return None
