"""A run: traffic throughout, and rounds of overlapping faults, each followed by an audit."""

import random
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

from benchmarks.faults.cluster import Cluster
from benchmarks.faults.plan import Fault, faults_of, rounds
from benchmarks.faults.shop import Shop
from benchmarks.harness import progress

WRITE_PAUSE, REST = 0.1, 0.25  # Seconds between two writes by one caller, and after a failed call.
FIRST_START_SECONDS = 900  # It may have to compile the kernels.


class Run:
    """It goes on until it has had `faults` faults and checked `pages` pages, or until the first violation."""

    def __init__(self, cluster: Cluster, shop: Shop, seed: int, faults: int, pages: int) -> None:
        self.struck: Counter[str] = Counter()
        self._cluster, self._shop, self._seed = cluster, shop, seed
        self._faults, self._pages = faults, pages
        self._urls = [worker.container.url() for worker in cluster.workers]
        self._draws, self._stop = random.Random(seed), threading.Event()

    def go(self, restart_all: bool) -> None:
        cluster, shop = self._cluster, self._shop
        for url in self._urls:
            catalog = cluster.wait_until(partial(shop.catalog, url), url, seconds=FIRST_START_SECONDS)
        shop.open(catalog, self._seed)
        cluster.wait_until(partial(shop.add_variants, self._urls[0], self._seed), "the variants")
        # A page may hold changes past its position, and the ledger allows for that only after the split.
        cluster.wait_until(partial(shop.audit_items, self._urls), "every worker to have the variants")
        shop.counts.clear()
        with ThreadPoolExecutor(64) as threads:
            steps = [(shop.recommend, self._page_pause)]
            steps += [(step, lambda: WRITE_PAUSE) for step in (shop.change_items, shop.change_history)]
            callers = [
                threads.submit(self._repeat, step, url, pause, random.Random(self._draws.random()))
                for url in self._urls
                for step, pause in steps
            ]
            try:
                self._audit()
                for faults in rounds(faults_of(cluster, shop), self._seed):
                    if self._is_over() or any(caller.done() for caller in callers):
                        break
                    self._round(faults, threads)
            finally:
                self._stop.set()
            for caller in callers:
                caller.result()
        if restart_all and not shop.violations:
            self._restart_all()
        if not shop.violations:
            for url in self._urls:
                cluster.wait_until(
                    partial(self._has_built_all, url), f"{url} to serve a version with every item"
                )

    def _is_over(self) -> bool:
        enough = self.struck.total() >= self._faults and self._shop.counts["pages checked"] >= self._pages
        return enough or bool(self._shop.violations)

    def _round(self, faults: list[tuple[Fault, float]], threads: ThreadPoolExecutor) -> None:
        names = ", ".join(str(fault) for fault, _ in faults)
        counts = f"{self.struck.total()} faults, {self._shop.counts['pages checked']} pages"
        progress(f"{time.strftime('%X')} after {counts}: {names}")
        self.struck.update(fault.kind for fault, _ in faults)
        for happening in [threads.submit(fault.happen, seed) for fault, seed in faults]:
            happening.result()
        self._audit()

    def _audit(self) -> None:
        """The service must recover by itself, and then hold all that it has acknowledged."""
        wait_until, shop = self._cluster.wait_until, self._shop
        wait_until(self._cluster.redis.settle, "Redis to settle")
        with shop.auditing():
            wait_until(partial(shop.audit_items, self._urls), "every worker to catch up")
            wait_until(partial(shop.audit_histories, self._draws.choice(self._urls)), "the histories")
        for url in self._urls:
            for step in (shop.change_items, shop.change_history):
                wait_until(partial(step, url, self._draws), f"{url} to take writes again")

    def _restart_all(self) -> None:
        """A change that only a process's memory holds is lost here."""
        progress("killing every process")
        with ExitStack() as down:
            for node in reversed(self._cluster.nodes):
                down.enter_context(node.killed())
        self.struck["kill"] += 1
        self._audit()

    def _has_built_all(self, url: str) -> bool:
        status = self._shop.call("GET", f"{url}/v1/status")
        return bool(status) and status["pending"] == status["newcomers"] == 0

    def _page_pause(self) -> float:
        """Pages keep step with the faults, which leaves the processors to what is restarting."""
        ahead = self._shop.counts["pages checked"] * self._faults > self._pages * self.struck.total()
        return REST if ahead else 0

    def _repeat(
        self,
        step: Callable[[str, random.Random], bool],
        url: str,
        pause: Callable[[], float],
        draws: random.Random,
    ) -> None:
        while not self._stop.wait(pause() if step(url, draws) else REST):
            pass
