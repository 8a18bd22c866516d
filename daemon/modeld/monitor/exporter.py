"""The metrics' process. It is one more subscriber to the bus, so nothing that a scraper does can reach a frame."""

import logging
import socket

from prometheus_client import CollectorRegistry, disable_created_metrics, start_http_server

from modeld.bus.sockets import Sockets
from modeld.monitor.metrics import Metrics
from modeld.monitor.watch import Watch
from modeld.settings import Settings
from modeld.util.errors import ModeldError
from modeld.util.logs import logging_to
from modeld.util.process import BEAT_S, Parent

_HOST = "127.0.0.1"
_SCRAPE_TIMEOUT_S = 10

log = logging.getLogger(__name__)


def _serve(metrics: Metrics, port: int) -> None:
    disable_created_metrics()  # type: ignore[no-untyped-call]
    (registry := CollectorRegistry()).register(metrics)
    socket.setdefaulttimeout(_SCRAPE_TIMEOUT_S)  # or each stalled scraper would keep a thread for good
    try:
        server, _ = start_http_server(port, _HOST, registry)
    except OSError as error:
        remedy = "free it, or set another `metrics_port`"
        raise ModeldError(f"cannot serve metrics on port {port}: {error.strerror}; {remedy}") from error
    server.handle_error = lambda *_: None  # type: ignore[method-assign]  # a scraper's time-out is no traceback of ours
    log.info("serving metrics at http://%s:%d/metrics", _HOST, port)


@logging_to(logging.StreamHandler())
def main(loop: Parent) -> None:
    if not isinstance(settings := loop.receive()[0], Settings) or not settings.metrics_port:
        return
    with Sockets(settings.endpoints) as sockets:
        watch = Watch(sockets)
        _serve(metrics := Metrics(lambda: watch.status), settings.metrics_port)
        while True:
            loop.beat()
            for timing in watch.listen(BEAT_S):
                metrics.observe(timing)
