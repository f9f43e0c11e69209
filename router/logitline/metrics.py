"""What Prometheus scrapes from /metrics."""

import time
from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import accumulate

from prometheus_client import (
    CONTENT_TYPE_PLAIN_0_0_4,
    CollectorRegistry,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from logitline.status import FleetStatus

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_BOUNDS = (*(str(float(bound)) for bound in _SECONDS), "+Inf")
_COUNTERS = {
    "prompt_tokens": "Prompt tokens of finished sequences",
    "cached_tokens": "Prompt tokens that came from a prefix cache",
    "generated_tokens": "Tokens generated",
    "failovers": "Requests moved away from a replica that was lost",
}
_OUTCOMES = ("completed", "cancelled", "failed", "refused")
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


class Durations:
    """A histogram."""

    def __init__(self, name: str, meaning: str) -> None:
        self._name, self._meaning = f"logitline_{name}_seconds", meaning
        self._counts = [0] * len(_BOUNDS)
        self._sum = 0.0

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(_SECONDS, seconds)] += 1
        self._sum += seconds

    def family(self, created: float) -> Metric:
        buckets = list(zip(_BOUNDS, accumulate(self._counts), strict=True))
        family = HistogramMetricFamily(self._name, self._meaning, buckets, self._sum)
        family.add_sample(f"{self._name}_created", {}, created)
        return family


class Metrics:
    """Plain numbers, which only the fleet's event loop changes: the library's own take a lock each time.

    Each fleet has a registry of its own, because one process may hold several.
    """

    content_type = CONTENT_TYPE_PLAIN_0_0_4

    def __init__(self, status: Callable[[], FleetStatus]) -> None:
        self._status = status
        self._created = time.time()
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

        self.time_to_first_token = Durations("time_to_first_token", "From admission to the first token")
        self.inter_token_latency = Durations("inter_token_latency", "Between the steps of a sequence")
        self.queue_time = Durations("queue", "From admission until a replica has room")
        self.prompt_tokens = self.cached_tokens = self.generated_tokens = self.failovers = 0
        self.completed = self.cancelled = self.failed = self.refused = 0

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
        for durations in self.time_to_first_token, self.inter_token_latency, self.queue_time:
            yield durations.family(self._created)
        for name, meaning in _COUNTERS.items():
            yield CounterMetricFamily(
                f"logitline_{name}", meaning, getattr(self, name), created=self._created
            )
        requests = CounterMetricFamily("logitline_requests", "Requests by how they ended", labels=["outcome"])
        for outcome in _OUTCOMES:
            requests.add_metric([outcome], getattr(self, outcome), self._created)
        yield requests
