"""What `/metrics` shows."""

import math
from collections import deque
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily

from nhlora_hf.serving.versions import Versions

RECENT = 1000  # images, over which the share rejected is taken
SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
NOVELTIES = (0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99)


class Metrics:
    def __init__(self, versions: Versions) -> None:
        own = self._registry = CollectorRegistry()
        self._versions, self._recent = versions, deque[bool](maxlen=RECENT)
        self.requests = Counter("nhlora_requests", "Requests to classify, by status", ["status"], registry=own)
        self.latency = Histogram("nhlora_request_seconds", "Of answered requests", buckets=SECONDS, registry=own)
        self.batches = Histogram("nhlora_batch_size", "Images in a batch", buckets=(1, 2, 4, 8, 16, 32), registry=own)
        self.in_flight = Gauge("nhlora_requests_in_flight", "Being read, waiting or being scored", registry=own)
        self._predictions = Counter("nhlora_predictions", "By likeliest class", ["label"], registry=own)
        self._rejected = Counter("nhlora_rejected", "Images unlike every class", registry=own)
        self._novelty = Histogram("nhlora_novelty", "Of each image", buckets=NOVELTIES, registry=own)
        share = Gauge("nhlora_rejected_share", f"Among the last {RECENT} images", registry=own)
        share.set_function(lambda: sum(self._recent) / max(len(self._recent), 1))
        own.register(self)

    def count(self, label: str, unlike: bool, novelty: float) -> None:
        self._predictions.labels(label).inc()
        self._rejected.inc(unlike)
        self._recent.append(unlike)
        if not math.isnan(novelty):
            self._novelty.observe(novelty)

    def collect(self) -> Iterator[CounterMetricFamily]:
        reloads = CounterMetricFamily("nhlora_reloads", "New versions, by outcome", labels=["outcome"])
        reloads.add_metric(["served"], self._versions.reloads)
        reloads.add_metric(["failed"], self._versions.failures)
        yield reloads

    def text(self) -> bytes:
        return generate_latest(self._registry)
