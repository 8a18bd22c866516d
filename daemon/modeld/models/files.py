"""Finding files, and replacing them whole or not at all."""

import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

SAMPLE = Path(__file__).with_name("sample.onnx")


def user_path(text: str | Path) -> Path:
    """With `~` expanded. `Path.expanduser` would raise on a name such as `~old.onnx`."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to. It takes the place of `path` only if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for abandoned in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
        if not Path("/proc", abandoned.suffixes[-2][1:]).exists():  # its writer was killed
            abandoned.unlink(missing_ok=True)
    staged = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield staged
        with staged.open("rb") as written:
            os.fsync(written.fileno())
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)
