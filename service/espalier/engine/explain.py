"""Why an item is or is not eligible for a request, and how the model scores it."""

import math

import numpy as np

from espalier.arrays import Ints
from espalier.catalog.table import DELETE
from espalier.engine.answers import Explanation
from espalier.engine.request import Pause, Request
from espalier.engine.snapshot import Snapshot
from espalier.index.trie import END
from espalier.search.scan import level_scores


def explain(snapshot: Snapshot, request: Request, item_id: str, pause: Pause | None = None) -> Explanation:
    """A variant is explained as its product would be if it had no other."""
    told = Explanation(
        item_id, False, ["unknown"], None, [], [], 1.0, snapshot.version, snapshot.feed_position
    )
    request.bind(snapshot, pause)
    told.plan = request.retriever.segment.plan(request.search(0)).value
    catalog, rows = snapshot.catalog, snapshot.visible_rows([item_id], request.key_filter)
    if rows[0] < 0 or (catalog.deleted[rows[0]] and not catalog.clock(rows[0], DELETE)):
        return told
    (product,), (offers, _) = catalog.products(rows), catalog.offers(rows)
    reasons, offers = _reasons(snapshot, request, rows[0], product, offers)
    told.eligible, told.reasons = not reasons, reasons
    if (
        told.eligible
        and (first := min(catalog.ids(offers), key=str.encode)) != catalog.ids(np.array([product]))[0]
    ):
        told.variant_id = first
    boosts = zip(request.asked.boosts, request.boost_filters, strict=True)
    told.boost = math.prod(
        [b.factor for b, filter in boosts if snapshot.masks.passes(filter, offers).any()], start=1.0
    )
    if request.retriever.are_placed(np.array([product]))[0]:
        with snapshot.turn:
            steps = _steps(snapshot, request, product)
        told.score = _finite(sum(step for _, step in steps))
        told.sid, told.level_scores = [code for code, _ in steps], [_finite(step) for _, step in steps]
        if listing := request.listing:
            if len(listed := listing.scores[listing.rows == product]):
                told.score, told.level_scores = float(listed[0]), []
            elif told.score is not None:
                told.score += listing.rest
    return told


def _reasons(
    snapshot: Snapshot, request: Request, row: int, product: int, offers: Ints
) -> tuple[list[str], Ints]:
    """Why the item is not eligible, and the offers that are left. A test that all fail removes none."""
    catalog, state, named = snapshot.catalog, snapshot.state(row, request.retriever), request.asked.candidates
    offers = offers[snapshot.masks.passes(request.key_filter, offers)]
    candidates = catalog.rows(named or [])
    tests = {
        "unavailable": (catalog.available[offers] & catalog.available[product]) | (state == "deleted"),
        "filtered": snapshot.masks.passes(request.filter, offers),
        "unmatched": request.matches.holds(offers) if request.matches else np.ones(len(offers), np.bool_),
        "not_a_candidate": np.isin(offers, candidates) | (named is None or product in candidates),
    }
    reasons, left = [state] * (state != "indexed"), np.ones(len(offers), np.bool_)
    for reason, passing in tests.items():
        if (left & passing).any():
            left &= passing
        elif len(offers) or reason == "unavailable":
            reasons.append(reason)
    reasons += ["excluded"] * (product in request.exclude)
    reasons += ["anchor"] * (product in request.anchors)
    reasons += ["not_bought"] * (request.only is not None and product not in request.only)
    reasons += ["in_history"] * (product in request.seen)
    reasons += ["disliked"] * (product in request.disliked)
    return reasons, offers[left]


def _steps(snapshot: Snapshot, request: Request, row: int) -> list[tuple[int, float]]:
    """Each code of the item's SID, with its log-probability."""
    sids, decoder = (
        request.retriever.sids(np.array([row])),
        request.retriever.encode([request.context(exact=True)]),
    )
    (steps,) = level_scores(decoder, np.zeros(1, np.int64), sids, snapshot.runtime.device).tolist()
    return [(code, step) for code, step in zip(sids[0].tolist(), steps, strict=True) if code != END]


def _finite(score: float) -> float | None:
    return score if math.isfinite(score) else None
