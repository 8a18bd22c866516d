"""The loop as it runs beside a GPU: deaf to the car and its helpers until a frame is almost due."""

import os
import signal

from tests.live.test_operation import Systemd

# Nothing is quick on two cores. The loop asks just before it dozes.
QUICK = """
import os, sys
if "run" in sys.orig_argv:
    from modeld.live.loop import _Loop
    from modeld.live.worker_client import WorkerClient
    WorkerClient.fast, wait = property(lambda _: True, lambda *_: None), _Loop._wait
    def noting(self, *, cameras_only):
        if cameras_only:
            print("dozing", file=sys.stderr)
        return wait(self, cameras_only=cameras_only)
    _Loop._wait = noting
elif "NOTIFY_SOCKET" in os.environ:
    print("a helper could speak to systemd", file=sys.stderr)
"""


def dozing(d):
    before = d.daemon.log.count("dozing")
    return d.until(lambda: d.daemon.log.count("dozing") > before)


def test_a_dozing_loop_misses_nothing(drive, hub, bus, brief, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(QUICK)
    with Systemd(bus) as systemd:
        hub.environment |= systemd.environment | {"PYTHONPATH": f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}"}
        d = drive("--model", brief("old"), probation=0).warm()
        dozing(d).car.send("liveDelay", {"lateralDelay": 0.3})
        d.wait(lambda: any(i.service == "liveDelay" and i.state == "fresh" for i in d.status.inputs))
        assert dozing(d).swap_to(brief("new", seed=1)).phase == "done"
        d.until(lambda: len(d.status.tenures) == 2)
        assert next(status.tenures[0].frames for status in d.statuses if len(status.tenures) == 2) == 1
        assert d.lost() == []

        os.kill(dozing(d).model("primary").pid, signal.SIGKILL)
        d.wait(lambda: d.status.state == "recovering")
        assert "WATCHDOG=1" in systemd.until("STATUS=serving old.onnx")[-1]
    assert "could speak" not in d.daemon.stop().log
