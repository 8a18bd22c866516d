"""What tinygrad must find in the environment before it is imported."""

import os
import shlex
import shutil
from importlib.util import find_spec
from pathlib import Path

from modeld.util.files import replacing


def prepare_tinygrad(home: Path) -> None:
    """Whatever the user has set stays as it is."""
    cache = home / "cache"
    os.environ.setdefault("CACHEDB", str(cache / "tinygrad.db"))
    if "CC" not in os.environ and not shutil.which("clang") and (zig := _wheel_file("ziglang", "zig")):
        # tinygrad runs $CC as one word, and zig needs two.
        with replacing(script := cache / "zig-clang") as staged:
            staged.write_text(f'#!/bin/sh\nexec {shlex.quote(str(zig))} clang "$@"\n')
            staged.chmod(0o755)
        os.environ["CC"] = str(script)


def has_clang() -> bool:
    return shutil.which(os.environ.get("CC", "clang")) is not None


def _wheel_file(package: str, name: str) -> Path | None:
    spec = find_spec(package)
    return Path(spec.origin).with_name(name) if spec and spec.origin else None
