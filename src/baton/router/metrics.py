"""The router's own Prometheus metrics, under the names of SGLang's router where it has them."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from baton.router.fleet.fleet import Fleet
from baton.router.proxy.history import RequestRecord

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]

disable_created_metrics()  # type: ignore[no-untyped-call]


class RouterMetrics(Collector):
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._registry = CollectorRegistry()
        self._registry.register(self)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, registry=self._registry)

        def histogram(name: str, text: str, *labels: str) -> Histogram:
            return Histogram(name, text, labels, registry=self._registry, buckets=_SECONDS)

        self._requests = counter("smg_http_requests_total", "Requests that have ended.", "method", "path", "status")
        self._duration = histogram("smg_http_request_duration_seconds", "Until a reply's end.", "method", "path")
        self._first_token = histogram("smg_router_ttft_seconds", "From a request's arrival to its first token.")
        self._retries = counter("smg_worker_retries_total", "Attempts after a request's first.")
        self._failovers = counter("baton:router_failovers_total", "Retries after a worker was lost in mid-request.")
        self._handoffs = counter("baton:router_handoffs_total", "Requests that a prefill-decode pair has served.")
        self._slo = counter("baton:router_slo_requests_total", "Requests that were judged by --slo.", "result")

    def count_response(self, method: str, path: str, status: int, duration_s: float) -> None:
        self._requests.labels(method, path, status).inc()
        self._duration.labels(method, path).observe(duration_s)

    def count_answer(self, record: RequestRecord) -> None:
        if record.first_token_s is not None:
            self._first_token.observe(record.first_token_s)
        self._retries.inc(record.retries)
        self._failovers.inc(record.failovers)
        self._handoffs.inc(record.prefill_share is not None)
        if record.meets_slo is not None:
            self._slo.labels("met" if record.meets_slo else "missed").inc()

    def text(self) -> str:
        return generate_latest(self._registry).decode()

    def collect(self) -> Iterator[Metric]:
        """These come from the router's own records, so a dead worker has them too."""
        labels = ["worker", "worker_type"]
        health = GaugeMetricFamily("smg_worker_health", "Whether a worker answers its health checks.", labels=labels)
        active = GaugeMetricFamily("smg_worker_requests_active", "This router's requests on a worker.", labels=labels)
        serving = GaugeMetricFamily("baton:worker_in_rotation", "Whether a worker gets requests.", labels=labels)
        outages = CounterMetricFamily("baton:worker_outages_total", "Times that a worker was lost.", labels=labels)
        families: list[GaugeMetricFamily | CounterMetricFamily] = [health, active, serving, outages]
        for worker in self._fleet.workers:
            values = worker.is_up, worker.in_flight, not self._fleet.problem_of(worker), worker.outages
            for family, value in zip(families, values, strict=True):
                family.add_metric([worker.url, worker.role], value)
        yield from families
