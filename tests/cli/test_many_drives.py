"""`--jobs` and `--ray`: real processes, a real cluster, and a worker that is killed."""

import contextlib
import json
import os
import shutil
import signal
import socket
import threading
from pathlib import Path

import inotify_simple
import numpy as np
import pytest

from modeld.recordings.base import Diagnostics
from modeld.recordings.logs import read_log
from modeld_msgs import decode, service_of
from tests.support.cluster import two_nodes
from tests.support.data import reference
from tests.support.processes import TIMEOUT_S, Processes, children
from tests.support.recordings import segment_events, write_log, write_segment

pytestmark = pytest.mark.xdist_group("many drives")

SEGMENTS = {"r--0": range(330), "r--1": range(330, 340), "r--2": range(340, 350)}
"""The second's lead-in starts within the first, and the third's spans two."""
TOLERANCE, FED_BACK_TOLERANCE = 1e-6, 1e-2
"""As docs/replay.md states them. A network that is fed its own outputs never quite forgets its start."""


def outputs(folder):
    """Every number of a segment's `modelV2`, but for the step's time."""

    def numbers(value):
        if isinstance(value, dict | list):
            for item in value.values() if isinstance(value, dict) else value:
                yield from numbers(item)
        else:
            yield sum(value.encode()) if isinstance(value, str) else value

    events = (
        event for event in map(decode, read_log(folder / "rlog.zst", Diagnostics())) if service_of(event) == "modelV2"
    )
    rows = [list(numbers(event.modelV2.to_dict() | {"modelExecutionTime": 0})) for event in events]
    return np.nan_to_num(rows, nan=-1)  # old releases' line times end in NaN, which must be in the same places


def difference(folder, serial, names=("r--1", "r--2")):
    return max(abs(outputs(folder / name) - outputs(serial / name)).max() for name in names)


@pytest.fixture(scope="module")
def route(tmp_path_factory, standin):
    """The arguments that replay it, and the folder of a serial run."""
    folder = tmp_path_factory.mktemp("route")
    for number, (name, ids) in enumerate(SEGMENTS.items()):
        events = segment_events(ids, number, speed=lambda frame_id: 10 + frame_id / 50)
        write_segment(folder / "in" / name, ids, size=(96, 64), videos=["fcamera.hevc"], events=events)
    arguments = "replay", folder / "in", "--model", standin(), "--device", "cpu", "--json"
    with Processes({}) as modeld:
        modeld(*arguments, "--out", folder / "serial")
    return arguments, folder / "serial"


@contextlib.contextmanager
def watching(out):
    """Gives a function that waits for a file to appear in a segment's folder, and returns its name."""
    with inotify_simple.INotify() as watch:
        folders, seen = {}, []
        for name in SEGMENTS:
            (out / name).mkdir(parents=True)
            folders[watch.add_watch(out / name, inotify_simple.flags.CREATE | inotify_simple.flags.MOVED_TO)] = name

        def wait(segment, start):
            while not (found := [name for at, name in seen if at == segment and name.startswith(start)]):
                events = watch.read(1000 * TIMEOUT_S)
                assert events, f"no {start} in {segment}"
                seen.extend((folders[event.wd], event.name) for event in events)
            return found[0]

        yield wait


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def freeze_one_worker(wait, parents):
    """Stops the first segment's worker in mid-segment, until another has done the rest. Returns both."""
    frozen = int(wait("r--0", ".rlog.zst.").split(".")[3])
    assert parent_of(frozen) in parents
    os.kill(frozen, signal.SIGSTOP)
    try:
        wait("r--2", "receipt.json")
    except BaseException:
        os.kill(frozen, signal.SIGKILL)
        raise
    return frozen, int(wait("r--2", ".rlog.zst.").split(".")[3])


def assert_retried(process, out, serial):
    report = json.loads(process.wait().output)
    assert [(each["segment"], each["frames"]) for each in report["segments"]] == [
        (name, len(ids)) for name, ids in SEGMENTS.items()
    ]
    (warning,) = process.warnings
    assert "the worker on r--0" in warning
    assert difference(out, serial) <= TOLERANCE
    last = [list(read_log(folder / "r--0/rlog.zst", Diagnostics()))[-3] for folder in (out, serial)]
    assert last[0] == last[1]  # the retried segment's last odometry, which has all its history in it


def test_jobs_survive_a_killed_worker_and_need_no_ray(modeld, route, tmp_path):
    (arguments, serial), out = route, tmp_path / "out"
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['ray'] = None")
    no_ray = {"PYTHONPATH": os.pathsep.join(filter(None, (str(tmp_path), os.environ.get("PYTHONPATH"))))}
    with watching(out) as wait:
        process = modeld.start(*arguments, "--out", out, "--jobs", 2, **no_ray)
        frozen, _ = freeze_one_worker(wait, [process.pid])
        assert not (out / "r--0/rlog.zst").exists()
        os.kill(frozen, signal.SIGKILL)
    assert_retried(process, out, serial)
    assert sorted(path.name for path in out.glob("*/*")) == ["receipt.json"] * 3 + ["rlog.zst"] * 3
    assert "needs the `ray` extra" in modeld.refuses(*arguments, "--out", out, "--ray", "local", **no_ray)


@pytest.mark.parametrize("victim", ["worker", pytest.param("node", marks=pytest.mark.long)])
def test_a_cluster_of_two_nodes_survives_a_kill(modeld, route, tmp_path, victim):
    arguments, serial = route
    with listening() as (proxy, requests), two_nodes(**proxy) as cluster, watching(tmp_path) as wait:
        process = modeld.start(*arguments, "--out", tmp_path, "--ray", cluster.address, **cluster.variables)
        frozen, other = freeze_one_worker(wait, cluster.raylets)
        assert {parent_of(frozen), parent_of(other)} == set(cluster.raylets)
        if victim == "node":
            os.kill(parent_of(frozen), signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError):
            os.kill(frozen, signal.SIGKILL)
        assert_retried(process, tmp_path, serial)
    assert not requests


@contextlib.contextmanager
def listening():
    """A web proxy that only notes what it is asked for, and the variables that send every request to it."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        requests = []

        def note():
            with contextlib.suppress(OSError):
                while True:
                    with server.accept()[0] as client:
                        requests.append(client.recv(200))

        threading.Thread(target=note, daemon=True).start()
        address = f"http://127.0.0.1:{server.getsockname()[1]}"
        yield {"http_proxy": address, "https_proxy": address, "no_proxy": "127.0.0.1,localhost"}, requests
        server.shutdown(socket.SHUT_RDWR)


@pytest.mark.long
def test_a_local_ray_compares_exactly_as_one_process_does(modeld, route, standin, tmp_path):
    command = "compare", standin(), "sample", route[0][1], "--device", "cpu", "--json"
    serial = json.loads(modeld(*command, "--out", tmp_path / "serial").output)
    with listening() as (proxy, requests):
        shared = json.loads(modeld(*command, "--out", tmp_path / "ray", "--ray", "local", "--exact", **proxy).output)
    for summary in (serial, shared):
        del summary["signals"]["step_time"]
    assert (shared["signals"], shared["frames"], requests) == (serial["signals"], serial["frames"], [])


@pytest.mark.parametrize("stop", [signal.SIGTERM, pytest.param(signal.SIGKILL, marks=pytest.mark.long)])
def test_no_worker_outlives_the_command(modeld, route, tmp_path, stop):
    with watching(tmp_path) as wait:
        process = modeld.start(*route[0], "--out", tmp_path, "--jobs", 2)
        wait("r--0", ".rlog.zst.")
    assert len(children(process.pid)) == 2
    process.popen.send_signal(stop)
    process.wait(-stop if stop == signal.SIGKILL else 128 + stop)  # which waits until they close its pipes too
    assert not (tmp_path / "r--0/receipt.json").exists()


def test_an_address_without_a_cluster_is_refused_at_once(modeld, route, tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        assert "no Ray cluster answers" in modeld.refuses(*route[0], "--out", tmp_path, "--ray", address)


@pytest.mark.long
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("name", ["sample", "tiny", "supercombo-2024-04", "split-2025-03"])
def test_the_tolerance_on_real_footage(modeld, standin, layout, tmp_path, name):
    """Two real minutes, under one drive's frame ids."""
    for number, source in enumerate(("night--1", "snow--1")):
        (folder := tmp_path / "in" / f"r--{number}").mkdir(parents=True)
        shutil.copy(reference(f"data/real/{source}/qcamera.ts"), folder)
        ids = range(1200 * number, 1200 * (number + 1))
        write_log(folder / "rlog.zst", segment_events(ids, number, speed=lambda frame_id: 10 + frame_id / 200))
    model = name if name == "sample" else standin() if name == "tiny" else layout(name)
    command = "replay", tmp_path / "in", "--model", model, "--device", "cpu", "--frames", "500:1400"
    modeld(*command, "--out", tmp_path / "serial")
    modeld(*command, "--out", tmp_path / "split", "--jobs", 2)
    print(f"{name}: {(found := difference(tmp_path / 'split', tmp_path / 'serial', ['r--1'])):.2g}")
    assert found <= (TOLERANCE if name in ("sample", "tiny") else FED_BACK_TOLERANCE)
