"""Writes tests/stored/RELEASE with a checkout of that release: python -m tests.release.write CHECKOUT [PART...]"""

import json
import lzma
import os
import shutil
import signal
import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import zstandard

from modeld_msgs import encode
from tests.release.outputs import CASES, DRIVE, FAULT_DRIVE, PATHS, model_flags, serve, times_ns
from tests.release.product import DRIVER, HEIGHT, NARROW, STORED, WIDE, WIDTH, Daemon, Product
from tests.release.surface import SURFACES
from tests.release.test_files import CATALOG, models_reports, unpacked
from tests.support.echo import failing_after, layers
from tests.support.hub import Hub


def write_drive(_):
    """`DRIVE`, as a comma device records it."""
    (folder := STORED / "drive--0").mkdir(parents=True, exist_ok=True)
    cameras = {NARROW: ("fcamera", "road"), WIDE: ("ecamera", "wideRoad"), DRIVER: ("dcamera", "driver")}
    for stream, (name, _) in cameras.items():
        with av.open(str(folder / f"{name}.hevc"), "w", format="hevc") as file:
            options = {"x265-params": "log-level=none:bframes=0:keyint=20:info=0"}
            video = file.add_stream("libx265", 20, options, width=WIDTH, height=HEIGHT)
            for frame_id in DRIVE.frame_ids:
                file.mux(video.encode(av.VideoFrame.from_ndarray(DRIVE.picture(stream, frame_id), format="nv12")))
            file.mux(video.encode(None))
    events = [encode("initData", {"deviceType": "tizi"}, time_ns=times_ns(0)[1])]
    for position, frame_id in enumerate(DRIVE.frame_ids):
        sof_ns, eof_ns = times_ns(frame_id)
        events += [encode(*message, time_ns=sof_ns) for message in DRIVE.messages.get(frame_id, {}).items()]
        stamp = {"frameId": frame_id, "timestampSof": sof_ns, "timestampEof": eof_ns}
        for _, camera in cameras.values():
            events.append(encode(f"{camera}CameraState", stamp | {"sensor": "ox03c10"}, time_ns=eof_ns + 1))
            events.append(encode(f"{camera}EncodeIdx", stamp | {"segmentId": position}, time_ns=eof_ns + 2))
    (folder / "rlog.zst").write_bytes(zstandard.compress(b"".join(events)))


def write_faults(product):
    (STORED / "faults").mkdir(exist_ok=True)
    for case in CASES.values():
        flags, folder = model_flags(product, case, driver=False), product.folder / "home" / "faults"
        with Daemon(product, *flags, MODELD_MANAGER=False, MODELD_FAULT_SECONDS=1) as daemon:
            serve(daemon, FAULT_DRIVE)
            daemon.tell({"carState": {"vEgo": 22}})  # gives the recorder time for the last frame
            os.kill(daemon.status.models[0].pid, signal.SIGKILL)
            daemon.wait(lambda folder=folder: any(folder.glob("fault-*.npz")))
        shutil.move(next(folder.glob("fault-*.npz")), STORED / "faults" / f"{case.layout}.npz")


def write_outputs(product):
    (STORED / "outputs").mkdir(exist_ok=True)

    def write(case):
        _keep(f"outputs/{case.layout}", {name: run(product, case) for name, run in PATHS.items()})

    with ThreadPoolExecutor(3) as pool:  # a live drive mostly waits
        list(pool.map(write, CASES.values()))


def write_surface(product):
    (STORED / "surface").mkdir(exist_ok=True)
    for name, lines in SURFACES.items():
        (folder := product.folder / name).mkdir()
        text = "".join(f"{line}\n" for line in sorted(set(lines(Product(folder, product.checkout)))))
        (STORED / "surface" / f"{name}.txt").write_text(text)


def write_home(product):
    """A store with a pinned model, one pinned at its first fetch, a bundle and an unused one. Three were chosen."""
    with Hub(product.folder) as hub:
        for seed, name in enumerate(("pinned", "unpinned", "unused")):
            more = f'behaviour = {{ version = "2026-01", lateral_smoothing = 0.{seed + 1} }}'
            hub.add_model(name, _small_model(product, seed), pinned=name != "unpinned", more=more)
        hub.add_bundle("bundle", _small_model(product, 3))
        (product.folder / "bundles.json").write_bytes(
            hub.documents["/catalog/models.json"].replace(hub.url.encode(), b"")
        )
        online = {key: value for key, value in hub.environment.items() if key != "MODELD_BUNDLE_CATALOG"}
        product("models", "pull", "pinned", "unpinned", "unused", "sp-bundle", **online)
    for name in ("pinned", "unpinned", "sp-bundle"):
        product("models", "use", name, **CATALOG)
        with Daemon(product, MODELD_PROBATION=0.1, **CATALOG) as daemon:
            serve(daemon, FAULT_DRIVE)
    _pack(product, "home", "home/choice.json", "home/store", "params", "catalog.toml", "bundles.json")
    with tempfile.TemporaryDirectory() as folder:
        _keep("models", models_reports(Product(unpacked(Path(folder), "home").folder, product.checkout)))


def write_tuned(product):
    layers(product.folder / "model.onnx", 1)
    product("compile", "model.onnx", "--engine", "tinygrad", "--tune", "--trials", 2)
    _pack(product, "tuned", "home/tuned", "model.onnx")


def write_results(product):
    drive = shutil.copytree(STORED / "drive--0", product.folder / "drive--0")
    product("replay", drive, "--model", "sample", "--frames", "0:3", "--out", "replayed")
    product("compare", "sample", "sample", drive, "--out", "compared")
    _pack(product, "results", "replayed", "compared")
    _keep("log", [json.loads(line) for line in product("log", "replayed/drive--0").splitlines()])
    flags = model_flags(product, CASES["stateful"], driver=False)[:2]
    product("bench", *flags, "--frames", 2, "--plain", "--against", "onnxruntime", "--out", STORED / "bench.json")


def _small_model(product, seed):
    """A few kilobytes, where a tiny stand-in has a megabyte."""
    path = failing_after(product.folder / "model.onnx", 1000 + seed)
    return {"driving_supercombo.onnx": path.read_bytes()}


def _pack(product, name, *paths):
    """An archive keeps the links and the empty folders, which git would not."""
    with tarfile.open(STORED / f"{name}.tar.xz", "w:xz") as archive:
        for path in paths:
            archive.add(product.folder / path, path, filter=_anonymous)


def _anonymous(entry):
    entry.uname = entry.gname = ""
    return entry


def _keep(name, value):
    (STORED / f"{name}.json.xz").write_bytes(lzma.compress(json.dumps(value, indent=0).encode()))


_WRITERS = write_drive, write_faults, write_outputs, write_home, write_tuned, write_results, write_surface
PARTS = {write.__name__.removeprefix("write_"): write for write in _WRITERS}

if __name__ == "__main__":
    for part in sys.argv[2:] or PARTS:
        with tempfile.TemporaryDirectory(prefix="modeld-") as temporary:
            PARTS[part](Product(Path(temporary), Path(sys.argv[1]).resolve()))
