"""Ordinary requests and stock writes on a worker, alone and beside the costliest calls that limits allow.

The worker has one core, and 2,000 items. Each costly call is sent as soon as the last one is answered, and
its filters are new every time, so that no cache helps.
"""

import contextlib
import http.client
import itertools
import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator
from multiprocessing.synchronize import Event
from pathlib import Path

import msgspec
import pyarrow.parquet as pq

from benchmarks import harness, workloads
from benchmarks.load import HttpDriver, http_request
from tests.support.server import Server

ITEMS, K, PER_SECOND = 2000, 10, 400
CORES = sorted(os.sched_getaffinity(0))

Costly = Callable[[int], tuple[str, dict]]  # From a number that makes it new, to a path and a body.


def boosts(number: int) -> tuple[str, dict]:
    filters = (
        " OR ".join(f"price={(16 * number + rule) * 440 + n}" for n in range(440)) for rule in range(16)
    )
    return "/v1/recommend", {"boosts": [{"filter": filter, "factor": 2} for filter in filters]}


def batch(number: int) -> tuple[str, dict]:
    return "/v1/recommend/batch", {"requests": [boosts((30 * number + n) % 1000)[1] for n in range(30)]}


def middling(_: int) -> tuple[str, dict]:
    """Each is just too cheap to count as costly."""
    return "/v1/recommend/batch", {"requests": [{"k": 250, "caps": [{"attribute": "brand", "max": 1}]}] * 256}


def rules(number: int) -> tuple[str, dict]:
    slots = [
        {"filter": f"price > {n}.{number}", "positions": list(range(1 + n, 1001, 15))} for n in range(14)
    ]
    caps = [{"attribute": "brand", "max": 20}, {"attribute": "price", "max": 1}]
    return "/v1/recommend", {"k": 1000, "exact": True, "slots": slots, "caps": caps}


COSTLY = {"boosts": boosts, "batch": batch, "rules": rules, "middling": middling}


def send_until(stop: Event, port: int, costly: Costly, first: int) -> None:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    for number in itertools.count(first):
        path, body = costly(number % 1000)
        connection.request("POST", path, msgspec.json.encode(body))
        if (response := connection.getresponse()).status != 200 or b'"items"' not in response.read():
            raise SystemExit(f"{path} was answered with {response.status}")
        if stop.is_set():
            return


@contextlib.contextmanager
def beside(port: int, costly: Costly | None, first: int) -> Iterator[None]:
    if costly is None:
        yield
        return
    context = multiprocessing.get_context("fork")
    sender = context.Process(target=send_until, args=[stop := context.Event(), port, costly, first])
    sender.start()
    try:
        yield
    finally:
        stop.set()
        sender.join()
    if sender.exitcode:
        raise AssertionError("a costly call failed")


def measure(port: int, shop: workloads.Workload, rounds: int, seconds: float) -> dict[str, float]:
    def driver(path: str, bodies: list[dict], is_full: Callable[[bytes], bool]) -> HttpDriver:
        return HttpDriver(
            port, [http_request(path, msgspec.json.encode(body)) for body in bodies], is_full, 64
        )

    asked = [{"history": history, "filter": "price < 60"} for history in shop.histories[:500]]
    changes = [{"items": [{"id": id, "price": 1}]} for id in shop.items["id"][:100].to_pylist()]
    drivers = {
        "request": driver("/v1/recommend", asked, lambda body: body.count(b'"score"') == K),
        "write": driver("/v1/items", changes, lambda body: b"feed_position" in body),
    }
    p99: dict[str, list[float]] = {}
    for turn in range(rounds):
        for name, costly in {"alone": None, **COSTLY}.items():
            with beside(port, costly, 97 * turn):
                for (kind, each), share in zip(drivers.items(), (1, 0.2), strict=True):
                    run = each.open_loop(PER_SECOND * share, seconds if share == 1 else seconds / 2)
                    p99.setdefault(f"{kind}_p99_{name}_ms", []).append(run.ms(0.99))
    return {name: statistics.median(values) for name, values in p99.items()}


def main() -> None:
    flags = harness.parser(__doc__).parse_args()
    harness.use_one_core()
    shop = workloads.made_up(ITEMS)
    with tempfile.TemporaryDirectory() as folder:
        shop.model.save(model := Path(folder, "model"))
        pq.write_table(shop.items, items := Path(folder, "items.parquet"))
        files = "--model", model, "--items", items
        with Server(folder, *files, preexec_fn=lambda: os.sched_setaffinity(0, CORES[-1:])) as server:
            got = measure(int(server.url.rpartition(":")[2]), shop, *((1, 2.0) if flags.quick else (3, 3.0)))
    ratios = {
        f"{kind}_p99_beside_{name}": got[f"{kind}_p99_{name}_ms"] / got[f"{kind}_p99_alone_ms"]
        for kind in ("request", "write")
        for name in COSTLY
    }
    harness.report({"p99": got}, ratios, flags.json)


if __name__ == "__main__":
    main()
