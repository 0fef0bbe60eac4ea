"""The service from socket to socket, against a plain stack and an empty route; its workers; and scale.

Servers run on one core and the driver on another. Requests ask for 10 items with a filter and are otherwise
default ones, so their pages are proved. Each has a history of its own. Only full pages count.
"""

import contextlib
import gc
import itertools
import os
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from time import perf_counter, sleep
from typing import TypeVar

import httpx
import msgspec
import numpy as np
import pyarrow.parquet as pq

from benchmarks import harness, logged, workloads
from benchmarks.grpc_load import GrpcDriver
from benchmarks.load import OK, OVERLOADED, Driver, HttpDriver, Run, http_request
from benchmarks.workers import CORES, Host, measure_host, own_mib, serving
from espalier.catalog.filters.parser import parse
from espalier.engine.recommend import recommend
from espalier.engine.snapshot import Snapshot
from espalier.serving.limits import Limits
from espalier.v1.espalier_pb2 import RecommendRequest, RecommendResponse
from tests.support.server import Server

K, BEAM = 10, 32  # The beam is the plain stack's.
FILTER = "price < 60 AND 'DE' IN regions"
RULES = {
    "boosts": [{"filter": "on_sale", "factor": 2.0}],
    "slots": [{"filter": "category = 'games'", "positions": [2, 5]}],
    "caps": [{"attribute": "brand", "max": 2}],
}
CALLERS = 128  # Enough to keep any of the servers busy.
CROWD = 2 * Limits().max_queue  # The most calls that an open loop leaves unanswered.
WEIGHED_ITEMS = 10**6
ONSET_SECONDS = 1.0  # The start of a flood, which the service cannot yet tell from a burst.
REST_SECONDS = 0.25  # After a flood, for the service to stop shedding.

Figures = dict[str, float]
T = TypeVar("T")


def on_server_core() -> None:
    os.sched_setaffinity(0, CORES[-1:])


@contextlib.contextmanager
def plain_stack(model: Path, items: Path) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0), backlog=2048) as listener:
        command = [sys.executable, "-m", "benchmarks.plain_stack", model, items, str(listener.fileno())]
        with subprocess.Popen(command, pass_fds=[listener.fileno()], preexec_fn=on_server_core) as process:
            try:
                yield listener.getsockname()[1]
            finally:
                process.kill()


def check_agreement(ports: tuple[int, int], requests: list[dict]) -> None:
    """At one beam the two give one page. A default request's is at least as good."""
    with httpx.Client(timeout=120) as client:
        for request in requests:
            ours, plain, proved = (
                client.post(f"http://127.0.0.1:{port}/v1/recommend", json=request | more).json()["items"]
                for port, more in ((ports[0], {"beam": BEAM}), (ports[1], {}), (ports[0], {}))
            )
            # Scores within rounding of each other may change places, so compare them and not the IDs.
            scores = [[item["score"] for item in page] for page in (ours, plain)]
            if len(ours) != K or not np.allclose(*scores, atol=1e-3):
                raise AssertionError(f"the stacks disagree on {request}: {ours} and {plain}")
            if any(item["score"] < score - 1e-3 for item, score in zip(proved, scores[1], strict=True)):
                raise AssertionError(f"the plain stack beats the default page for {request}")


def in_turns(contenders: dict[str, Callable[[], Run]], rounds: int) -> dict[str, list[Run]]:
    runs: dict[str, list[Run]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            runs[name].append(run())
    return runs


def median(runs: list[Run], quantile: float | None = None) -> float:
    """Over rounds: answers a second, or a quantile of latency in ms."""
    return statistics.median(run.per_second if quantile is None else run.ms(quantile) for run in runs)


def http_driver(histories: list[list[str]], port: int, connections: int, **more: object) -> HttpDriver:
    bodies = ({"history": history, "k": K, "filter": FILTER} | more for history in histories)
    sent = [http_request("/v1/recommend", msgspec.json.encode(body)) for body in bodies]
    return HttpDriver(port, sent, lambda body: body.count(b'"score"') == K, connections)


def over_sockets(server: Server, plain_port: int, histories: list[list[str]], quick: bool) -> Figures:
    rounds, seconds = (2, 0.5) if quick else (5, 2.0)
    port = int(server.url.rpartition(":")[2])
    requests = [{"history": history, "k": K, "filter": FILTER} for history in histories]
    check_agreement((port, plain_port), requests[:50])

    driver = partial(http_driver, histories)
    messages = [RecommendRequest(**request).SerializeToString() for request in requests]

    def by_grpc(use: Callable[[Driver], T]) -> T:
        """On a new connection each time, since the service renews old ones."""

        def is_full(answer: bytes) -> bool:
            return len(RecommendResponse.FromString(answer).items) == K

        port = int(server.grpc.rpartition(":")[2])
        with contextlib.closing(GrpcDriver(port, messages, is_full, CROWD)) as driver:
            return use(driver)

    ours, plain, ruled = driver(port, CALLERS), driver(plain_port, 8), driver(port, 1, **RULES)
    empty = HttpDriver(plain_port, [http_request("/empty")], lambda body: True, CALLERS)
    harness.progress("peaks, and one caller's latency")
    contenders = {
        "http": lambda: ours.closed_loop(CALLERS, seconds),
        "empty_route": lambda: empty.closed_loop(CALLERS, seconds),
        "plain_stack": lambda: plain.closed_loop(8, seconds),
        "grpc": lambda: by_grpc(lambda driver: driver.closed_loop(CALLERS, seconds)),
        "http_alone": lambda: ours.closed_loop(1, seconds / 4),
        "rules_alone": lambda: ruled.closed_loop(1, seconds / 4),
        "plain_stack_alone": lambda: plain.closed_loop(1, seconds / 4),
        "grpc_alone": lambda: by_grpc(lambda driver: driver.closed_loop(1, seconds / 4)),
    }
    runs = in_turns(contenders, rounds)
    figures = {f"{name}_per_second": median(runs[name]) for name in runs if not name.endswith("_alone")}
    figures |= {f"{name}_p50_ms": median(runs[name], 0.5) for name in runs if name.endswith("_alone")}
    for each in (ours, plain, ruled, empty):
        each.close()
    with contextlib.closing(driver(port, CROWD)) as crowd:
        figures |= under_load(server, crowd, 1 if quick else rounds, max(seconds, ONSET_SECONDS))
    if quick:
        return figures
    over_grpc = by_grpc(lambda crowd: under_load(server, crowd, 3, seconds))
    return figures | {f"grpc_{name}": value for name, value in over_grpc.items() if "rss" not in name}


def under_load(server: Server, crowd: Driver, rounds: int, seconds: float) -> Figures:
    """A machine's speed drifts, so each round finds the peak again just before it offers a multiple."""
    harness.progress("open loop, at half the peak and at three times it")
    half, flooded, shares, memory = [], [], [], []
    for _ in range(rounds):
        half.append(crowd.open_loop(crowd.closed_loop(CALLERS, seconds / 2).per_second / 2, seconds))
        peak = crowd.closed_loop(CALLERS, seconds / 2).per_second
        flooded.append(crowd.open_loop(3 * peak, 2 * seconds))
        shares.append((flooded[-1].per_second / peak, flooded[-1].statuses.total() / (2 * seconds * peak)))
        sleep(REST_SECONDS)
        memory.append(own_mib(server.process.pid))
    answered, sent = np.median(shares, 0).tolist()
    if others := {status for run in half + flooded for status in run.statuses} - {OK, OVERLOADED}:
        raise AssertionError(f"under load the service answered {others}")
    return {
        "half_load_p50_ms": median(half, 0.5),
        "half_load_p99_ms": median(half, 0.99),
        "at_3x_sent_over_peak": sent,  # Under 3 if every connection was waiting for a response.
        "at_3x_answers_over_peak": answered,
        "at_3x_settled_p99_ms": median([run.last(run.seconds - ONSET_SECONDS) for run in flooded], 0.99),
        "at_3x_p99_ms": median(flooded, 0.99),
        "at_3x_first_rss_mib": memory[0],
        "at_3x_last_rss_mib": memory[-1],
    }


def seeding(shop: workloads.Workload, folder: Path, *flags: str) -> Server:
    """One worker, which will seed its store with the shop."""
    folder.mkdir(exist_ok=True)
    shop.model.save(folder / "model")
    pq.write_table(shop.items, folder / "items.parquet")
    return serving(folder, 1, "--model", folder / "model", "--items", folder / "items.parquet", *flags)


def host_of(server: Server, workers: int, shop: workloads.Workload, seconds: float) -> Host:
    return measure_host(server, partial(http_driver, shop.histories), CALLERS * workers, seconds)


def restarted(folder: Path, workers: int, shop: workloads.Workload, seconds: float) -> Host:
    with serving(folder, workers) as server:
        return host_of(server, workers, shop, seconds)


def weighed_at_scale(seconds: float) -> list[Host]:
    """With one worker and with two. Seeding comes first, since it takes memory that serving does not."""
    harness.progress(f"seeding {WEIGHED_ITEMS:,} items")
    shop = workloads.made_up(WEIGHED_ITEMS)
    with tempfile.TemporaryDirectory() as folder:
        seeding(shop, Path(folder)).start().kill()
        return [restarted(Path(folder), workers, shop, seconds) for workers in (1, 2)]


def with_workers(hosts: list[Host], weighed: list[Host]) -> Figures:
    figures = {"one_worker_pss_mib": weighed[0].pss_mib, "two_workers_pss_mib": weighed[1].pss_mib}
    for workers, host in enumerate(hosts[: len(CORES)], 1):
        figures[f"per_second_per_core_{workers}"] = host.per_second / workers
        figures[f"per_cpu_second_{workers}"] = host.per_cpu_second
    return figures


def engine_over(size: int) -> tuple[Snapshot, Callable[[], object]]:
    """A catalog of `size` items, and a function that answers one more request over it."""
    harness.progress(f"the engine over {size:,} items")
    shop = workloads.made_up(size, ["available", "price", "regions"])
    snapshot = shop.snapshot()
    filter = parse(FILTER, None, snapshot.catalog.schema)
    requests = itertools.cycle([workloads.request(each, K, filter) for each in shop.histories])

    def answer() -> None:
        (page,) = recommend(snapshot, [next(requests)]).pages
        assert len(page.items) == K

    answer()
    return snapshot, answer


def first_use(snapshot: Snapshot, answer: Callable[[], object]) -> tuple[float, float]:
    """In ms: a new filter's scan, and the slowest request while another thread scans, as in the service."""
    filters = (
        parse(FILTER.replace("60", str(most)), None, snapshot.catalog.schema) for most in itertools.count(30)
    )
    scan = harness.median_ms({"scan": lambda: snapshot.masks.prepare(next(filters))}, 5)["scan"]
    slowest = []
    for _ in range(5):
        scanning, times = (
            threading.Thread(target=snapshot.masks.prepare, args=[next(filters)]),
            [perf_counter()],
        )
        scanning.start()
        while len(times) == 1 or scanning.is_alive():
            answer()
            times.append(perf_counter())
        slowest.append(1e3 * np.diff(times).max())
    return scan, float(statistics.median(slowest))


def at_scale(sizes: dict[str, int]) -> tuple[Figures, Figures]:
    figures, ratios = {}, {}
    _, small = engine_over(workloads.BEAUTY_ITEMS)
    for name, size in sizes.items():
        snapshot, large = engine_over(size)
        times = harness.median_ms({"12k": small, name: large}, rounds=10, calls=100)
        figures |= {f"p50_{each}_ms": time for each, time in times.items()}
        ratios[f"p50_{name}_over_12k"] = times[name] / times["12k"]
        figures[f"first_use_{name}_ms"], figures[f"slowest_meanwhile_{name}_ms"] = first_use(snapshot, large)
        del snapshot, large
    return figures, ratios


def main() -> None:
    flags = workloads.parser(__doc__)
    flags.add_argument("--only", choices=["sockets", "workers", "logged", "scale"], help="run one part")
    options = flags.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 65_536), most_files))
    harness.use_one_core()
    sections, ratios = {}, {}
    if options.only in (None, "sockets", "workers"):
        shop, host_seconds = workloads.beauty(options.model, options.data), 0.6 if options.quick else 6
        with tempfile.TemporaryDirectory() as scratch:
            with seeding(shop, folder := Path(scratch)) as server:
                gc.freeze()  # A long collection in the driver would pass for a slow answer.
                hosts = [host_of(server, 1, shop, host_seconds)]
                if options.only != "workers":
                    with plain_stack(folder / "model", folder / "items.parquet") as plain_port:
                        sections["sockets"] = over_sockets(server, plain_port, shop.histories, options.quick)
            if options.only != "sockets":
                # A quick run stops at two workers, and weighs them over this small catalog.
                most = 2 if options.quick else max(2, len(CORES))
                hosts += [restarted(folder, workers, shop, host_seconds) for workers in range(2, most + 1)]
                weighed = hosts if options.quick else weighed_at_scale(host_seconds)
                sections["workers"] = with_workers(hosts, weighed)
                ratios["second_worker_memory"] = weighed[1].pss_mib / weighed[0].pss_mib - 1
    if got := sections.get("sockets"):
        ratios |= {
            "vs_plain_stack": got["http_per_second"] / got["plain_stack_per_second"],
            "share_of_empty_route": got["http_per_second"] / got["empty_route_per_second"],
            "grpc_over_http": got["grpc_per_second"] / got["http_per_second"],
            "p99_over_p50": got["half_load_p99_ms"] / got["half_load_p50_ms"],
            "p99_overloaded_over_p50": got["at_3x_p99_ms"] / got["half_load_p50_ms"],
            "p99_settled_over_p50": got["at_3x_settled_p99_ms"] / got["half_load_p50_ms"],
            "goodput_at_3x": got["at_3x_answers_over_peak"],
            "rss_last_over_first": got["at_3x_last_rss_mib"] / got["at_3x_first_rss_mib"],
            "rules_over_plain": got["rules_alone_p50_ms"] / got["http_alone_p50_ms"],
        }
    if options.only == "logged" or not (options.only or options.quick):
        shop, turns = workloads.beauty(options.model, options.data), (4, 1.0) if options.quick else (20, 1.5)
        with tempfile.TemporaryDirectory() as scratch:
            got = sections["logged"] = logged.measure(
                partial(seeding, shop), Path(scratch), shop, FILTER, *turns
            )
        ratios["logged_over_plain"] = got["logged_per_second"] / got["plain_per_second"]
    if options.only in (None, "scale"):
        sections["engine"], scaling = at_scale({"1m": 10**6} | ({} if options.quick else {"10m": 10**7}))
        ratios |= scaling
    harness.report(sections, ratios, options.json)


if __name__ == "__main__":
    main()
