"""What Prometheus scrapes from /metrics."""

from collections.abc import Callable, Iterator

from prometheus_client import (
    CONTENT_TYPE_PLAIN_0_0_4,
    CollectorRegistry,
    Counter,
    Histogram,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from logitline.status import FleetStatus

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_FLEET_GAUGES = {
    "open_requests": "Requests that have been admitted and have not ended",
    "queued_requests": "Requests that wait in the router for room on a replica",
    "queued_tokens": "Prompt tokens of the requests that wait in the router",
}
_REPLICA_GAUGES = {
    "in_flight": "Sequences that this router has open on the replica",
    "running": "Sequences of all routers that the replica is computing",
    "waiting": "Sequences of all routers that wait in the replica",
    "pages_used": "KV pages in use",
    "pages_total": "KV pages in all",
}
_REPLICA_COUNTERS = {
    "preemptions": "Sequences that the replica set aside for lack of KV pages",
    "restarts": "Times that the router lost the replica",
}


class Metrics:
    """Each fleet has a registry of its own, because one process may hold several."""

    content_type = CONTENT_TYPE_PLAIN_0_0_4

    def __init__(self, status: Callable[[], FleetStatus]) -> None:
        self._status = status
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

        self.time_to_first_token = self._histogram("time_to_first_token", "From admission to the first token")
        self.inter_token_latency = self._histogram("inter_token_latency", "Between the steps of a sequence")
        self.queue_time = self._histogram("queue", "From admission until a replica has room")
        self.prompt_tokens = self._counter("prompt_tokens", "Prompt tokens of finished sequences")
        self.cached_tokens = self._counter("cached_tokens", "Prompt tokens that came from a prefix cache")
        self.generated_tokens = self._counter("generated_tokens", "Tokens generated")
        self.failovers = self._counter("failovers", "Requests moved away from a replica that was lost")
        outcomes = self._counter("requests", "Requests by how they ended", "outcome")
        self.completed = outcomes.labels("completed")
        self.cancelled = outcomes.labels("cancelled")
        self.failed = outcomes.labels("failed")
        self.refused = outcomes.labels("refused")

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        for name, meaning in _FLEET_GAUGES.items():
            yield GaugeMetricFamily(f"logitline_{name}", meaning, getattr(status, name))
        up = GaugeMetricFamily("logitline_replica_up", "1 if the replica takes requests", labels=["replica"])
        for replica in status.replicas:
            up.add_metric([replica.name], replica.state == "serving")
        yield up
        for kind, meanings in (GaugeMetricFamily, _REPLICA_GAUGES), (CounterMetricFamily, _REPLICA_COUNTERS):
            for name, meaning in meanings.items():
                family = kind(f"logitline_replica_{name}", meaning, labels=["replica"])
                for replica in status.replicas:
                    family.add_metric([replica.name], getattr(replica, name))
                yield family

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"logitline_{name}_seconds", meaning, buckets=_SECONDS, registry=self._registry)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"logitline_{name}", meaning, labels, registry=self._registry)
