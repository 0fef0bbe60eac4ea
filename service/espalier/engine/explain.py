"""Why an item is or is not eligible for a request, and how the model scores it."""

import math

import numpy as np
import torch

from espalier.engine.answers import Explanation
from espalier.engine.request import Request
from espalier.engine.snapshot import Snapshot
from espalier.index.trie import END


def explain(snapshot: Snapshot, request: Request, item_id: str) -> Explanation:
    request.bind(snapshot)
    (row,) = rows = snapshot.visible_rows([item_id], request.key_filter)
    reasons = ["unknown"] if row < 0 else _reasons(snapshot, request, row)
    with snapshot.turn:
        steps = _steps(snapshot, request, row) if row >= 0 and request.retriever.index.placed(row) else []
    boosts = zip(request.asked.boosts, request.boost_filters, strict=True)
    factors = [
        boost.factor for boost, filter in boosts if row >= 0 and snapshot.masks.passes(filter, rows)[0]
    ]
    return Explanation(
        item_id=item_id,
        eligible=not reasons,
        reasons=reasons,
        score=_finite(sum(step for _, step in steps)) if steps else None,
        sid=[code for code, _ in steps],
        level_scores=[_finite(step) for _, step in steps],
        boost=math.prod(factors, start=1.0),
        version=snapshot.version,
        feed_position=snapshot.feed_position,
    )


def _reasons(snapshot: Snapshot, request: Request, row: int) -> list[str]:
    state = snapshot.state(row, request.retriever)
    applies = {
        state: state != "indexed",
        "unavailable": state != "deleted" and not snapshot.catalog.available[row],
        "filtered": request.filter and not snapshot.masks.passes(request.filter, np.array([row]))[0],
        "not_a_candidate": request.candidates is not None and row not in request.candidates,
        "excluded": row in request.exclude,
        "in_history": request.asked.exclude_history and row in request.seen,
    }
    return [reason for reason, holds in applies.items() if holds]


def _steps(snapshot: Snapshot, request: Request, row: int) -> list[tuple[int, float]]:
    """Each code of the item's SID, with its log-probability."""
    sid = request.retriever.index.placement.sids[row].tolist()
    decoder = request.retriever.encode([request.context(exact=True)])
    codes = torch.tensor([sid], device=snapshot.runtime.device)
    levels = decoder.logits(codes.new_zeros(1), codes, range(len(sid)))
    return [
        (code, float((logits if decoder.normalized else logits.log_softmax(1))[0, code]))
        for code, logits in zip(sid, levels, strict=True)
        if code != END
    ]


def _finite(score: float) -> float | None:
    return score if math.isfinite(score) else None
