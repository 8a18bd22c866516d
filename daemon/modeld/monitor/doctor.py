"""`modeld doctor`: finds what would stop a daemon with these settings from serving. It changes nothing."""

import os
import pwd
import shutil
import socket
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import zmq

from modeld.bus.encode_data import VIDEO_SERVICES
from modeld.bus.inputs import INPUT_PARAMS, apply_car_params, apply_event, apply_params
from modeld.bus.msgq import MsgqContext
from modeld.bus.outputs import DRIVER_SERVICE, OUTPUT_SERVICES, TIMING_SERVICE
from modeld.bus.params import Params
from modeld.bus.sockets import Sockets, receive
from modeld.bus.visionipc import fetch_streams, socket_path
from modeld.core.geometry import Stream
from modeld.engines.compiling.compiler import architecture
from modeld.engines.cuda import driver
from modeld.engines.cuda.toolkit import NoCompiler
from modeld.engines.devices import check_device, hardware_name, preferred_target, prepare_tinygrad
from modeld.engines.registry import may_use_gpu
from modeld.live.cameras import ROAD_STREAMS
from modeld.live.scheduling import PRIORITY_REMEDY, listed
from modeld.live.status import STATUS_SERVICE
from modeld.models.reader import read_contract
from modeld.monitor.status import Status, StatusSubscriber
from modeld.selection import current_choice
from modeld.settings import Settings
from modeld.store.catalogs import Catalogs
from modeld.store.entry import Entry, LocalModel, Model
from modeld.store.operation import Operation
from modeld.store.sources import local_path
from modeld.store.store import Store
from modeld.util.errors import InputError, ModeldError, did_you_mean, explain, first_line
from modeld_msgs import Bus, MessageError

_STATUS_WAIT_S = 1.5
_LISTEN_S = 1.5
_IPV4 = Path("/proc/sys/net/ipv4")
_LEAST_FREE_BYTES, _ENOUGH_FREE_BYTES = 200e6, 4e9


@dataclass(frozen=True)
class Finding:
    check: str
    verdict: Literal["ok", "warning", "failed"]
    detail: str
    remedy: str = ""


def examine(settings: Settings) -> Iterator[Finding]:
    for check in (gpu, compiler, scheduling, params, store, model, disk):
        yield _finding(check.__name__, partial(check, settings))
    with Sockets(settings.endpoints, listen_only=True) as sockets:
        status = StatusSubscriber(sockets, timings=False).await_status(_STATUS_WAIT_S)
        yield _finding("ports", partial(ports, settings, status))
        remote = settings.remote_endpoints
        yield _finding("camera", partial(remote_camera, remote) if remote else partial(camera, sockets))
        yield _finding("calibration", partial(calibration, settings, sockets))
        yield _finding("daemon", partial(daemon, status))


def _finding(name: str, check: Callable[[], str]) -> Finding:
    """A check returns what it found, or raises an error in the usual form: cause; remedy."""
    try:
        return Finding(name, "ok", check())
    except ModeldError as error:
        cause, _, remedy = str(error).rpartition("; ")
        verdict: Literal["warning", "failed"] = "warning" if isinstance(error, CheckWarning) else "failed"
        return Finding(name, verdict, cause, remedy) if cause else Finding(name, verdict, remedy)
    except OSError as error:
        return Finding(name, "failed", explain(error), "fix that path, or run doctor as the service's user")


class CheckWarning(ModeldError):
    """The daemon would run, but perhaps not as intended."""


def gpu(settings: Settings) -> str:
    target = preferred_target(settings.engine_options)
    if target.device == "CPU" and settings.device.lower() == "auto" and may_use_gpu(settings.engine):
        raise CheckWarning("none was found, so models run on the CPU; install its driver, or set `device` to cpu")
    if target.device != "CPU":
        with tempfile.TemporaryDirectory() as scratch:
            architecture(target, Path(scratch))  # opens it
    cuda = "" if target.cuda_ordinal is None else f", whose driver supports CUDA {driver.version()}"
    return f"{target.engine} on {hardware_name(target)}{cuda}"


def compiler(settings: Settings) -> str:
    if not (target := preferred_target(settings.engine_options)).spec.compiles:
        return f"{target.engine} needs none"
    with tempfile.TemporaryDirectory() as scratch:  # not the home, in which root would leave files of its own
        arch = architecture(target, Path(scratch))
        if target.cuda_ordinal is None:
            return f"tinygrad has one for {target.with_architecture(arch)}"
        prepare_tinygrad(Path(scratch))
        from modeld.engines.cuda.build import prepare_nvrtc

        try:
            toolkit = prepare_nvrtc(target.cuda_ordinal)
        except NoCompiler as error:
            if check_device(settings.engine_options) != "AUTO":
                raise
            raise CheckWarning(f"a model that is not yet built will run on the CPU, because modeld {error}") from error
    return f"{toolkit} compiles for {arch}, with the headers in {toolkit.root}/include"


def scheduling(settings: Settings) -> str:
    if absent := set(settings.cores) - (usable := os.sched_getaffinity(0)):
        raise CheckWarning(f"core {listed(absent)} cannot be used; choose `cores` from {listed(usable)}")
    if priority := settings.realtime_priority:
        try:
            with ThreadPoolExecutor(1) as thread:  # the priority ends with it
                thread.submit(os.sched_setscheduler, 0, os.SCHED_FIFO, os.sched_param(priority)).result()
        except PermissionError as error:
            raise CheckWarning(f"real-time priority {priority} is not permitted here; {PRIORITY_REMEDY}") from error
    cores = f"cores {listed(settings.cores)}" if settings.cores else "any core"
    return f"{cores}, at {f'real-time priority {priority}' if priority else 'ordinary priority'}"


def params(settings: Settings) -> str:
    store, vehicle = Params(settings.params_root), settings.vehicle
    _check_writable(store.folder, "params_root")
    try:
        apply_params(vehicle, {key: store.get(key) for key in INPUT_PARAMS})
        if (car_params := store.get("CarParams")) is None:
            return f"{store.folder}, without CarParams: the longitudinal delay is {vehicle.longitudinal_delay_s:g} s"
        apply_car_params(vehicle, car_params)
    except InputError as error:
        raise CheckWarning(f"{error}; correct it with `modeld params put`") from error
    except MessageError as error:
        raise CheckWarning(f"CarParams is ignored, since {error}; remove it with `modeld params rm`") from error
    return f"{store.folder}, with CarParams"


def store(settings: Settings) -> str:
    _check_writable(settings.home, "home")
    stored = Store(settings.home, settings.sources)
    for entry in (entries := stored.entries()):
        for fault in stored.faults(entry, Operation()):
            raise ModeldError(f"{entry.id} is damaged: {fault}; run `modeld models verify`")
    if len(stored.keys()) > len(entries):
        raise CheckWarning("a stored model's record is lost; run `modeld models verify`")
    return f"{settings.home}, with {', '.join(entry.id for entry in entries) or 'no model'} in it"


def model(settings: Settings) -> str:
    if settings.driver_model and (path := local_path(settings.driver_model)):
        read_contract(path, driver=True)
    if settings.fallback:
        check_device(settings.fallback_options)
        if path := local_path(settings.fallback):
            read_contract(path, driver=False)
    if isinstance(chosen := _starting_model(settings), Entry):
        if not Store(settings.home, settings.sources).folder(chosen).exists():
            raise CheckWarning(
                f"{chosen.id} is not stored, so a start needs the network; `modeld models pull {chosen.id}`"
            )
        return f"{chosen.id}, which is stored"
    contract = read_contract(chosen.path, behaviour=settings.behaviour, driver=False)
    if contract.toy:
        raise CheckWarning(f"{contract.name} is {contract.toy}; choose a trained model for anything but a trial")
    return f"{contract.name}, of the {contract.family} family"


def disk(settings: Settings) -> str:
    free, folder = min((shutil.disk_usage(_nearest(path)).free, path) for path in (settings.home, settings.params_root))
    found = f"{free / 1e9:.1f} GB free for {folder}"
    if free < _ENOUGH_FREE_BYTES:
        kind = ModeldError if free < _LEAST_FREE_BYTES else CheckWarning
        raise kind(f"only {found}, and a big model with its build takes 4; free some, as with `modeld models prune`")
    return found


def _check_writable(folder: Path, setting: str) -> None:
    """If the folder does not exist yet, checks that it can be created."""
    if not (existing := _nearest(folder)).is_dir():
        raise ModeldError(f"{existing} is not a folder; move it away, or set another `{setting}`")
    if not os.access(existing, os.R_OK | os.W_OK | os.X_OK):
        owner = next((user.pw_name for user in pwd.getpwall() if user.pw_uid == existing.stat().st_uid), "another user")
        raise ModeldError(f"cannot write in {existing}; run as its owner, {owner}, or set another `{setting}`")


def _nearest(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if os.path.exists(folder))  # noqa: PTH110 (it never raises)


def _starting_model(settings: Settings) -> Model:
    """The model that the daemon would start with, found without the network."""
    catalogs = Catalogs(settings.home, settings.sources)
    if not settings.model:
        chosen = current_choice(settings, catalogs.official).candidates(None)
        return chosen[0].model if chosen else catalogs.official.default_entry
    if path := local_path(settings.model):
        return LocalModel(path=path)
    known = {name: entry for entry in catalogs.known_bundles() for name in (entry.id, entry.ref) if name}
    if not (entry := catalogs.official.get(settings.model) or known.get(settings.model)):
        guess = did_you_mean(settings.model, [*known, *(entry.id for entry in catalogs.official.models)])
        raise CheckWarning(f"{settings.model} is neither a file nor in a catalog that is kept here; {guess}")
    return entry


def ports(settings: Settings, status: Status | None) -> str:
    bus = settings.endpoints
    services = [*OUTPUT_SERVICES, TIMING_SERVICE, STATUS_SERVICE, *([DRIVER_SERVICE] if settings.driver_model else [])]
    tcp = [int(endpoint.rpartition(":")[2]) for endpoint in map(bus.endpoint, services) if endpoint.startswith("tcp:")]
    if status is None:
        _try_metrics_port(settings.metrics_port)
        if bus.folder:
            _check_writable(Path(bus.folder), "bus")
        if bus.transport == "msgq":
            _check_queues(map(bus.endpoint, services))
        elif tcp or (bus.folder and Path(bus.folder).exists()):
            with Sockets(bus) as sockets:
                for service in services:
                    sockets.publisher(service)
    found = "no daemon has them" if status is None else f"served by pid {status.pid}"
    if exposed := ",".join(map(str, _exposed(tcp))):
        remedy = f"reserve them, as with `sysctl net.ipv4.ip_local_reserved_ports={exposed}`"
        raise CheckWarning(f"{found}, but any outgoing connection could take one by chance; {remedy}")
    return found


def remote_camera(bus: Bus) -> str:
    with Sockets(bus) as sockets:
        if not sockets.subscriber(VIDEO_SERVICES[Stream.NARROW]).poll(int(1000 * _LISTEN_S)):
            remedy = "check that it sends them, and the `port_scheme` and `renamed_services` settings"
            raise ModeldError(f"no frames come from {bus.address}; {remedy}")
    return f"frames come from {bus.address}"


def camera(sockets: Sockets) -> str:
    sizes, poller = _offered(socket_path(sockets.bus)), sockets.poller()
    streams = {sockets.subscriber("frames", sockets.bus.stream_endpoint(s), latest_only=False): s for s in sizes}
    for subscriber in streams:
        poller.register(subscriber, zmq.POLLIN)
    received, deadline_s = Counter[Stream](), time.monotonic() + _LISTEN_S
    while (left_s := deadline_s - time.monotonic()) > 0:
        received.update(streams[source] for source, _ in poller.poll(int(1000 * left_s) + 1) if receive(source))
    found = ", ".join(f"{stream.name.lower()} {size}" for stream, size in sizes.items())
    if silent := [stream.name.lower() for stream in sizes if not received[stream]]:
        remedy = "check that the camera runs, and that its bus and ports are ours"
        raise ModeldError(f"{found}, but no {' or '.join(silent)} frame came; {remedy}")
    return f"{found}, at about {min(received.values()) / _LISTEN_S:.0f} frames/s"


def _offered(path: Path) -> dict[Stream, str]:
    """The size of each road camera."""
    sizes = {}
    try:
        with ExitStack() as stack:
            for buffers in fetch_streams(path, ROAD_STREAMS, stack):
                sizes[buffers.stream] = f"{buffers.layout.width}x{buffers.layout.height}"
    except PermissionError as error:
        raise ModeldError(f"this user may not open {path}; run modeld as the camera server's user") from error
    except (FileNotFoundError, ConnectionError) as error:
        raise ModeldError(f"there is no camera server at {path}; start camerad, or `modeld feed`") from error
    except (OSError, InputError) as error:
        raise ModeldError(f"camera server at {path}: {first_line(error)}; restart it") from error
    if not sizes:
        raise ModeldError(f"the server at {path} offers no road camera; see its own log")
    return sizes


def calibration(settings: Settings, sockets: Sockets) -> str:
    if settings.calibrate:
        return "estimated by the daemon itself"
    vehicle = settings.vehicle
    if vehicle.calibration is None:
        subscriber = sockets.subscriber("liveCalibration", also=settings.remote_endpoints)
        (poller := sockets.poller()).register(subscriber, zmq.POLLIN)
        remedy = "start calibrationd, check `renamed_services`, or set `calibration` or `calibrate`"
        if not (poller.poll(int(1000 * _LISTEN_S)) and (data := receive(subscriber))):
            raise ModeldError(f"no liveCalibration came, so outputs would be marked invalid; {remedy}")
        try:
            apply_event(vehicle, "liveCalibration", data)
        except MessageError as error:
            raise ModeldError(f"liveCalibration is ignored, since {error}; {remedy}") from error
    angles = ",".join(f"{angle:.4f}" for angle in vehicle.calibration or ())
    return f"{angles}, from {'the settings' if settings.calibration else 'liveCalibration'}"


def daemon(status: Status | None) -> str:
    if status is not None and not status.healthy:
        raise CheckWarning(f"{status.summary}; see `modeld status`")
    return "none runs on this bus" if status is None else str(status.summary)


def _check_queues(names: Iterable[str]) -> None:
    with closing(MsgqContext(listen_only=True)) as queues:
        for name in names:
            if process := queues.publisher_of(name):
                raise ModeldError(f"process {process} publishes {name} on msgq; stop it, as with BLOCK=modeld")


def _try_metrics_port(port: int | None) -> None:
    try:
        if port:
            socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise ModeldError(f"cannot serve metrics on port {port}; free it, or set another `metrics_port`") from error


def _exposed(ports: Iterable[int]) -> list[int]:
    """The ports that the kernel may give to an outgoing connection."""
    with suppress(OSError, ValueError):
        low, high = map(int, (_IPV4 / "ip_local_port_range").read_text().split())
        spans = [item.split("-") for item in (_IPV4 / "ip_local_reserved_ports").read_text().replace(",", " ").split()]
        reserved = {port for span in spans for port in range(int(span[0]), int(span[-1]) + 1)}
        return sorted(port for port in ports if low <= port <= high and port not in reserved)
    return []
