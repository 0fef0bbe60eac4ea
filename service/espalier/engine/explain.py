"""Why an item is or is not eligible for a request, and how the model scores it."""

import math

import numpy as np
import torch

from espalier.engine.requests import Explanation, Request
from espalier.engine.resolve import Resolved, resolve, visible_rows
from espalier.engine.snapshot import Snapshot
from espalier.index.trie import END


def explain(snapshot: Snapshot, request: Request, item_id: str) -> Explanation:
    resolved = resolve(snapshot, request)
    (row,) = visible_rows(snapshot, request.scope, [item_id])
    reasons = ["unknown"] if row < 0 else _reasons(snapshot, resolved, row)
    with snapshot.turn:
        steps = _steps(snapshot, resolved, row) if row >= 0 and snapshot.placed(row) else []
    score = sum(step for _, step in steps)
    return Explanation(
        item_id=item_id,
        eligible=not reasons,
        reasons=reasons,
        score=_finite(score) if steps else None,
        sid=[code for code, _ in steps],
        level_scores=[_finite(step) for _, step in steps],
        boost=math.prod(
            [
                boost.factor
                for boost in request.boosts
                if row >= 0 and snapshot.masks.passes(boost.filter, np.array([row]))[0]
            ],
            start=1.0,
        ),
        version=snapshot.version,
        feed_position=snapshot.feed_position,
    )


def _reasons(snapshot: Snapshot, resolved: Resolved, row: int) -> list[str]:
    request, state = resolved.request, snapshot.state(row)
    applies = {
        state: state != "indexed",
        "unavailable": state != "deleted" and not snapshot.items.available[row],
        "filtered": request.filter and not snapshot.masks.passes(request.filter, np.array([row]))[0],
        "not_a_candidate": resolved.candidates is not None and row not in resolved.candidates,
        "excluded": row in resolved.exclude,
        "in_history": request.exclude_history and row in resolved.seen,
    }
    return [reason for reason, holds in applies.items() if holds]


def _steps(snapshot: Snapshot, resolved: Resolved, row: int) -> list[tuple[int, float]]:
    """Each code of the item's SID, with its log-probability."""
    sid = snapshot.placement.sids[row].tolist()
    decoder = snapshot.model.encode(snapshot.placement, [resolved.history], [True])
    codes = torch.tensor([sid], device=snapshot.device)
    levels = decoder.logits(codes.new_zeros(1), codes, range(len(sid)))
    return [
        (code, float((logits if decoder.normalized else logits.log_softmax(1))[0, code]))
        for code, logits in zip(sid, levels, strict=True)
        if code != END
    ]


def _finite(score: float) -> float | None:
    return score if math.isfinite(score) else None
