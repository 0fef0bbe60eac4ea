"""A batch of requests to pages: bind, encode, search, and name the items."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from time import perf_counter
from typing import Any

from espalier.catalog.schema import Schema
from espalier.catalog.table import Catalog
from espalier.catalog.variants import Variants
from espalier.engine.answers import Answers
from espalier.engine.pages import Outdated, make_pages
from espalier.engine.request import Pause, Request, bind_all
from espalier.engine.retriever import Retriever
from espalier.engine.rules import Picks, RuledPage, Searching
from espalier.engine.segment import Search
from espalier.engine.snapshot import Snapshot
from espalier.errors import NotReady
from espalier.search.decoder import Decoder
from espalier.search.query import Result

RERUN = "a batch failed, so its requests are run one at a time"

logger = logging.getLogger("espalier.engine")


def recommend(snapshot: Snapshot, requests: Sequence[Request], pause: Pause | None = None) -> Answers:
    """A page or an error for each request. One request's failure never reaches another.

    `pause` is called between short steps, so that a costly request does not hold up the rest.
    """
    try:
        with snapshot.turn:
            # Each try lets less happen in its pauses, so that what outdated the last cannot recur.
            for pausing in (pause, partial(pause, changes=False)) if pause else ():
                with suppress(Outdated):
                    return _recommend(snapshot, requests, pausing)
            return _recommend(snapshot, requests, None)
    except Exception as error:
        if fault := snapshot.device_fault():  # Another worker can answer these.
            return Answers([NotReady(fault) for _ in requests])
        if len(requests) == 1:
            return Answers([error])
        logger.error(RERUN, exc_info=True)
        pages, seconds, counts = [], dict[str, float](), dict[str, int]()
        for request in requests:
            alone = recommend(snapshot, [request], pause)
            pages += alone.pages
            _add(seconds, alone.seconds)
            _add(counts, alone.counts)
        return Answers(pages, seconds, counts, rerun=True)


def _add(totals: dict[str, Any], amounts: Mapping[str, float]) -> None:
    for name, amount in amounts.items():
        totals[name] = totals.get(name, 0) + amount


def _recommend(snapshot: Snapshot, requests: Sequence[Request], pause: Pause | None) -> Answers:
    # The position is read first, since another thread moves it once the retrievers have its items.
    started, position, catalog = perf_counter(), snapshot.feed_position, snapshot.catalog
    before = catalog.journal.revision, catalog.schema, catalog.variants
    refusals = bind_all(snapshot, requests, pause)
    outcomes: list[Any] = [None] * len(requests)
    batches: defaultdict[Retriever, list[int]] = defaultdict(list)  # Places in `requests`.
    for place, request in enumerate(requests):
        if place in refusals:
            outcomes[place] = refusals[place]
        else:
            batches[request.retriever].append(place)

    bound_at, in_models, counts = perf_counter(), 0.0, dict[str, int]()
    for retriever, places in batches.items():
        batch, encoding = [requests[place] for place in places], perf_counter()
        decoder = retriever.encode([request.context(request.asked.exact) for request in batch])
        in_models += perf_counter() - encoding
        picks = _pick(snapshot, retriever, decoder, batch, counts, pause)
        if pause and _is_outdated(catalog, picks, *before):
            raise Outdated
        for place, page in zip(places, make_pages(snapshot, position, decoder, batch, picks), strict=True):
            outcomes[place] = page
        in_models += decoder.seconds
        _add(counts, decoder.counts)
    seconds = {
        "filter": bound_at - started,
        "model": in_models,
        "search": perf_counter() - bound_at - in_models,
    }
    return Answers(outcomes, seconds, counts)


def _pick(
    snapshot: Snapshot,
    retriever: Retriever,
    decoder: Decoder,
    requests: list[Request],
    counts: dict[str, int],
    pause: Pause | None,
) -> list[Result]:
    """Each round is one search for all that the unfinished pages ask, or else one for each between pauses."""

    def run(searches: list[Search]) -> list[Result]:
        if not pause:
            return retriever.search(decoder, searches, counts)
        results = []
        for search in searches:
            pause()
            results += retriever.search(decoder, [search], counts)
        return results

    first = [request.search(owner) for owner, request in enumerate(requests)]
    ruled: dict[int, Searching[Picks]] = {
        owner: RuledPage(snapshot, request, first[owner], pause).fill()
        for owner, request in enumerate(requests)
        if request.asked.slots or request.asked.caps
    }
    if not ruled:
        return run(first)
    asking = {owner: next(ruled[owner]) if owner in ruled else [one] for owner, one in enumerate(first)}
    picks: list[Any] = [None] * len(requests)
    while asking:
        results, asked, asking = iter(run(list(chain(*asking.values())))), asking, {}
        for owner, searches in asked.items():
            if owner not in ruled:
                picks[owner] = next(results)
                continue
            try:
                asking[owner] = ruled[owner].send([next(results) for _ in searches])
            except StopIteration as done:
                picks[owner] = done.value
    return picks


def _is_outdated(
    catalog: Catalog, picks: Iterable[Result], revision: int, schema: Schema, variants: Variants | None
) -> bool:
    """Whether a picked item has changed during a pause, so that it may no longer pass what it passed."""
    changed = catalog.journal.rows(revision)
    if changed is None or catalog.schema is not schema or catalog.variants is not variants:
        return True
    rows = {*changed.tolist(), *catalog.products(changed).tolist()}
    return not all(rows.isdisjoint(page.items) for page in picks)
