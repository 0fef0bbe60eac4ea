"""A batch of requests to pages: bind, encode, search, and name the items."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from time import perf_counter
from typing import Any

import numpy as np

from espalier.arrays import Ints
from espalier.catalog.schema import Schema
from espalier.catalog.table import Catalog
from espalier.catalog.variants import Variants
from espalier.engine.answers import Answers, Item, Page
from espalier.engine.hints import spelling_hints
from espalier.engine.request import Pause, Request
from espalier.engine.retriever import Retriever
from espalier.engine.rules import Picks, RuledPage, Searching
from espalier.engine.segment import Search
from espalier.engine.snapshot import Snapshot
from espalier.errors import EspalierError, NotReady
from espalier.search.decoder import Decoder
from espalier.search.query import Result

RERUN = "a batch failed, so its requests are run one at a time"

logger = logging.getLogger("espalier.engine")


class _Outdated(Exception):
    """An item of the page has changed, or its time has passed, since it was picked."""


def recommend(snapshot: Snapshot, requests: Sequence[Request], pause: Pause | None = None) -> Answers:
    """A page or an error for each request. One request's failure never reaches another.

    `pause` is called between short steps, so that a costly request does not hold up the rest.
    """
    try:
        with snapshot.turn:
            # Each try lets less happen in its pauses, so that what outdated the last cannot recur.
            for pausing in (pause, partial(pause, changes=False)) if pause else ():
                with suppress(_Outdated):
                    return _recommend(snapshot, requests, pausing)
            return _recommend(snapshot, requests, None)
    except Exception as error:
        if fault := snapshot.device_fault():  # Another worker can answer these.
            return Answers([NotReady(fault) for _ in requests])
        if len(requests) == 1:
            return Answers([error])
        logger.error(RERUN, exc_info=True)
        return Answers([recommend(snapshot, [request], pause).pages[0] for request in requests], rerun=True)


def _recommend(snapshot: Snapshot, requests: Sequence[Request], pause: Pause | None) -> Answers:
    # The position is read first, since another thread moves it once the retrievers have its items.
    started, position, catalog = perf_counter(), snapshot.feed_position, snapshot.catalog
    before = catalog.journal.revision, catalog.schema, catalog.variants
    outcomes: dict[int, Page | Exception] = {}
    batches: dict[Retriever, dict[int, Request]] = {}
    for place, request in enumerate(requests):
        try:
            request.bind(snapshot, pause)
            batches.setdefault(request.retriever, {})[place] = request
        except EspalierError as error:
            outcomes[place] = error

    bound_at, in_models, counts = perf_counter(), 0.0, dict[str, int]()
    for retriever, batch in batches.items():
        encoding = perf_counter()
        decoder = retriever.encode([request.context(request.asked.exact) for request in batch.values()])
        in_models += perf_counter() - encoding
        picks = _pick(snapshot, retriever, decoder, list(batch.values()), counts, pause)
        if pause and _is_outdated(catalog, picks, *before):
            raise _Outdated
        for owner, (place, request) in enumerate(batch.items()):
            outcomes[place] = _page(snapshot, position, decoder, owner, request, picks[owner])
        in_models += decoder.seconds
        for name, count in decoder.counts.items():
            counts[name] = counts.get(name, 0) + count
    seconds = {
        "filter": bound_at - started,
        "model": in_models,
        "search": perf_counter() - bound_at - in_models,
    }
    return Answers([outcomes[place] for place in range(len(requests))], seconds, counts)


def _pick(
    snapshot: Snapshot,
    retriever: Retriever,
    decoder: Decoder,
    requests: list[Request],
    counts: dict[str, int],
    pause: Pause | None,
) -> list[Picks]:
    """Each round is one search for all that the unfinished pages ask, or else one for each between pauses."""

    def run(searches: list[Search]) -> list[Result]:
        if not pause:
            return retriever.search(decoder, searches, counts)
        results = []
        for search in searches:
            pause()
            results += retriever.search(decoder, [search], counts)
        return results

    ruled: dict[int, Searching[Picks]] = {}
    asking: dict[int, list[Search]] = {}
    for owner, request in enumerate(requests):
        asking[owner] = [request.search(owner)]
        if request.asked.slots or request.asked.caps:
            ruled[owner] = RuledPage(snapshot, request, asking[owner][0], pause).fill()
            asking[owner] = next(ruled[owner])
    picks: list[Any] = [None] * len(requests)
    while asking:
        results, asked, asking = iter(run(list(chain(*asking.values())))), asking, {}
        for owner, searches in asked.items():
            if owner not in ruled:
                result = next(results)
                picks[owner] = Picks(result.items, result.scores, {}, result.certified)
                continue
            try:
                asking[owner] = ruled[owner].send([next(results) for _ in searches])
            except StopIteration as done:
                picks[owner] = done.value
    return picks


def _is_outdated(
    catalog: Catalog, picks: Iterable[Picks], revision: int, schema: Schema, variants: Variants | None
) -> bool:
    """Whether a picked item has changed during a pause, so that it may no longer pass what it passed."""
    changed = catalog.journal.rows(revision)
    if changed is None or catalog.schema is not schema or catalog.variants is not variants:
        return True
    rows = {*changed.tolist(), *catalog.products(changed).tolist()}
    return not all(rows.isdisjoint(page.rows) for page in picks)


def _page(
    snapshot: Snapshot, position: str, decoder: Decoder, owner: int, request: Request, picks: Picks
) -> Page:
    asked, catalog = request.asked, snapshot.catalog
    rows: Ints = np.array(picks.rows, np.int64)
    offers = rows
    items = [
        Item(id, score, 1.0, "fallback" if score is None else "model", {})
        for id, score in zip(catalog.ids(rows), picks.scores, strict=True)
    ]
    slotted = (
        [(place, picks.slotted[row]) for place, row in enumerate(picks.rows) if row in picks.slotted]
        if picks.slotted
        else []
    )
    for place, _ in slotted:
        if items[place].score is not None:
            items[place].source = "slot"
    if asked.boosts:
        for item, boost in zip(items, request.boosts(rows), strict=True):
            item.boost = boost
    if catalog.variants:
        offers = request.mask.first_offers(rows)
        for mask in {mask for _, mask in slotted}:
            places = [place for place, theirs in slotted if theirs is mask]
            offers[places] = mask.first_offers(rows[places])
        if (offers < 0).any():
            raise _Outdated
        for item, id in zip(items, catalog.ids(offers), strict=True):
            item.variant_id = None if id == item.id else id
    if asked.fields:
        for item, fields in zip(
            items, catalog.values(offers, list(dict.fromkeys(asked.fields))), strict=True
        ):
            item.fields = fields
    notices = ["goal_not_learned"] if asked.goal and not request.goal else []
    return Page(
        items=items,
        certified=picks.certified,
        score_tolerance=decoder.tolerance(owner, request.retriever.sids(rows)) if items else 0.0,
        exhausted=len(items) < asked.k,
        unknown_ids=request.unknown_ids,
        notices=notices if items else notices + spelling_hints(snapshot, request),
        version=snapshot.version,
        feed_position=position,
    )
