"""One worker: its inventory, its histories and its engine. It knows nothing of transports or sockets."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, Literal, TypeVar

import numpy as np

from espalier.engine.recommend import recommend
from espalier.engine.request import Request
from espalier.errors import Overloaded, StoreUnavailable
from espalier.events.histories import Histories
from espalier.events.trending import Trending
from espalier.experiments.assignment import Assignments
from espalier.experiments.gauges import ReportGauges
from espalier.serving.batcher import Batcher
from espalier.serving.calls import Call, Deadline, View, view_of
from espalier.serving.limits import Limits
from espalier.serving.metrics import Gauges, Metrics
from espalier.serving.page_log import PageLog
from espalier.versions.inventory import Inventory
from espalier.versions.settings import StoreSettings

T = TypeVar("T")
Pool = Literal["parsing", "filters", "browsing", "users", "writes", "versions", "queries"]

# Each kind of slow work has its own threads and its own queue, so that a build delays no stock change.
_THREADS: dict[Pool, int] = {
    "parsing": 1,
    "filters": 2,
    "browsing": 1,
    "users": 2,
    "writes": 4,
    "versions": 2,
    "queries": 1,
}


class Service:
    """One event loop makes all calls to it. Until `start` returns, calls raise NotReady."""

    def __init__(
        self,
        settings: StoreSettings,
        histories: Histories,
        trending: Trending,
        limits: Limits,
        log_pages: bool = True,
    ) -> None:
        self.limits = limits
        self.histories, self.trending = histories, trending
        self.metrics = Metrics()
        self.batcher = Batcher(limits, self.metrics)
        self.inventory = Inventory(settings, self.batcher.on_engine, self.metrics.record_event)
        self.metrics.registry.register(Gauges(self.inventory, settings.device, self.batcher.__len__))
        self._report = ReportGauges(histories.log, self.products)
        self.metrics.registry.register(self._report)
        self.assignments, self.pages = Assignments(), PageLog(histories.log, self.metrics, log_pages)
        self.draining = False
        self._pools = {name: ThreadPoolExecutor(count, name) for name, count in _THREADS.items()}
        self._waiting: dict[str, int] = {}

    async def start(self) -> None:
        """Seed or load a version, warm it, and catch up with the feed."""
        with suppress(StoreUnavailable):  # Pages need no histories, and each write checks their store again.
            await asyncio.to_thread(self.histories.check)
        await asyncio.to_thread(self.inventory.start)
        self.histories.start(self.metrics.record_event)
        self.pages.start()
        self.trending.start(lambda trends: trends.listing(self.inventory.snapshot.catalog))

    async def close(self) -> None:
        await asyncio.to_thread(self._report.close)  # First, or a refresh could fail and warn meanwhile.
        await asyncio.to_thread(self.inventory.close)
        await asyncio.gather(self.pages.close(), self.trending.close())
        await self.histories.close()
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)
        self.batcher.close()

    def why_unready(self) -> str | None:
        return "shutting down" if self.draining else self.inventory.why_unready()

    def view(self, call: Call) -> View:
        return view_of(call.caller, self.inventory.snapshot.catalog.schema)

    def products(self, ids: list[str]) -> list[str]:
        """The ID of each one's product. An ID that the catalog lacks stands for itself."""
        catalog, products = self.inventory.snapshot.catalog, list(ids)
        rows = catalog.rows(ids)
        known = np.flatnonzero(rows >= 0)
        for place, product in zip(known.tolist(), catalog.ids(catalog.products(rows[known])), strict=True):
            products[place] = product
        return products

    def deadline(self, call: Call, timeout_ms: int | None = None) -> Deadline:
        """The request's own timeout, or else the transport's, or else the default."""
        return Deadline(timeout_ms / 1e3 if timeout_ms else call.timeout or self.limits.timeout_ms / 1e3)

    def run_batch(self, requests: list[Request]) -> tuple[list[Any], dict[str, float]]:
        """On the engine thread. Changes and swaps run there too, so a batch reads one state."""
        answers = recommend(self.inventory.snapshot, requests, self.batcher.pause)
        self.metrics.record_work(answers)
        return answers.pages, answers.seconds

    async def in_thread(self, pool: Pool, function: Callable[..., T], *arguments: Any) -> T:
        with self.waiting_for(pool):
            return await asyncio.get_running_loop().run_in_executor(self._pools[pool], function, *arguments)

    async def reach(self, position: str) -> None:
        """Wait until this worker has applied the feed up to `position`."""
        await asyncio.wrap_future(self.inventory.when_applied(position))

    @contextmanager
    def waiting_for(self, what: str) -> Iterator[None]:
        """Hold a place among the calls that wait for `what`. Their number is bounded, and so is memory."""
        waiting = self._waiting.get(what, 0)
        if waiting >= self.limits.max_queue:
            raise Overloaded(f"{waiting:,} calls are waiting for {what}, all that max_queue allows")
        self._waiting[what] = waiting + 1
        try:
            yield
        finally:
            self._waiting[what] -= 1
