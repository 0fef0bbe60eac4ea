"""Slots and caps: from ranked lists of items to the reference page.

A page is a generator. It yields the searches that it needs and is sent their results, so that the
engine can run the searches of a whole batch together, however many rounds each page takes.
"""

import math
from collections import Counter, deque
from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from espalier.catalog.filters.tree import Compare, own
from espalier.catalog.mask import Mask
from espalier.catalog.table import Catalog
from espalier.engine.request import Request
from espalier.search.query import Query, Result

T = TypeVar("T")
Searching: TypeAlias = Generator[list[Query], list[Result], T]


class Picks(NamedTuple):
    """A page, in order. Here, as in the search, an item is its position in the trie."""

    positions: list[int]
    scores: list[float | None]
    slotted: dict[int, Mask]  # The items that hold a slot, each with that slot's mask.
    certified: bool


def pick(catalog: Catalog, request: Request, owner: int) -> Searching[Picks]:
    asked, order = request.asked, request.retriever.order
    query = Query(
        asked.k,
        owner,
        request.mask.bitmaps[order],
        order.positions(request.exclude + request.seen + request.disliked),
        None if request.candidates is None else order.positions(request.candidates),
        [
            (mask.bitmaps[order], math.log(asked.boosts[i].factor))
            for i, mask in enumerate(request.boost_masks)
        ],
        asked.beam,
        asked.exact,
    )
    if asked.slots or asked.caps:
        return (yield from _RuledPage(catalog, request, query).fill())
    (result,) = yield [query]
    return Picks(result.items, result.scores, {}, result.certified)


class _Ranked(NamedTuple):
    item: int
    score: float | None
    proven: bool
    groups: tuple[float | None, ...]  # Per cap: a number for the item's value, or None for null.


@dataclass
class _Ranking:
    """The best items within one mask, as far as they have been fetched."""

    mask: Mask
    places: list[int]  # The places on the page that it fills, from 1. Empty for the ordinary items.
    entries: deque[_Ranked]
    ended: bool = False  # Nothing is left beyond `entries`.


class _RuledPage:
    def __init__(self, catalog: Catalog, request: Request, query: Query) -> None:
        self._catalog, self._retriever = catalog, request.retriever
        self._query, self._caps = query, request.asked.caps
        self._slots = [
            _Ranking(mask, places, deque())
            for slot, mask in zip(request.asked.slots, request.slot_masks, strict=True)
            if (places := [place for place in slot.positions if place <= query.k])
        ]
        self._ordinary = _Ranking(request.mask, [], deque())
        self._scores: dict[int, float | None] = {}  # The items taken so far.
        self._counts: Counter[tuple[int, float]] = Counter()  # By cap and group.
        self._full: list[tuple[str, int]] = []  # An attribute, and an item with a value that is used up.
        self._certified = True

    def fill(self) -> Searching[Picks]:
        k = self._query.k
        # A slot's best items may have gone to the slots before it.
        wanted = np.cumsum([len(slot.places) for slot in self._slots]).tolist()
        yield from self._fetch([*self._slots, self._ordinary], [*wanted, k])

        filled: dict[int, int] = {}
        slotted = {}
        for slot in self._slots:
            for done, place in enumerate(slot.places):
                if place not in filled:
                    item = yield from self._take(slot, len(slot.places) - done)
                    if item is not None:
                        filled[place], slotted[item] = item, slot.mask
        for place in range(1, k + 1):
            if place not in filled:
                item = yield from self._take(self._ordinary, k - len(filled))
                if item is None:
                    break
                filled[place] = item
        picked = [filled[place] for place in sorted(filled)]
        return Picks(picked, [self._scores[item] for item in picked], slotted, self._certified)

    def _take(self, ranking: _Ranking, wanted: int) -> Searching[int | None]:
        """The best item of `ranking` that the page still admits. `wanted` more are to be taken from it."""
        while ranking.entries or not ranking.ended:
            if not ranking.entries:
                yield from self._fetch([ranking], [wanted])
                continue
            item, score, proven, groups = ranking.entries.popleft()
            capped = [(cap, group) for cap, group in enumerate(groups) if group is not None]
            if item in self._scores or any(self._counts[key] >= self._caps[key[0]].max for key in capped):
                continue
            self._scores[item] = score
            self._certified &= proven
            self._counts.update(capped)
            self._full += [
                (self._caps[cap].attribute, item)
                for cap, group in capped
                if self._counts[cap, group] == self._caps[cap].max
            ]
            return item
        return None

    def _fetch(self, rankings: list[_Ranking], wanted: list[int]) -> Searching[None]:
        """Search among the items that the page still admits, so that the first one found is taken."""
        catalog, order = self._catalog, self._retriever.order
        full = [
            self._retriever.mask(own(Compare(name, "=", catalog.values(order.rows([item]), [name])[0][name])))
            for name, item in self._full
        ]
        queries = []
        for ranking, count in zip(rankings, wanted, strict=True):
            mask = ranking.mask.bitmaps[order]
            for members in full:
                mask = mask.without(members)
            exclude = [*self._query.exclude, *self._scores]
            queries.append(replace(self._query, k=self._with_spares(count), mask=mask, exclude=exclude))

        results = yield queries
        for ranking, query, result in zip(rankings, queries, results, strict=True):
            rows = order.rows(result.items)
            groups = [catalog.groups(cap.attribute, rows) for cap in self._caps]
            ranking.ended = len(rows) < query.k
            ranking.entries.extend(
                _Ranked(item, score, rank < result.proven, tuple(values))
                for rank, (item, score, *values) in enumerate(
                    zip(result.items, result.scores, *groups, strict=True)
                )
            )

    def _with_spares(self, count: int) -> int:
        """Caps skip items, and spares cost less than another search. They never widen a given beam."""
        return max(count, min(2 * count, self._query.beam or 2 * count)) if self._caps else count
