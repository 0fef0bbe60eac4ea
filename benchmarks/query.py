"""What a new `query` costs beside a default request, and what its index adds to a build and to a load.

Requests are timed in the engine, from the message to the page. No query's result is kept, so each is new.
"""

import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path
from time import perf_counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks import harness, workloads
from espalier.catalog import stored_words
from espalier.catalog.stored import load_catalog, save_catalog
from espalier.engine.answers import Page
from espalier.engine.messages import RecommendRequest
from espalier.engine.recommend import recommend
from espalier.engine.resolve import resolve
from espalier.engine.snapshot import Snapshot
from espalier.versions.reindex import reindex

VOCABULARY, TITLE_WORDS, QUERIES, CHECKED = 50_000, 8, 200, 3
ATTRIBUTES = ["brand", "category", "regions", "price"]
LETTERS = "etaoinshrdlcumwfgypbvkjxqz"


def zipf(count: int) -> np.ndarray:
    weights = 1 / np.arange(2, count + 2)
    return weights / weights.sum()


def titled(size: int) -> tuple[workloads.Workload, dict[str, list[str]]]:
    """A shop whose titles draw words by Zipf's law, and queries of each kind."""
    workload, rng = workloads.made_up(size, ATTRIBUTES), np.random.default_rng(0)
    letters = rng.choice(list(LETTERS), (VOCABULARY, 9), p=zipf(len(LETTERS))).tolist()
    words = ["".join(each[: 4 + number % 6]) for number, each in enumerate(letters)]
    drawn = rng.choice(VOCABULARY, (TITLE_WORDS, size), p=zipf(VOCABULARY))
    titles = pc.utf8_title(pc.binary_join_element_wise(*map(pa.array(words).take, drawn), " "))
    workload.items = workload.items.append_column("title", titles)
    pairs = [(words[first], words[second]) for first, second in drawn[:2, :QUERIES].T]
    return workload, {
        "rare_word": [words[number] for number in rng.integers(5000, VOCABULARY, QUERIES)],
        "middling_word": [words[number] for number in rng.integers(30, 1000, QUERIES)],
        "common_word": [words[number] for number in rng.integers(30, size=QUERIES)],
        "two_words": [f"{first} {second}" for first, second in pairs],
        "one_letter": [first[:1] for first, _ in pairs],
        "two_letters": [first[:2] for first, _ in pairs],
        "word_and_letter": [f"{first} {second[:1]}" for first, second in pairs],
    }


def page_for(snapshot: Snapshot, asked: RecommendRequest) -> Page:
    (page,) = recommend(snapshot, [resolve(asked, snapshot.catalog.schema)]).pages
    if isinstance(page, Exception):
        raise page
    return page


def check(workload: workloads.Workload, snapshot: Snapshot, queries: list[str]) -> None:
    """Each page must be the one for the candidates that a scan of the text finds."""
    items = workload.items
    columns = items["title"], items["brand"], items["category"], pc.binary_join(items["regions"], " ")
    texts = pc.binary_join_element_wise("", *(each.fill_null("") for each in columns), "", " ")
    texts = pc.replace_substring(pc.ascii_lower(texts), "-", " ")
    for query, history in zip(queries, workload.histories, strict=False):
        *whole, last = query.split()
        found = pc.match_substring_regex(texts, f" {last}")
        for word in whole:
            found = pc.and_(found, pc.match_substring_regex(texts, f" {word} "))
        candidates = items["id"].filter(found).to_pylist()
        page = page_for(snapshot, RecommendRequest(history, query=query, exact=True))
        if (
            page.items
            != page_for(snapshot, RecommendRequest(history, candidates=candidates, exact=True)).items
        ):
            raise AssertionError(f"the page for {query!r} differs from a scan's")


def seconds(work: Callable[[], object]) -> float:
    started = perf_counter()
    work()
    return perf_counter() - started


def main() -> None:
    flags = harness.parser(__doc__).parse_args()
    harness.use_one_core()
    size, rounds = (100_000, QUERIES) if flags.quick else (1_000_000, 2 * QUERIES)
    harness.progress(f"{size:,} items")
    workload, queries = titled(size)
    snapshot, models = workload.snapshot(), {"default": workload.model}

    index = {"reindex_without_words_seconds": seconds(lambda: reindex(snapshot, models))}
    index["first_indexing_seconds"] = seconds(snapshot.catalog.index_words)
    index["reindex_seconds"] = seconds(lambda: reindex(snapshot, models))
    with tempfile.TemporaryDirectory() as name:
        save_catalog(snapshot.catalog, folder := Path(name))
        index["check_at_load_seconds"] = seconds(lambda: stored_words.load_words(snapshot.catalog, folder))
        index["file_mib"] = (folder / stored_words.FILE).stat().st_size / 2**20
        snapshot = Snapshot(load_catalog(folder), snapshot.indexes)
    snapshot.warm_up()
    check(workload, snapshot, [query for each in queries.values() for query in each[:CHECKED]])

    histories, uncertified = itertools.cycle(workload.histories), list[bool]()

    def asking(texts: list[str] | list[None]) -> Callable[[], None]:
        turns = itertools.cycle(texts)
        return lambda: uncertified.append(
            not page_for(snapshot, RecommendRequest(next(histories), query=next(turns))).certified
        )

    ms = harness.median_ms(
        {kind: asking(each) for kind, each in {"default": [None], **queries}.items()}, rounds
    )
    ratios = {f"{kind}_over_default": ms[kind] / ms["default"] for kind in queries}
    requests = {f"{kind}_ms": each for kind, each in ms.items()} | {
        "uncertified": float(np.mean(uncertified))
    }
    harness.report({"catalog": {"items": size}, "index": index, "requests": requests}, ratios, flags.json)


if __name__ == "__main__":
    main()
