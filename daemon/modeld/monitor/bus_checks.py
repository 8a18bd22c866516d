"""The doctor's checks of the bus, and of who is on it."""

import socket
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import zmq

from modeld.bus.inputs import apply_event
from modeld.bus.msgq import MsgqContext
from modeld.bus.outputs import DRIVER_SERVICE, OUTPUT_SERVICES, TIMING_SERVICE
from modeld.bus.sockets import Sockets, receive
from modeld.bus.video import VIDEO_SERVICES
from modeld.bus.visionipc import fetch_streams, socket_path
from modeld.core.geometry import Stream
from modeld.live.cameras import ROAD_STREAMS
from modeld.live.status import STATUS_SERVICE
from modeld.monitor.machine_checks import Caution, check_writable
from modeld.monitor.watch import Status
from modeld.settings import Settings
from modeld.util.errors import InputError, ModeldError, first_line
from modeld_msgs import Bus, MessageError

_LISTEN_S = 1.5
_IPV4 = Path("/proc/sys/net/ipv4")


def ports(settings: Settings, status: Status | None) -> str:
    bus = settings.endpoints
    services = [*OUTPUT_SERVICES, TIMING_SERVICE, STATUS_SERVICE, *([DRIVER_SERVICE] if settings.driver_model else [])]
    tcp = [int(endpoint.rpartition(":")[2]) for endpoint in map(bus.endpoint, services) if endpoint.startswith("tcp:")]
    if status is None:
        _try_metrics_port(settings.metrics_port)
        if bus.folder:
            check_writable(Path(bus.folder), "bus")
        if bus.transport == "msgq":
            _check_queues(map(bus.endpoint, services))
        elif tcp or (bus.folder and Path(bus.folder).exists()):
            with Sockets(bus) as sockets:
                for service in services:
                    sockets.publisher(service)
    found = "no daemon has them" if status is None else f"served by pid {status.pid}"
    if exposed := ",".join(map(str, _exposed(tcp))):
        remedy = f"reserve them, as with `sysctl net.ipv4.ip_local_reserved_ports={exposed}`"
        raise Caution(f"{found}, but any outgoing connection could take one by chance; {remedy}")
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
    heard, deadline_s = Counter[Stream](), time.monotonic() + _LISTEN_S
    while (left_s := deadline_s - time.monotonic()) > 0:
        heard.update(streams[source] for source, _ in poller.poll(int(1000 * left_s) + 1) if receive(source))
    found = ", ".join(f"{stream.name.lower()} {size}" for stream, size in sizes.items())
    if silent := [stream.name.lower() for stream in sizes if not heard[stream]]:
        remedy = "check that the camera runs, and that its bus and ports are ours"
        raise ModeldError(f"{found}, but no {' or '.join(silent)} frame came; {remedy}")
    return f"{found}, at about {min(heard.values()) / _LISTEN_S:.0f} frames/s"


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
        raise Caution(f"{status.summary}; see `modeld status`")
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
    """Those that the kernel may give to an outgoing connection."""
    with suppress(OSError, ValueError):
        low, high = map(int, (_IPV4 / "ip_local_port_range").read_text().split())
        spans = [item.split("-") for item in (_IPV4 / "ip_local_reserved_ports").read_text().replace(",", " ").split()]
        reserved = {port for span in spans for port in range(int(span[0]), int(span[-1]) + 1)}
        return sorted(port for port in ports if low <= port <= high and port not in reserved)
    return []
