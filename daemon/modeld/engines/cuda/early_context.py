"""Creates a CUDA context on a thread while the process is still importing, because that takes half a second.

This module must stay quick to import, so it does not use `driver`, which later reports any error from here.
"""

import ctypes
import os
import threading
from contextlib import suppress
from ctypes import byref, c_int, c_void_p


class _ContextThread(threading.Thread):
    def __init__(self, ordinal: int) -> None:
        super().__init__(daemon=True)
        self.ordinal, self.context = ordinal, c_void_p()

    def run(self) -> None:
        with suppress(OSError):
            cuda, device, context = _library(), c_int(), c_void_p()
            failed = cuda.cuInit(0) or cuda.cuDeviceGet(byref(device), self.ordinal)
            if not (failed or cuda.cuCtxCreate_v2(byref(context), 0, device)):
                self.context = context


_unclaimed: list[_ContextThread] = []


def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def begin(ordinal: int) -> None:
    _unclaimed.append(attempt := _ContextThread(ordinal))
    attempt.start()


def begin_alone(card: str) -> None:
    """Hides every other card from this process, so that all processes can share the one build for `CUDA:0`."""
    os.environ["CUDA_VISIBLE_DEVICES"] = card
    # A context's time to open and close grows with its queues, and the driver does that for one process at a time.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "2")
    begin(0)


def claim(ordinal: int) -> c_void_p | None:
    """The context, once, if one was begun on that device. It is not yet current."""
    if not _unclaimed or _unclaimed[0].ordinal != ordinal:
        discard()
        return None
    (attempt := _unclaimed.pop()).join()
    return attempt.context or None


def discard() -> None:
    """Destroys an unclaimed context, to free its GPU memory."""
    if _unclaimed and (context := claim(_unclaimed[0].ordinal)):
        _library().cuCtxDestroy_v2(context)
