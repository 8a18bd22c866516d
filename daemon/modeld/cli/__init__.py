"""The `modeld` command. Each subcommand imports what it needs only when it runs, to start quickly."""

import atexit
import gc
import os
import sys


def main() -> None:
    if sys.argv[1:2] == ["run"]:
        from modeld.live.os_signals import hold_signals

        hold_signals()
    # Our arrays are small, so BLAS threads would only spin. This must be set before NumPy loads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # onnxruntime's wheels would otherwise send telemetry. Every child process inherits this.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    # pydantic would read the entry points of every installed package, in search of plug-ins.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    atexit.register(gc.freeze)  # skips a slow garbage collection at exit
    from modeld.cli import app

    app.main()
