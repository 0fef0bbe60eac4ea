"""A batch of requests to pages: bind, encode, search, and name the items."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from time import perf_counter

from torch import Tensor

from espalier.arrays import Floats, Ints
from espalier.engine.answers import Answers, Item, Page
from espalier.engine.request import Request
from espalier.engine.retriever import Retriever
from espalier.engine.rules import Picks, Searching, pick
from espalier.engine.snapshot import Snapshot
from espalier.errors import EspalierError
from espalier.search.decoder import Decoder

RERUN = "a batch failed, so its requests are run one at a time"

logger = logging.getLogger("espalier.engine")


def recommend(snapshot: Snapshot, requests: Sequence[Request]) -> Answers:
    """A page or an error for each request. One request's failure never reaches another."""
    try:
        with snapshot.turn:
            return _recommend(snapshot, requests)
    except Exception as error:
        if len(requests) == 1:
            return Answers([error])
        logger.error(RERUN, exc_info=True)
        return Answers([recommend(snapshot, [request]).pages[0] for request in requests], rerun=True)


def _recommend(snapshot: Snapshot, requests: Sequence[Request]) -> Answers:
    started = perf_counter()
    outcomes: dict[int, Page | Exception] = {}
    batches: dict[Retriever, dict[int, Request]] = {}
    for place, request in enumerate(requests):
        try:
            request.bind(snapshot)
            batches.setdefault(request.retriever, {})[place] = request
        except EspalierError as error:
            outcomes[place] = error

    bound_at, in_models, counts = perf_counter(), 0.0, dict[str, int]()
    for retriever, batch in batches.items():
        encoding = perf_counter()
        decoder = retriever.encode([request.context(request.asked.exact) for request in batch.values()])
        timed = _Timed(decoder, perf_counter() - encoding)
        searches = [pick(snapshot.catalog, request, owner) for owner, request in enumerate(batch.values())]
        # A GPU runs the model and the search as one graph, so there only encoding counts as the model.
        picks = _run(retriever, timed if snapshot.runtime.device == "cpu" else decoder, searches)
        for owner, (place, request) in enumerate(batch.items()):
            outcomes[place] = _page(snapshot, decoder, owner, request, picks[owner])
        in_models += timed.seconds
        for name, count in decoder.counts.items():
            counts[name] = counts.get(name, 0) + count
    seconds = {
        "filter": bound_at - started,
        "model": in_models,
        "search": perf_counter() - bound_at - in_models,
    }
    return Answers([outcomes[place] for place in range(len(requests))], seconds, counts)


def _run(retriever: Retriever, decoder: Decoder, pages: list[Searching[Picks]]) -> dict[int, Picks]:
    """Each round is one search for all that the unfinished pages ask."""
    finished = {}
    asking = {owner: next(page) for owner, page in enumerate(pages)}
    while asking:
        results = iter(retriever.search(decoder, [query for asked in asking.values() for query in asked]))
        for owner, asked in list(asking.items()):
            try:
                asking[owner] = pages[owner].send([next(results) for _ in asked])
            except StopIteration as done:
                finished[owner] = done.value
                del asking[owner]
    return finished


def _page(snapshot: Snapshot, decoder: Decoder, owner: int, request: Request, picks: Picks) -> Page:
    asked, index, catalog = request.asked, request.retriever.index, snapshot.catalog
    rows = offers = index.order.rows(picks.positions)
    if catalog.variants:
        offers = request.mask.first_offers(rows)
        for place, position in enumerate(picks.positions if picks.slotted else ()):
            if position in picks.slotted:
                (offers[place],) = picks.slotted[position].first_offers(rows[place : place + 1])
    fields = (
        catalog.values(offers, list(dict.fromkeys(asked.fields)))
        if asked.fields
        else [{} for _ in picks.positions]
    )
    items = [
        Item(
            id,
            score,
            request.boost(position) if asked.boosts else 1.0,
            "fallback" if score is None else "slot" if position in picks.slotted else "model",
            values,
        )
        for position, id, score, values in zip(
            picks.positions, catalog.ids(rows), picks.scores, fields, strict=True
        )
    ]
    if catalog.variants:
        for item, id in zip(items, catalog.ids(offers), strict=True):
            item.variant_id = None if id == item.id else id
    return Page(
        items=items,
        certified=picks.certified,
        score_tolerance=decoder.tolerance(owner, index.placement.sids.take(rows, 0)) if items else 0.0,
        exhausted=len(items) < asked.k,
        unknown_ids=request.unknown_ids,
        notices=["goal_not_learned"] if asked.goal and not request.goal else [],
        version=snapshot.version,
        feed_position=snapshot.feed_position,
    )


class _Timed(Decoder):
    """Adds up the time that a CPU's search spends in another decoder, which may work level by level."""

    def __init__(self, decoder: Decoder, seconds: float) -> None:
        self._decoder = decoder
        self.normalized = decoder.normalized
        self.proof_width, self.exact_width = decoder.proof_width, decoder.exact_width
        self.seconds = seconds

    def logits(self, owners: Tensor, codes: Tensor, levels: range) -> Iterable[Tensor]:
        return self._decoder.logits(owners, codes, levels)

    def arrays(self, owners: Ints, codes: Ints, levels: range) -> Iterator[Floats]:
        started = perf_counter()
        for logits in self._decoder.arrays(owners, codes, levels):
            self.seconds += perf_counter() - started
            yield logits
            started = perf_counter()
