"""`modeld doctor`: what would keep a daemon with these settings from serving. It changes nothing."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

from modeld.bus.sockets import Sockets
from modeld.monitor import bus_checks, machine_checks
from modeld.monitor.machine_checks import Caution
from modeld.monitor.watch import Watch
from modeld.settings import Settings
from modeld.util.errors import ModeldError, explain

_STATUS_WAIT_S = 1.5


@dataclass(frozen=True)
class Finding:
    check: str
    verdict: Literal["ok", "warning", "failed"]
    detail: str
    remedy: str = ""


def examine(settings: Settings) -> Iterator[Finding]:
    for name, check in machine_checks.CHECKS.items():
        yield _finding(name, partial(check, settings))
    with Sockets(settings.endpoints, listen_only=True) as sockets:
        status = Watch(sockets, timings=False).await_status(_STATUS_WAIT_S)
        yield _finding("ports", partial(bus_checks.ports, settings, status))
        remote = settings.remote_endpoints
        yield _finding(
            "camera", partial(bus_checks.remote_camera, remote) if remote else partial(bus_checks.camera, sockets)
        )
        yield _finding("calibration", partial(bus_checks.calibration, settings, sockets))
        yield _finding("daemon", partial(bus_checks.daemon, status))


def _finding(name: str, check: Callable[[], str]) -> Finding:
    """A check says what it found, or raises an error of the usual form: the cause, a semicolon, the remedy."""
    try:
        return Finding(name, "ok", check())
    except ModeldError as error:
        cause, _, remedy = str(error).rpartition("; ")
        verdict: Literal["warning", "failed"] = "warning" if isinstance(error, Caution) else "failed"
        return Finding(name, verdict, cause, remedy) if cause else Finding(name, verdict, remedy)
    except OSError as error:
        return Finding(name, "failed", explain(error), "mend that path, or run doctor as the service's user")
