"""While one model serves alone, the loop puts off its housekeeping. It must miss nothing because of that."""

import os
import signal

from tests.live.test_operation import Systemd

# It runs in the daemon and its children. `fast` is what a worker is on a GPU.
SITE = """
import os, sys
if "run" in sys.orig_argv:
    from modeld.live.worker_client import WorkerClient
    WorkerClient.fast = property(lambda _: True, lambda *_: None)
elif "NOTIFY_SOCKET" in os.environ:
    print("a helper could speak to systemd", file=sys.stderr)
"""


def routine(d):
    return d.until(lambda: d.status.healthy and len(d.status.models) == 1).frames(2)


def test_a_loop_in_its_routine_misses_nothing(drive, hub, bus, brief, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SITE)
    with Systemd(bus) as systemd:
        hub.environment |= systemd.environment | {"PYTHONPATH": f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}"}
        d = drive("--model", brief("old"), probation=0).warm()
        routine(d).car.send("liveDelay", {"lateralDelay": 0.3})
        d.wait(lambda: any(i.service == "liveDelay" and i.state == "fresh" for i in d.status.inputs))
        assert routine(d).swap_to(brief("new", seed=1)).phase == "done"
        d.until(lambda: len(d.status.tenures) == 2)
        assert next(status.tenures[0].frames for status in d.statuses if len(status.tenures) == 2) == 1
        assert d.lost() == []

        os.kill(routine(d).model("primary").pid, signal.SIGKILL)
        d.wait(lambda: d.status.state == "recovering")
        assert "WATCHDOG=1" in systemd.until("STATUS=serving old.onnx")[-1]
    assert "could speak" not in d.daemon.stop().log
