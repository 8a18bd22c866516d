"""comma's own msgq and VisionIPC, in a process of their own, because their way to complain is to abort."""

import ast
import contextlib
import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

_SERVE = """
import os, sys
answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)  # the library prints
import msgq
from msgq.visionipc import VisionIpcClient, VisionIpcServer
for line in sys.stdin:
    answer = None
    exec(eval(line))
    print(repr(answer), file=answers, flush=True)
"""


class Peer(contextlib.AbstractContextManager):
    def __init__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.popen = subprocess.Popen([sys.executable, "-c", _SERVE], text=True, **pipes)

    def do(self, code):
        print(repr(code), file=self.popen.stdin, flush=True)
        answer = self.popen.stdout.readline()
        assert answer, f"the peer ended with {self.popen.wait()}"
        return ast.literal_eval(answer)

    def ask(self, expression):
        return self.do(f"answer = {expression}")

    def __exit__(self, *_):
        self.popen.kill()
        self.popen.communicate()


@contextlib.contextmanager
def private_prefix(monkeypatch):
    """The folder of an msgq bus that nothing else uses."""
    monkeypatch.setenv("OPENPILOT_PREFIX", prefix := f"test{os.getpid()}{secrets.token_hex(2)}")
    (folder := Path(f"/dev/shm/msgq_{prefix}")).mkdir()
    try:
        yield folder
    finally:
        for made in (folder, folder.with_name(prefix)):
            shutil.rmtree(made, ignore_errors=True)
        Path(f"/tmp/{prefix}_visionipc_camerad").unlink(missing_ok=True)
