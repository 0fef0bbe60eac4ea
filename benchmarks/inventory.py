"""A worker under steady requests and 1,000 stock changes a second, through 50 swaps; builds; and variants.

The worker has one core. Redis, the load and the builder share another, and the builder rests while
the load runs.
"""

import asyncio
import gc
import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from time import perf_counter

import numpy as np
import pyarrow.parquet as pq
import structlog
import uvloop

from benchmarks import harness, variants, workloads
from benchmarks.stock_traffic import Traffic, Window, after
from benchmarks.workers import own_mib
from espalier.catalog.table import Catalog
from espalier.feed.redis_client import RedisClient
from espalier.feed.redis_feed import RedisFeed
from espalier.models.base import Model
from espalier.versions.background import trim_allocators
from espalier.versions.build import BuildPlan, build, building
from espalier.versions.builder import Builder
from espalier.versions.folder import MODEL_NAME_LENGTH, number_of
from espalier.versions.seed import seed, unindexed
from espalier.versions.settings import BuildPolicy, StoreSettings
from espalier.versions.store import Store
from tests.support.redis import RedisServer
from tests.support.server import Server

K, CALLERS = 10, 64
FREEING_SECONDS = 0.05  # Freeing the old version is part of a swap.
ATTRIBUTES = ["available", "title", "brand", "price", "regions"]
FILTERS = [None, "price < 60", "price < 60 AND 'DE' IN regions"]
ON_DEMAND = BuildPolicy(max_changes=0, keep_versions=2, keep_hours=0)  # Every step builds.
CORES = sorted(os.sched_getaffinity(0))

Figures = dict[str, float]


def unobserved(*_: object) -> None:
    pass


def quiet_log() -> None:
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())


def ms(seconds: list[float], quantile: float) -> float:
    return 1e3 * float(np.quantile(seconds, quantile))


def latencies(windows: list[Window]) -> list[float]:
    return [answer.received - answer.sent for window in windows for answer in window.answers]


def new_item(model: Model, number: int) -> dict[str, str]:
    """An untrained model knows no content, so the item brings its SID."""
    return {"id": f"new-{number}", "available": "true", "_sid": str([0] * len(model.vocab_sizes))}


class WatchedFeed(RedisFeed):
    """Hands over just before each finished version goes live, so that no build runs under the load."""

    around_publish: Callable[[int, Callable[[], bool]], None]

    def publish(self, holder: str, parent: str, store_id: str, name: str, fields: Mapping[str, str]) -> bool:
        publish = super().publish
        self.around_publish(number_of(name), lambda: publish(holder, parent, store_id, name, fields))
        return True


def throughput(traffic: Traffic, run: Callable, rounds: int, seconds: float) -> Figures:
    harness.progress("the peak, with and without changes")
    run(traffic.closed_loop(CALLERS, seconds, changing=False))
    rates: dict[bool, list[float]] = {False: [], True: []}
    for _ in range(rounds):
        for changing, measured in rates.items():
            window = run(traffic.closed_loop(CALLERS, seconds, changing))
            measured.append(len(window.answers) / window.seconds)
    alone = run(traffic.closed_loop(1, seconds, changing=False))
    return {
        "peak_quiet_per_second": statistics.median(rates[False]),
        "peak_changing_per_second": statistics.median(rates[True]),
        "steady_per_second": len(alone.answers) / alone.seconds / 2,
    }


def swaps(
    traffic: Traffic,
    run: Callable,
    settings: StoreSettings,
    worker_pid: int,
    rate: float,
    count: int,
    seconds: float,
) -> Figures:
    """Each version is built, waits through `seconds` of load, and is then published under the same load."""
    harness.progress(f"{count} swaps")
    quiet: list[Window] = []
    swapping: list[Window] = []
    memory: list[float] = []

    def around_publish(number: int, publish: Callable[[], bool]) -> None:
        quiet.append(run(traffic.steady(rate, after(seconds))))
        if not publish():
            raise AssertionError(f"version {number} was not published")
        swapping.append(run(traffic.steady(rate, lambda: traffic.version >= number)))
        swapping.append(run(traffic.steady(rate, after(FREEING_SECONDS))))
        memory.append(own_mib(worker_pid))

    store = Store(replace(settings, build=ON_DEMAND))
    store.feed.close()
    client = RedisClient(settings.redis, "--redis", False, settings.namespace)
    store.feed = log = WatchedFeed(client, settings.namespace)
    log.around_publish = around_publish
    builder = Builder(store, unobserved)
    for _ in range(count):
        builder.step()
    if len(memory) != count:
        raise AssertionError(f"there were {len(memory)} swaps")

    figures = {"swap_seconds": statistics.median(window.seconds for window in swapping[::2])}
    for name, windows in (("quiet", quiet), ("swapping", swapping)):
        delays = [delay for window in windows for delay in window.delays]
        for quantile, label in ((0.5, "p50"), (0.99, "p99")):
            figures[f"request_{name}_{label}_ms"] = ms(latencies(windows), quantile)
            figures[f"visible_{name}_{label}_ms"] = ms(delays, quantile)
    sent = sum(len(window.changes) for window in quiet + swapping)
    return figures | {
        "changes_per_second": sent / sum(window.seconds for window in quiet + swapping),
        "first_tenth_p50_ms": ms(latencies(quiet[: 1 + count // 10]), 0.5),
        "last_tenth_p50_ms": ms(latencies(quiet[-1 - count // 10 :]), 0.5),
        "rss_first_swap_mib": memory[0],
        "rss_last_swap_mib": memory[-1],
    }


def time_to_new_item(traffic: Traffic, run: Callable, model: Model, rounds: int) -> Figures:
    """With no other load, so it is compared with a lone caller's request. No builder runs."""
    harness.progress("new items")
    waits, requests = [], []
    for number in range(rounds):
        waits.append(run(traffic.until_shown(new_item(model, number))))
        requests += latencies([run(traffic.closed_loop(1, 0.05, changing=False))])
    return {
        "first_new_item_ms": 1e3 * waits[0],
        "new_item_ms": ms(waits, 0.5),
        "request_alone_p50_ms": ms(requests, 0.5),
    }


def live(size: int, count: int, quick: bool) -> Figures:
    harness.progress(f"a store of {size:,} items")
    shop = workloads.made_up(size, ATTRIBUTES)
    requests = [
        {"history": history, "k": K, "filter": FILTERS[number % len(FILTERS)]}
        for number, history in enumerate(shop.histories[:300])
    ]
    with (
        tempfile.TemporaryDirectory() as folder,
        RedisServer(Path(folder, "redis"), durable=False) as redis,
        asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner,
    ):
        shop.model.save(model := Path(folder, "model"))
        pq.write_table(shop.items, items := Path(folder, "items.parquet"))
        settings = StoreSettings(f"{folder}/data", redis.url, model=model, items=items)
        server = Server(folder, "--redis", redis.url, preexec_fn=lambda: os.sched_setaffinity(0, CORES[-1:]))
        seed(Store(settings), unobserved)
        with server:
            traffic, run = Traffic(int(server.url.rpartition(":")[2]), redis.url, requests, K), runner.run
            gc.disable()  # A collection in the driver would pass for a slow answer.
            figures = throughput(traffic, run, *((3, 0.4) if quick else (7, 1.0)))
            rate = figures["steady_per_second"]
            figures |= swaps(traffic, run, settings, server.process.pid, rate, count, 0.06 if quick else 0.4)
            gc.enable()
            figures |= time_to_new_item(traffic, run, shop.model, 9 if quick else 31)
            run(traffic.close())
    return figures | {
        "pages_checked": traffic.pages,
        "errors": traffic.errors,
        "stale_items": traffic.stale_items(),
    }


def resident_mib(field: str) -> float:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024


def build_cost(size: int, rounds: int) -> Figures:
    """Building in one new item, up to a published version on the disk. The model stays in memory."""
    quiet_log()
    shop = workloads.made_up(size, ATTRIBUTES)
    keys = np.random.default_rng(0).integers(0, 2**63, size)
    times, sorts, peaks = [], [], []
    with tempfile.TemporaryDirectory() as folder:
        store = Store(StoreSettings(folder, build=ON_DEMAND))
        store.model = lambda _: shop.model
        name = "0" * MODEL_NAME_LENGTH
        plan = BuildPlan(unindexed(store, name, Catalog.from_arrow(shop.items)), "", (name,), "seed")
        for number in range(1 + rounds):
            trim_allocators()
            Path("/proc/self/clear_refs").write_text("5")  # Resets this process's high-water mark.
            before, start = resident_mib("VmRSS"), perf_counter()
            with building(store, unobserved) as holder:
                replica = build(store, holder, plan)
            times.append(perf_counter() - start)
            peaks.append(resident_mib("VmHWM") - before)
            sorts.append(harness.median_ms({"sort": keys.argsort}, 1)["sort"] / 1e3)
            store.feed.append(new_item(shop.model, number))
            replica.catch_up()
            plan = BuildPlan(replica, replica.version.name, replica.version.models, "new items")
    if replica.version.indexed != size + rounds:
        raise AssertionError(f"the last version has {replica.version.indexed:,} items")
    return {
        "seed_seconds": times[0],
        "build_seconds": statistics.median(times[1:]),
        "build_peak_extra_mib": statistics.median(peaks[1:]),
        "sort_seconds": statistics.median(sorts),
    }


def builds(sizes: tuple[int, int], rounds: int) -> list[Figures]:
    harness.progress(f"builds of {sizes[0]:,} and {sizes[1]:,} items")
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as apart:
        return list(apart.map(build_cost, sizes, [rounds] * 2))


def main() -> None:
    flags = harness.parser(__doc__)
    flags.add_argument("--only", choices=["live", "builds", "variants"], help="run one part")
    flags.add_argument("--swaps", type=int, default=50)
    options = flags.parse_args()
    size = 100_000 if options.quick else 1_000_000
    harness.use_one_core()
    quiet_log()
    sections, ratios = {}, {}
    if options.only in (None, "builds"):
        sizes = (size // 5, 2 * size) if options.quick else (size, 10 * size)
        small, large = builds(sizes, rounds=2)
        sections |= {f"build of {sizes[0]:,}": small, f"build of {sizes[1]:,}": large}
        growth = {name: large[name] / small[name] for name in small}
        ratios |= {
            "build_growth_over_sort": growth["build_seconds"] / growth["sort_seconds"],
            "build_memory_growth_over_items": growth["build_peak_extra_mib"] * sizes[0] / sizes[1],
        }
    if options.only in (None, "live"):
        got = sections["live"] = live(size, options.swaps, options.quick)
        ratios |= {
            "errors": got.pop("errors"),
            "stale_items": got.pop("stale_items"),
            "visible_over_request": got["visible_quiet_p99_ms"] / got["request_quiet_p50_ms"],
            "new_item_over_request": got["new_item_ms"] / got["request_alone_p50_ms"],
            "p99_swapping_over_quiet": got["request_swapping_p99_ms"] / got["request_quiet_p99_ms"],
            "throughput_changing_over_quiet": got["peak_changing_per_second"] / got["peak_quiet_per_second"],
            "rss_last_over_first": got["rss_last_swap_mib"] / got["rss_first_swap_mib"],
        }
    if options.only in (None, "variants"):
        sections["variants"], more = variants.measure(size // 5, rounds=60 if options.quick else 400)
        ratios |= more
    harness.report(sections, ratios, options.json)


if __name__ == "__main__":
    main()
