"""Prometheus metrics: one registry for each service, and no version or ID in any label."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future

import numpy as np
import torch
from prometheus_client import CollectorRegistry, Counter, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from espalier.engine.answers import Answers, Page
from espalier.engine.plan import Plan
from espalier.errors import NotReady
from espalier.search.gpu.device import device_named
from espalier.serving.histogram import Histogram
from espalier.versions.inventory import Inventory
from espalier.versions.messages import Latency

_SECONDS = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_MODEL_COUNTS = {
    "head_states": "Hidden states that an imported model's head has scored",
    "head_rows_opened": "Output rows that it scored in full precision",
    "head_fallbacks": "States for which its bound gave up",
}
_GPU_COUNTS = {
    "graph_replays": "Search passes replayed from a CUDA graph",
    "graph_misses": "Search passes on a GPU that had no graph",
    "failed_kernel_checks": "Versions whose fused GPU kernel failed its check",
}


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.of_host: Callable[[], Future[bytes]] | None = None  # Under a parent: those of all its children.
        ProcessCollector(registry=self.registry)
        durations = self._histogram(
            "request_duration_seconds", "Time to answer a call", _SECONDS, "transport", "method", "status"
        )
        stages = self._histogram(
            "stage_seconds",
            "Time by stage: queue for each request, the others for each batch",
            _SECONDS,
            "stage",
        )
        self._duration, self._stage = durations.labels, stages.labels
        self._batch_size = self._histogram(
            "batch_size", "Requests that the engine took at once", _SIZES
        ).labels()
        self._shed = self._counter("shed_requests", "Requests refused as overloaded")
        self._short = self._counter("short_answers", "Pages with fewer than k items")
        self._uncertified = self._counter("uncertified_answers", "Pages without a proof")
        self._fallbacks = self._counter(
            "fallback_answers", "Pages with an item that the model could not score"
        )
        self.histories_missed = self._counter(
            "history_unavailable", "Pages made without their stored history"
        )
        self.logged_pages = self._counter("logged_pages", "Pages written to the event log")
        self.dropped_pages = self._counter("dropped_pages", "Pages that found the log's buffer full")
        archives = self._counter("archives", "Passes that moved the event log to its files", "outcome")
        searches = self._counter("searches", "Searches for a page or for one of its slots", "plan")
        self._work = {name: self._counter(name, meaning) for name, meaning in _MODEL_COUNTS.items()}
        self._work |= {plan: searches.labels(plan) for plan in Plan}
        self._reruns = self._counter("batch_reruns", "Batches that failed, and were rerun one by one")
        swaps = self._counter("swaps", "Versions that this worker tried to swap in", "outcome")
        builds = self._counter("builds", "Versions that this process tried to build", "outcome")
        faults = self._counter("feed_faults", "Gaps in the feed, and failures to reach it", "kind")
        self._events = {
            **{("swap", outcome): swaps.labels(outcome) for outcome in ("ok", "refused")},
            **{("build", outcome): builds.labels(outcome) for outcome in ("ok", "failed", "fenced")},
            **{("feed", kind): faults.labels(kind) for kind in ("gap", "unreachable")},
            **{("archive", outcome): archives.labels(outcome) for outcome in ("ok", "failed")},
            ("entry", "rejected"): self._counter("rejected_feed_entries", "Raw entries with a bad field"),
            ("retention", "failed"): self._counter("retention_failures", "Builds that left old versions"),
            ("change", "superseded"): self._counter("superseded_changes", "Changes that lost to newer ones"),
        }
        self._recent: deque[float] = deque(maxlen=1000)

    def _histogram(self, name: str, meaning: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
        self.registry.register(histogram := Histogram(f"espalier_{name}", meaning, buckets, labels))
        return histogram

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(name, meaning, labels, "espalier", registry=self.registry)

    def record_call(self, transport: str, method: str, status: str, seconds: float, calls: int = 1) -> None:
        """`status` is "ok", "cancelled" or an error's code, so it reads the same on both transports."""
        self._duration(transport, method, status).observe(seconds, calls)
        if status == "overloaded":
            self._shed.inc(calls)
        elif status == "ok" and method == "recommend":
            self._recent.append(seconds)

    def record_batch(self, waits: list[float], seconds: Mapping[str, float]) -> None:
        self._batch_size.observe(len(waits))
        queue = self._stage("queue")
        for wait in waits:
            queue.observe(wait)
        for stage, spent in seconds.items():
            self._stage(stage).observe(spent)

    def record_work(self, answers: Answers) -> None:
        if answers.rerun:
            self._reruns.inc()
        for name, count in answers.counts.items():
            self._work[name].inc(count)

    def record_page(self, page: Page) -> None:
        if page.exhausted:
            self._short.inc()
        if not page.certified:
            self._uncertified.inc()
            if "fallback" in [item.source for item in page.items]:
                self._fallbacks.inc()

    def record_event(self, kind: str, outcome: str, _seconds: float) -> None:
        self._events[kind, outcome].inc()

    async def text(self) -> bytes:
        """What /metrics gives."""
        return await asyncio.wrap_future(self.of_host()) if self.of_host else generate_latest(self.registry)

    def latency_ms(self) -> Latency | None:
        return Latency(*(1e3 * np.quantile(self._recent, [0.5, 0.99])).tolist()) if self._recent else None


class Gauges(Collector):
    """A worker's present state, read when Prometheus asks."""

    def __init__(self, inventory: Inventory, device: str, queue_depth: Callable[[], int]) -> None:
        self._inventory = inventory
        self._gpu_counts = device_named(device).counts
        self._queue_depth = queue_depth

    def collect(self) -> Iterable[Metric]:
        yield _gauge("ready", "Whether this worker is ready", self._inventory.why_unready() is None)
        yield _gauge("queue_depth", "Requests waiting for the engine", self._queue_depth())
        on_device = sum(map(torch.cuda.memory_allocated, range(torch.cuda.device_count())))
        yield _gauge("device_bytes", "Memory allocated on the GPU", on_device)
        for name, meaning in _GPU_COUNTS.items():
            yield CounterMetricFamily(f"espalier_{name}", meaning, self._gpu_counts[name])
        try:
            snapshot, status = self._inventory.snapshot, self._inventory.status()
        except NotReady:
            return
        yield _gauge("index_version", "The version being served", status.version)
        yield _gauge("index_bytes", "Memory of the trie, the items and the masks", snapshot.nbytes)
        yield _gauge(
            "feed_lag_seconds", "How far this worker may be behind the feed", status.feed_lag_seconds
        )
        yield _gauge("feed_connected", "Whether the feed can be reached", status.feed_connected)
        yield _gauge("feed_gap", "Whether feed entries were lost", status.feed_gap)
        items = GaugeMetricFamily("espalier_items", "Items in the catalog", labels=["state"])
        for state in ("indexed", "pending", "unplaced"):
            items.add_metric([state], getattr(status, state))
        yield items


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"espalier_{name}", meaning, value)
