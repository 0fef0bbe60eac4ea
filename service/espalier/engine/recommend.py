"""A batch of requests to pages: resolve, encode, search, and name the items."""

import logging
from collections.abc import Iterator, Sequence
from time import perf_counter

import numpy as np
from torch import Tensor

from espalier.engine.requests import Answers, Item, Page, Request
from espalier.engine.resolve import Resolved, filters_of, resolve
from espalier.engine.rules import Picks, Searching, pick
from espalier.engine.snapshot import Snapshot
from espalier.errors import EspalierError
from espalier.search.decoder import Decoder
from espalier.search.proof import beam_search

__all__ = ["filters_of", "recommend"]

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
    outcomes = [_resolve(snapshot, request) for request in requests]
    batch = [outcome for outcome in outcomes if isinstance(outcome, Resolved)]
    resolved_at = perf_counter()
    if not batch:
        return Answers([outcome for outcome in outcomes if isinstance(outcome, Exception)])

    histories, exact = [one.history for one in batch], [one.request.exact for one in batch]
    decoder = snapshot.model.encode(snapshot.placement, histories, exact)
    encoded_at = perf_counter()
    # A GPU runs the model and the search as one graph, so there only encoding counts as the model.
    timed = _Timed(decoder)
    picks = _run(
        snapshot,
        timed if snapshot.device == "cpu" else decoder,
        [pick(snapshot, one, owner) for owner, one in enumerate(batch)],
    )
    pages = (_page(snapshot, decoder, owner, one, picks[owner]) for owner, one in enumerate(batch))
    answers = Answers([next(pages) if isinstance(outcome, Resolved) else outcome for outcome in outcomes])
    answers.seconds = {
        "filter": resolved_at - started,
        "model": encoded_at - resolved_at + timed.seconds,
        "search": perf_counter() - encoded_at - timed.seconds,
    }
    return answers


def _resolve(snapshot: Snapshot, request: Request) -> Resolved | Exception:
    try:
        return resolve(snapshot, request)
    except EspalierError as error:
        return error


def _run(snapshot: Snapshot, decoder: Decoder, pages: list[Searching[Picks]]) -> dict[int, Picks]:
    """Each round is one search for all that the unfinished pages ask."""
    finished = {}
    asking = {owner: next(page) for owner, page in enumerate(pages)}
    while asking:
        queries = [query for asked in asking.values() for query in asked]
        results = iter(beam_search(snapshot.kernel, decoder, queries, snapshot.index.id_rank))
        for owner, asked in list(asking.items()):
            try:
                asking[owner] = pages[owner].send([next(results) for _ in asked])
            except StopIteration as done:
                finished[owner] = done.value
                del asking[owner]
    return finished


def _page(snapshot: Snapshot, decoder: Decoder, owner: int, resolved: Resolved, picks: Picks) -> Page:
    request, rows = resolved.request, np.array(picks.rows, np.int64)
    fields = snapshot.items.values(rows, request.fields) if request.fields else [{} for _ in picks.rows]
    items = [
        Item(
            id,
            score,
            resolved.boost(row) if request.boosts else 1.0,
            "fallback" if score is None else "slot" if row in picks.slotted else "model",
            values,
        )
        for row, id, score, values in zip(
            picks.rows, snapshot.items.ids(rows), picks.scores, fields, strict=True
        )
    ]
    return Page(
        items=items,
        certified=picks.certified,
        score_tolerance=decoder.tolerance(owner, snapshot.placement.sids.take(rows, 0)) if items else 0.0,
        exhausted=len(items) < request.k,
        unknown_ids=resolved.unknown_ids,
        notices=[],
        version=snapshot.version,
        feed_position=snapshot.feed_position,
    )


class _Timed(Decoder):
    """Adds up the time spent in another decoder, which may work lazily, level by level."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self.normalized = decoder.normalized
        self.proof_width, self.exact_width = decoder.proof_width, decoder.exact_width
        self.seconds = 0.0

    def logits(self, owners: Tensor, codes: Tensor, levels: range) -> Iterator[Tensor]:
        started = perf_counter()
        for logits in self._decoder.logits(owners, codes, levels):
            self.seconds += perf_counter() - started
            yield logits
            started = perf_counter()
