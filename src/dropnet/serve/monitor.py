"""What `/metrics` and `/livez` report. Every label is fixed at the start, none by a request."""

import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.responses import Response

from dropnet.results import Result
from dropnet.serve.refusal import STATUS, Refusal
from dropnet.tagger import Prepared

RECENT_CROPS = 1000
FAILURES_TO_GIVE_UP = 3
_SECONDS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_OUTCOMES = ("judged", "withheld", "failed")


class Monitor:
    def __init__(self, attributes: Mapping[str, Sequence[str]]) -> None:
        """`attributes` holds each model's names, in output order."""
        self._registry = registry = CollectorRegistry()
        self.latency = Histogram(
            "dropnet_request_seconds",
            "From a request's head to its results.",
            ["model"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.queued_images = Gauge(
            "dropnet_queued_images", "Images that are waiting or in a batch.", registry=registry
        )
        self._batch_size = Histogram(
            "dropnet_batch_size",
            "Crops in one run of the network.",
            ["model"],
            buckets=(1, 2, 4, 8, 16, 32),
            registry=registry,
        )
        self._refusals = Counter(
            "dropnet_refusals", "Requests that got an error.", ["code"], registry=registry
        )
        self._images = Counter(
            "dropnet_images", "Images by outcome.", ["model", "outcome"], registry=registry
        )
        self._positives = _Positives(attributes)
        self._failures_in_a_row = dict.fromkeys(attributes, 0)
        registry.register(self._positives)
        ProcessCollector(registry=registry)
        # A series that starts at zero shows its first event as a rise.
        for code in STATUS:
            self._refusals.labels(code)
        for model in attributes:
            self.latency.labels(model)
            self._batch_size.labels(model)
            for outcome in _OUTCOMES:
                self._images.labels(model, outcome)

    def refuse(self, refusal: Refusal) -> Response:
        self._refusals.labels(refusal.code).inc()
        return refusal.response()

    @contextmanager
    def watching(self, model: str, batch: Sequence[Prepared]) -> Iterator[None]:
        """Wraps one run of the network."""
        try:
            yield
        except Exception:
            self._failures_in_a_row[model] += 1
            raise
        if crops := sum(item.crop is not None for item in batch):
            self._failures_in_a_row[model] = 0
            self._batch_size.labels(model).observe(crops)

    def models_work(self) -> bool:
        """A GPU that has failed stays failed until the process restarts."""
        return max(self._failures_in_a_row.values()) < FAILURES_TO_GIVE_UP

    def count_results(self, model: str, results: Sequence[Result]) -> None:
        vectors = [result.vector for result in results if result.vector and not result.withheld]
        failed = sum(result.error is not None for result in results)
        counts = len(vectors), len(results) - len(vectors) - failed, failed
        for outcome, count in zip(_OUTCOMES, counts, strict=True):
            if count:
                self._images.labels(model, outcome).inc(count)
        if vectors:
            self._positives.add(model, vectors)

    def exposition(self) -> bytes:
        return generate_latest(self._registry)


class _Positives(Collector):
    """Sums whole vectors, which is far cheaper than one counter for each attribute."""

    def __init__(self, attributes: Mapping[str, Sequence[str]]) -> None:
        self._attributes = attributes
        self._lock = threading.Lock()
        self._totals = {model: np.zeros(len(names), int) for model, names in attributes.items()}
        self._recent = {model: deque[list[int]](maxlen=RECENT_CROPS) for model in attributes}

    def add(self, model: str, vectors: list[list[int]]) -> None:
        with self._lock:
            self._totals[model] += np.sum(vectors, axis=0)
            self._recent[model].extend(vectors)

    def collect(self) -> Iterator[Metric]:
        labels = ["model", "attribute"]
        total = CounterMetricFamily(
            "dropnet_positives", "Crops with the tag, under the f1 thresholds.", labels=labels
        )
        rate = GaugeMetricFamily(
            "dropnet_positive_rate",
            f"The tag's share of the last {RECENT_CROPS} judged crops, under the f1 thresholds.",
            labels=labels,
        )
        for model, names in self._attributes.items():
            with self._lock:
                totals, recent = self._totals[model].tolist(), list(self._recent[model])
            rates = np.mean(recent, axis=0).tolist() if recent else [np.nan] * len(names)
            for name, count, share in zip(names, totals, rates, strict=True):
                total.add_metric([model, name], count)
                rate.add_metric([model, name], share)
        yield total
        yield rate
