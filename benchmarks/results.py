"""An experiment's results and a report over 10M logged events and as many pages, read as a worker reads them.

The log is made up, so its right answers are known, and each query's answer is checked. Times include opening
the log, on its two threads, with the files in the page cache.
"""

import math
import resource
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

import duckdb
import numpy as np
import pyarrow as pa

from benchmarks import harness
from espalier.catalog.values import DAY, SECOND
from espalier.events.archive import Archive, File, Manifest, new_name
from espalier.events.moves import KEY_OF_USER, Move, key_of
from espalier.events.stores import open_log
from espalier.events.workspace import literal
from espalier.experiments import attribution
from espalier.experiments.results import results_of, results_read_from
from espalier.versions.messages import Arm, Experiment

T = TypeVar("T")

NAMESPACE = "espalier"
FIRST_DAY, DAYS = 20_000, 14
START, NOW = FIRST_DAY * DAY, (FIRST_DAY + DAYS) * DAY - 1
PRODUCTS, PAGE_SIZE, PAGES_PER_USER = 100_000, 10, 10
ARMS = ("control", "new")
# Shares of the events. The rest are views that name no page.
CLICKS, LED_PURCHASES, OTHER_PURCHASES = 0.3, 0.03, 0.02
EXPERIMENT = Experiment(
    "trial", "home", [Arm(name, model=name) for name in ARMS], datetime.fromtimestamp(START // SECOND, UTC)
)

_AS_ARCHIVED = "FORMAT parquet, COMPRESSION zstd, COMPRESSION_LEVEL 1, WRITE_BLOOM_FILTER false"
_ID = "left(md5(page::VARCHAR), 24)"
_ROWS = {
    "pages": f"""
        SELECT {_ID} AS recommendation_id, make_timestamp(time) AS time, 'user-' || who AS user_id,
            ['home', 'cart', 'product'][1 + placement] AS placement, 'for_you' AS shelf,
            items, []::VARCHAR[] AS variants, if(drawn.placement = 0, 'trial', NULL) AS experiment,
            if(drawn.placement = 0, {list(ARMS)}[1 + who % 2], NULL) AS arm, 'first' AS model
        FROM drawn""",
    "events": f"""
        SELECT 'user-' || who AS user_id, 'item-' || item || if(bought, '/M', '') AS item_id,
            make_timestamp(drawn.time) AS time, make_timestamp(drawn.time) AS received,
            if(bought, 'purchase', 'view') AS type, if(bought, value, NULL) AS value,
            NULL::DOUBLE AS quantity, if(page >= 0, {_ID}, NULL) AS recommendation_id,
            NULL::BIGINT AS event_key
        FROM drawn ORDER BY drawn.time""",
}


class Shop:
    """It draws one day after another, and keeps the right answers. Half its pages are in the experiment."""

    def __init__(self, events: int) -> None:
        self._rng, self._daily = np.random.default_rng(0), math.ceil(events / DAYS)
        activity = self._rng.lognormal(0, 1.3, events // PAGES_PER_USER)
        self._shares = activity / activity.sum()
        self._names = pa.array([f"item-{number}" for number in range(PRODUCTS)])
        self._exposed = np.full(len(activity), NOW + 1)
        self.expected = Counter[tuple[str, str]]()  # By "report" or an arm, and by figure.

    def day(self, day: int) -> dict[str, pa.Table]:
        rng, count = self._rng, self._daily
        who, when = rng.choice(len(self._shares), count, p=self._shares), self._times(day, count)
        when.sort()
        id, item = day * count + np.arange(count), rng.integers(PRODUCTS, size=count)
        placement = rng.choice(3, count, p=[0.5, 0.25, 0.25])
        shown = self._names.take((item[:, None] + 7919 * np.arange(PAGE_SIZE)).ravel() % PRODUCTS)
        items = pa.ListArray.from_arrays(PAGE_SIZE * np.arange(count + 1), shown)
        pages = pa.table({"page": id, "time": when, "who": who, "placement": placement, "items": items})
        np.minimum.at(self._exposed, who[placement == 0], when[placement == 0])

        clicked = rng.permutation(count)[: int(CLICKS * count)]
        led = clicked[: int(LED_PURCHASES * count)]
        rest, others = count - len(clicked) - len(led), int(OTHER_PURCHASES * count)
        bought = np.repeat([False, True, False], [len(clicked), len(led) + others, rest - others])
        doer = np.concatenate([who[clicked], who[led], rng.choice(who, rest)])
        done = np.concatenate([when[clicked] + 5 * SECOND, when[led] + 60 * SECOND, self._times(day, rest)])
        value = rng.lognormal(3, 1, count).round(2)
        events = {
            "who": doer,
            "time": done,
            # No page holds the items of the rest, so no click can have led to them.
            "item": np.concatenate([item[clicked], item[led], PRODUCTS + rng.integers(PRODUCTS, size=rest)]),
            "page": np.concatenate([id[clicked], np.full(count - len(clicked), -1)]),
            "bought": bought,
            "value": value,
        }

        self._add("report", count, len(clicked), value[len(clicked) :][: len(led)])
        for number, arm in enumerate(ARMS):
            own = (placement == 0) & (who % 2 == number)
            counted = bought & (doer % 2 == number) & (done >= self._exposed[doer])
            self._add(arm, own.sum(), own[clicked].sum(), value[counted])
            self.expected[arm, "users"] = int((self._exposed[number::2] <= NOW).sum())
        return {"pages": pages, "events": pa.table(events)}

    def _times(self, day: int, count: int) -> np.ndarray:
        return day * DAY + self._rng.integers(DAY - 61 * SECOND, size=count)

    def _add(self, to: str, pages: int, clicks: int, values: np.ndarray) -> None:
        figures = {"pages": pages, "clicks": clicks, "purchases": len(values), "value": values.sum()}
        self.expected.update({(to, name): amount for name, amount in figures.items()})


def write_log(folder: str, events: int) -> tuple[Counter[tuple[str, str]], int]:
    """Write the archive directly, and return the right answers and its size in bytes."""
    shop, archive, files = Shop(events), Archive(folder, NAMESPACE), []
    archive.prepare()
    with duckdb.connect() as db:
        for day in range(FIRST_DAY, FIRST_DAY + DAYS):
            for table, drawn in shop.day(day).items():
                path = Path(folder, new_name(1))
                db.register("drawn", drawn)
                rows = f"SELECT *, {KEY_OF_USER} AS user_key FROM ({_ROWS[table]})"
                db.execute(f"COPY ({rows}) TO {literal(path)} ({_AS_ARCHIVED})")
                files.append(File(table, day, path.name, path.stat().st_size, moves=0))
                archive.store(files[-1], path)
    # A busy shop nearly always has a merge or an erasure that its files lack, which every read must apply.
    manifest = Manifest(NAMESPACE, new_name(1), files=files, moves=[Move(key_of("erased"), NOW)])
    archive.write_manifest(manifest)
    archive.publish(manifest)
    return shop.expected, sum(file.size for file in files)


def products(ids: list[str]) -> list[str]:
    return [id.partition("/")[0] for id in ids]


def ask(folder: str, query: str) -> tuple[Counter[tuple[str, str]], dict[str, float]]:
    """In a process of its own, so that the peak of memory is this query's."""

    def peak_mib() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    found, before, started = Counter[tuple[str, str]](), peak_mib(), time.perf_counter()
    since = attribution.report_reads_from(DAYS, NOW) if query == "report" else results_read_from(EXPERIMENT)
    with closing(open_log(folder, None, NAMESPACE)) as log, log.reading(since) as db:
        if query == "report":
            rows = [("report", row) for row in attribution.report(db, DAYS, NOW, products).rows]
        else:
            rows = [(arm.name, arm) for arm in results_of(db, EXPERIMENT, NOW, products).arms]
            found.update({(name, "users"): arm.users for name, arm in rows})
    for name, row in rows:
        found.update({(name, each): getattr(row, each) for each in ("pages", "clicks", "purchases", "value")})
    return found, {"seconds": time.perf_counter() - started, "added_peak_mib": peak_mib() - before}


def in_child(work: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(work, *arguments).result()


def main() -> None:
    options = harness.parser(__doc__).parse_args()
    events = 500_000 if options.quick else 10_000_000
    with tempfile.TemporaryDirectory() as folder:
        harness.progress(f"writing {events:,} events and as many pages")
        expected, size = in_child(write_log, folder, events)
        sections = {"log": {"events": events, "pages": events, "days": DAYS, "parquet_mib": size / 2**20}}
        found = Counter[tuple[str, str]]()
        for query in ("results", "report"):
            harness.progress(query)
            answers, sections[query] = in_child(ask, folder, query)
            found.update(answers)
    if wrong := [key for key in expected if not math.isclose(found[key], expected[key], rel_tol=1e-9)]:
        raise SystemExit(f"wrong answers: { {key: (found[key], expected[key]) for key in wrong} }")
    harness.report(sections, {}, options.json)


if __name__ == "__main__":
    main()
