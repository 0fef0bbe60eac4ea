"""The built-in model in the engine, from item IDs to item IDs, through a stock change and a swap."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from benchmarks import bare, harness
from benchmarks.gpu.plan import Plan
from benchmarks.random_model import random_model
from espalier.catalog.apply import apply_changes
from espalier.catalog.changes import Change
from espalier.catalog.filters.tree import Compare, Filter, all_of, equals
from espalier.catalog.table import Catalog
from espalier.engine.answers import Page
from espalier.engine.recommend import recommend
from espalier.engine.request import Request
from espalier.engine.retriever import Runtime
from espalier.engine.snapshot import Snapshot
from espalier.models.base import Model
from espalier.search.gpu.device import device_named
from espalier.training.synthetic import make_shop

K, BEAM, HISTORY = 10, 32, 10
_CHEAP = Filter.of(Compare("price", "<", 20.0))
FILTERS = [None, _CHEAP, equals("on_sale", True), all_of(_CHEAP, equals("category", "garden"))]


def pages(snapshot: Snapshot, requests: list[Request]) -> list[Page]:
    answers = recommend(snapshot, requests).pages
    for answer in answers:
        if isinstance(answer, Exception):
            raise answer
    return answers


def overlap(ours: list[Page], theirs: list[Page]) -> float:
    """The share of their items that are on our page too."""
    pairs = zip(ours, theirs, strict=True)
    shared = sum(len({item.id for item in a.items} & {item.id for item in b.items}) for a, b in pairs)
    return shared / sum(len(page.items) for page in theirs)


def agree(what: str, ours: list[Page], theirs: list[Page]) -> None:
    if (share := overlap(ours, theirs)) < 0.99:  # A near-tie may fall either way.
        raise SystemExit(f"{what} found only {share:.1%} of the expected items")


def make_items(count: int) -> pa.Table:
    return make_shop(count, users=1).items.select(["id", "available", "price", "on_sale", "category"])


def make_requests(items: pa.Table, count: int, beam: int | None) -> list[Request]:
    rows = np.random.default_rng(0).integers(len(items), size=(count, HISTORY))
    return [
        bare.request(items["id"].take(history).to_pylist(), K, beam, FILTERS[number % len(FILTERS)])
        for number, history in enumerate(rows)
    ]


def loaded(like: Snapshot, model: Model, runtime: Runtime) -> Snapshot:
    """Another snapshot of the same catalog and index."""
    snapshot = Snapshot(like.catalog, {"model": replace(like.default.index, model=model)}, runtime)
    snapshot.default.kernel  # noqa: B018 (This uploads the trie, checks the kernel and captures graphs.)
    return snapshot


def measure(plan: Plan) -> tuple[dict[str, dict[str, float]], dict[str, float]]:
    harness.progress(f"engine: {plan.shop:,} items")
    items = make_items(plan.shop)
    model = random_model(items["id"], device=plan.device)
    requests, built = make_requests(items, plan.batch, BEAM), Snapshot.of(model, Catalog.from_arrow(items))
    started = time.perf_counter()
    served = loaded(built, model, Runtime(plan.device))
    figures = {"load_check_and_capture_s": time.perf_counter() - started}
    snapshots = {
        "graphs": served,
        "eager": loaded(built, model, Runtime(plan.device, eager=True)),
        "half": loaded(built, model.on(plan.device, half=True), Runtime(plan.device)),
    }
    on_cpu = loaded(built, model.on("cpu", half=False), Runtime())

    counts = device_named(plan.device).counts
    before = counts.copy()
    expected = pages(served, requests)
    agree("the GPU", expected, pages(on_cpu, requests))
    sold_out = [Change(page.items[0].id, {"available": False}) for page in expected]
    apply_changes(built.catalog, sold_out, time.time_ns() // 1000, model.sid_map)
    expected = pages(on_cpu, requests)
    agree("after a stock change, the GPU", pages(served, requests), expected)
    if counts["graph_replays"] == before["graph_replays"] or counts["graph_misses"] > before["graph_misses"]:
        raise SystemExit("the requests were not answered from graphs")
    agree("eager mode", pages(snapshots["eager"], requests), expected)
    figures["half_shared_items"] = overlap(pages(snapshots["half"], requests), expected)

    # A default request goes through the planner, and takes as many passes as its proof needs.
    defaults, replays = make_requests(items, plan.batch, None), counts["graph_replays"]
    proved = pages(served, defaults)
    figures["default_replays_a_batch"] = counts["graph_replays"] - replays
    figures["default_certified"] = sum(page.certified for page in proved) / plan.batch
    pairs = [pair for pair in zip(proved, pages(on_cpu, defaults), strict=True) if pair[0].certified]
    if not pairs:
        raise SystemExit("the GPU proved no default request")
    agree("for default requests, the GPU", *map(list, zip(*pairs, strict=True)))

    batches = {name: partial(pages, one, requests) for name, one in snapshots.items()}
    times = harness.median_ms(batches | {"default": partial(pages, served, defaults)}, plan.rounds)
    figures |= {f"batch_{name}_ms": taken for name, taken in times.items()}
    stages = recommend(served, requests).seconds
    figures |= {f"stage_{stage}_ms": 1e3 * seconds for stage, seconds in stages.items()}
    figures["longest_batch_in_a_swap_ms"] = _swap(served, requests, expected)
    return {"engine": figures}, {
        "requests_per_second": 1e3 * plan.batch / times["graphs"],
        "default_requests_per_second": 1e3 * plan.batch / times["default"],
    }


def _swap(served: Snapshot, requests: list[Request], expected: list[Page]) -> float:
    """Load a second copy of the index while the first serves. It must take over the same graphs."""
    longest = 0.0
    with ThreadPoolExecutor(1) as loader:
        loading = loader.submit(loaded, served, served.default.model, served.runtime)
        while not (longest and loading.done()):
            started = time.perf_counter()
            answers = pages(served, requests)
            longest = max(longest, 1e3 * (time.perf_counter() - started))
            agree("during a swap, the GPU", answers, expected)
    if getattr(loading.result().default.kernel, "graphs", None) is not served.default.kernel.graphs:
        raise SystemExit("a swap did not reuse the graphs")
    agree("after a swap, the GPU", pages(loading.result(), requests), expected)
    return longest
