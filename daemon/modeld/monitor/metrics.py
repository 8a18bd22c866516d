"""The Prometheus exporter. It is a separate process that subscribes to the bus, so a scraper cannot delay a frame."""

import logging
import socket
from collections.abc import Callable, Iterable, Iterator

from prometheus_client import CollectorRegistry, Histogram, disable_created_metrics, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from modeld.bus.sockets import Sockets
from modeld.core.timing import CAUSES, STAGES
from modeld.live.status import PROBLEM_KINDS
from modeld.monitor.status import Status, StatusSubscriber, Timing
from modeld.settings import Settings
from modeld.util.errors import ModeldError
from modeld.util.logs import logging_to
from modeld.util.process import BEAT_S, Parent
from modeld_msgs import schema

_BUCKETS_S = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25)
_STATES = tuple(schema("modeld").ModeldStatus.State.schema.enumerants)
_HOST = "127.0.0.1"
_SCRAPE_TIMEOUT_S = 10

log = logging.getLogger(__name__)

Samples = Iterable[tuple[tuple[str, ...], float]]


class Metrics(Collector):
    """Counts come from the status, so they are right even if this process misses a timing."""

    def __init__(self, status: Callable[[], Status | None]) -> None:
        self._status = status
        self._latency = Histogram(
            "modeld_latency_seconds", "From a frame's packet to its modelV2.", buckets=_BUCKETS_S, registry=None
        )
        self._stages = Histogram(
            "modeld_stage_seconds", "The stages of that latency.", ["stage"], buckets=_BUCKETS_S, registry=None
        )

    def observe(self, timing: Timing) -> None:
        self._latency.observe(timing.latency)
        for stage in STAGES:
            self._stages.labels(stage).observe(getattr(timing, stage))

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        yield GaugeMetricFamily("modeld_up", "Whether the loop is sending its status.", status is not None)
        yield GaugeMetricFamily(
            "modeld_healthy", "Whether outputs are valid and there is no problem.", bool(status and status.healthy)
        )
        yield from self._latency.collect()
        yield from self._stages.collect()
        if status is not None:
            yield from _counters(status)
            yield from _gauges(status)


def _counters(status: Status) -> Iterator[Metric]:
    yield CounterMetricFamily("modeld_frames_published", "Frames that gave a modelV2.", status.published)
    yield CounterMetricFamily("modeld_worker_failures", "Crashes, hangs and non-finite outputs.", status.failures)
    for name, meaning in (("late", "Frames that were late or invalid."), ("dropped", "Frames with no output.")):
        counter = CounterMetricFamily(f"modeld_frames_{name}", meaning, labels=["cause"])
        for cause in CAUSES:
            counter.add_metric([cause], getattr(getattr(status, name), cause))
        yield counter


def _gauges(status: Status) -> Iterator[Metric]:
    serving = [model for model in status.models if model.serving]
    yield GaugeMetricFamily("modeld_uptime_seconds", "Seconds since the daemon started.", status.uptime)
    yield _gauge("state", "1 for the present state.", "state", (((s,), status.state == s) for s in _STATES))
    yield _gauge(
        "problems",
        "How many problems of each kind there are now.",
        "kind",
        (((kind,), sum(problem.kind == kind for problem in status.problems)) for kind in PROBLEM_KINDS),
    )
    yield _gauge(
        "picture_warning",
        "1 for each camera whose picture is black or frozen.",
        "camera kind",
        (((warning.camera, warning.kind), 1) for warning in status.pictureWarnings),
    )
    yield _gauge(
        "model_info",
        "The model that serves.",
        "name role sha256 engine device toy",
        (((m.name, m.role, m.sha256, m.engine, m.device, m.toy), 1) for m in serving),
    )
    yield _gauge(
        "history_ratio",
        "How full the serving model's history is.",
        "",
        (((), m.historyFrames / m.historyNeeded if m.historyNeeded else 1) for m in serving),
    )
    yield _gauge(
        "input_state",
        "1 for each input's state.",
        "service state",
        (((i.service, i.state), 1) for i in status.inputs),
    )
    yield _gauge(
        "swap_info",
        "The latest request for a model.",
        "name phase",
        (((swap.name, swap.phase), 1) for swap in status.swaps[:1]),
    )


def _gauge(name: str, meaning: str, labels: str, samples: Samples) -> Metric:
    gauge = GaugeMetricFamily(f"modeld_{name}", meaning, labels=labels.split())
    for values, value in samples:
        gauge.add_metric(values, value)
    return gauge


def _serve(metrics: Metrics, port: int) -> None:
    disable_created_metrics()  # type: ignore[no-untyped-call]
    (registry := CollectorRegistry()).register(metrics)
    socket.setdefaulttimeout(_SCRAPE_TIMEOUT_S)  # or each stalled scraper would keep a thread forever
    try:
        server, _ = start_http_server(port, _HOST, registry)
    except OSError as error:
        remedy = "free it, or set another `metrics_port`"
        raise ModeldError(f"cannot serve metrics on port {port}: {error.strerror}; {remedy}") from error
    server.handle_error = lambda *_: None  # type: ignore[method-assign]  # no traceback when a scraper times out
    log.info("serving metrics at http://%s:%d/metrics", _HOST, port)


@logging_to(logging.StreamHandler())
def main(loop: Parent) -> None:
    if not isinstance(settings := loop.receive()[0], Settings) or not settings.metrics_port:
        return
    with Sockets(settings.endpoints) as sockets:
        subscriber = StatusSubscriber(sockets)
        _serve(metrics := Metrics(lambda: subscriber.status), settings.metrics_port)
        while True:
            loop.beat()
            for timing in subscriber.listen(BEAT_S):
                metrics.observe(timing)
