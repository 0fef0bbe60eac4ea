"""From a request's IDs and filters to rows and bitmaps of one snapshot."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from espalier.arrays import Ints
from espalier.catalog.filters.tree import Filter, all_of
from espalier.engine.requests import Request
from espalier.engine.snapshot import Snapshot
from espalier.index.bitmap import Bitmap


@dataclass(slots=True)
class Resolved:
    request: Request
    history: Ints  # What the model reads: the newest placed rows, oldest first.
    seen: list[int]  # Every known row of the history.
    exclude: list[int]
    candidates: list[int] | None
    unknown_ids: list[str]
    mask: Bitmap
    slot_masks: list[Bitmap]
    bonuses: list[tuple[Bitmap, float]]  # Each boost's members, and the log of its factor.

    @property
    def barred(self) -> list[int]:
        return self.exclude + self.seen if self.request.exclude_history else self.exclude

    def boost(self, row: int) -> float:
        rules = zip(self.request.boosts, self.bonuses, strict=True)
        return math.prod([boost.factor for boost, (members, _) in rules if row in members], start=1.0)


def filters_of(request: Request) -> list[Filter | None]:
    """The filters whose masks a request needs: its own, then its slots', then its boosts'."""
    own = all_of(request.scope, request.filter)
    if not request.slots and not request.boosts:
        return [own]
    return [own, *(all_of(own, slot.filter) for slot in request.slots), *(b.filter for b in request.boosts)]


def resolve(snapshot: Snapshot, request: Request) -> Resolved:
    unknown: dict[str, None] = {}

    def known(ids: Sequence[str]) -> list[int]:
        rows = visible_rows(snapshot, request.scope, ids) if ids else []
        if -1 not in rows:
            return rows
        unknown.update((id, None) for id, row in zip(ids, rows, strict=True) if row < 0)
        return [row for row in rows if row >= 0]

    seen = known(request.history)
    candidates = None if request.candidates is None else known(request.candidates)
    exclude = known(request.exclude)
    placed = seen if max(seen, default=0) < snapshot.trie.size else list(filter(snapshot.placed, seen))
    history = np.array(placed[-snapshot.model.window :], np.int64)

    mask, *others = map(snapshot.masks.get, filters_of(request))
    slots = len(request.slots)
    bonuses = [(m, math.log(boost.factor)) for m, boost in zip(others[slots:], request.boosts, strict=True)]
    return Resolved(request, history, seen, exclude, candidates, list(unknown), mask, others[:slots], bonuses)


def visible_rows(snapshot: Snapshot, scope: Filter | None, ids: Sequence[str]) -> list[int]:
    """Each ID's row, or -1 if it is unknown or lies outside `scope`."""
    rows = snapshot.items.rows(ids)
    if scope is not None:
        known = np.flatnonzero(rows >= 0)
        rows[known[~snapshot.masks.passes(scope, rows[known])]] = -1
    return list(rows.tolist())
