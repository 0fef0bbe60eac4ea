"""Slots and caps: from ranked lists of items to the reference page.

A page is a generator. It yields the searches that it needs and is sent their results, so that the
engine can run the searches of a whole batch together, however many rounds each page takes.
"""

from collections import Counter, deque
from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from espalier.catalog.filters.tree import equals
from espalier.engine.resolve import Resolved
from espalier.engine.snapshot import Snapshot
from espalier.index.bitmap import Bitmap
from espalier.search.query import Query, Result

T = TypeVar("T")
Searching: TypeAlias = Generator[list[Query], list[Result], T]


class Picks(NamedTuple):
    """A page, in order."""

    rows: list[int]
    scores: list[float | None]
    slotted: set[int]  # The rows that hold a slot.
    certified: bool


def pick(snapshot: Snapshot, resolved: Resolved, owner: int) -> Searching[Picks]:
    request = resolved.request
    query = Query(
        request.k,
        owner,
        resolved.mask,
        resolved.barred,
        resolved.candidates,
        resolved.bonuses,
        request.beam,
        request.exact,
    )
    if request.slots or request.caps:
        return (yield from _RuledPage(snapshot, resolved, query).fill())
    (result,) = yield [query]
    return Picks(result.items, result.scores, set(), result.certified)


class _Entry(NamedTuple):
    row: int
    score: float | None
    proven: bool
    groups: tuple[int, ...]  # Per cap: a number for the item's value, or -1 for null.


@dataclass
class _Ranking:
    """The best items within one mask, as far as they have been fetched."""

    mask: Bitmap
    positions: list[int]  # The places that it fills, from 1. Empty for the ordinary items.
    entries: deque[_Entry]
    ended: bool = False  # Nothing is left beyond `entries`.


class _RuledPage:
    def __init__(self, snapshot: Snapshot, resolved: Resolved, query: Query) -> None:
        self._snapshot, self._query, self._caps = snapshot, query, resolved.request.caps
        self._slots = [
            _Ranking(mask, positions, deque())
            for slot, mask in zip(resolved.request.slots, resolved.slot_masks, strict=True)
            if (positions := [position for position in slot.positions if position <= query.k])
        ]
        self._ordinary = _Ranking(resolved.mask, [], deque())
        self._scores: dict[int, float | None] = {}  # The rows taken so far.
        self._counts: Counter[tuple[int, int]] = Counter()  # By cap and group.
        self._full: list[tuple[str, int]] = []  # An attribute, and a row with a value that is used up.
        self._certified = True

    def fill(self) -> Searching[Picks]:
        k = self._query.k
        # A slot's best items may have gone to the slots before it.
        wanted = np.cumsum([len(slot.positions) for slot in self._slots]).tolist()
        yield from self._fetch([*self._slots, self._ordinary], [*wanted, k])

        places: dict[int, int] = {}
        for slot in self._slots:
            for done, position in enumerate(slot.positions):
                if position not in places:
                    row = yield from self._take(slot, len(slot.positions) - done)
                    if row is not None:
                        places[position] = row
        slotted = set(places.values())
        for position in range(1, k + 1):
            if position not in places:
                row = yield from self._take(self._ordinary, k - len(places))
                if row is None:
                    break
                places[position] = row
        rows = [places[position] for position in sorted(places)]
        return Picks(rows, [self._scores[row] for row in rows], slotted, self._certified)

    def _take(self, ranking: _Ranking, wanted: int) -> Searching[int | None]:
        """The best row of `ranking` that the page still admits. `wanted` more are to be taken from it."""
        while ranking.entries or not ranking.ended:
            if not ranking.entries:
                yield from self._fetch([ranking], [wanted])
                continue
            row, score, proven, groups = ranking.entries.popleft()
            capped = [(cap, group) for cap, group in enumerate(groups) if group >= 0]
            if row in self._scores or any(self._counts[key] >= self._caps[key[0]].max for key in capped):
                continue
            self._scores[row] = score
            self._certified &= proven
            self._counts.update(capped)
            self._full += [
                (self._caps[cap].attribute, row)
                for cap, group in capped
                if self._counts[cap, group] == self._caps[cap].max
            ]
            return row
        return None

    def _fetch(self, rankings: list[_Ranking], wanted: list[int]) -> Searching[None]:
        """Search among the items that the page still admits, so that the first one found is taken."""
        items, masks = self._snapshot.items, self._snapshot.masks
        full = [
            masks.get(equals(name, items.values(np.array([row]), [name])[0][name]))
            for name, row in self._full
        ]
        queries = []
        for ranking, count in zip(rankings, wanted, strict=True):
            mask = ranking.mask
            for members in full:
                mask = mask.without(members)
            exclude = [*self._query.exclude, *self._scores]
            queries.append(replace(self._query, k=self._with_spares(count), mask=mask, exclude=exclude))

        results = yield queries
        for ranking, query, result in zip(rankings, queries, results, strict=True):
            rows = np.array(result.items, np.int64)
            groups = [items.groups(cap.attribute, rows).tolist() for cap in self._caps]
            ranking.ended = len(rows) < query.k
            ranking.entries.extend(
                _Entry(row, score, rank < result.proven, tuple(values))
                for rank, (row, score, *values) in enumerate(
                    zip(result.items, result.scores, *groups, strict=True)
                )
            )

    def _with_spares(self, count: int) -> int:
        """Caps skip items, and spares cost less than another search. They never widen a given beam."""
        return max(count, min(2 * count, self._query.beam or 2 * count)) if self._caps else count
