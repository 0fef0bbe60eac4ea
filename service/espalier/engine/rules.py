"""Slots and caps: from ranked lists of items to the reference page.

A page that has any is a generator. It yields the searches that it needs and is sent their results, so that
the engine can run the searches of a whole batch together, however many rounds each page takes.
"""

from collections import Counter, deque
from collections.abc import Generator
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, TypeAlias, TypeVar

import numpy as np

from espalier.catalog.filters.tree import Filter, OneOf, own
from espalier.catalog.mask import Mask
from espalier.catalog.shortlist import Shortlist
from espalier.engine.request import Pause, Request
from espalier.engine.segment import Search, Selection
from espalier.engine.snapshot import Snapshot
from espalier.search.query import Result

T = TypeVar("T")
Searching: TypeAlias = Generator[list[Search], list[Result], T]

_FIRST_FOR_A_SLOT = 64  # The most that is fetched before a slot's turn, since others may take its places.
_GROWTH = 4  # Of each further fetch, while a cap passes over items.
_ITEMS_A_PAUSE = 128


@dataclass(slots=True)
class Picks(Result):
    """A page that rules have filled, in order. Either all of it is proven or none."""

    slotted: dict[int, Selection]  # The items that hold a slot, each with that slot's mask.


@dataclass
class _Ranking:
    """The best items within one mask, as far as they have been fetched."""

    mask: Selection
    places: list[int]  # The places on the page that it fills, from 1. Empty for the ordinary items.
    # An item, its score, whether it is proven, and then per cap a number for its value, or None for null.
    entries: deque[tuple[Any, ...]] = field(default_factory=deque)
    ended: bool = False  # Nothing is left beyond `entries`.
    skipped: list[int] = field(default_factory=list)  # The items that a cap has ruled out.


class RuledPage:
    def __init__(self, snapshot: Snapshot, request: Request, search: Search, pause: Pause | None) -> None:
        self._catalog, self._masks, self._pause = snapshot.catalog, snapshot.masks, pause
        self._search, self._caps = search, request.asked.caps
        self._spare_items = request.retriever.model.costs.spare_items
        self._slots = [
            _Ranking(mask, places)
            for slot, mask in zip(request.asked.slots, request.slot_masks, strict=True)
            if (places := [place for place in slot.positions if place <= search.k])
        ]
        self._ordinary = _Ranking(request.mask, [])
        self._scores: dict[int, float | None] = {}  # The items taken so far.
        self._counts: Counter[tuple[int, float]] = Counter()  # By cap and group.
        self._full: dict[tuple[int, float], int] = {}  # The groups that are used up, each with an item of it.
        self._certified = True

    def fill(self) -> Searching[Picks]:
        k = self._search.k
        # A slot's best items may have gone to the slots before it.
        wanted = [
            min(count, _FIRST_FOR_A_SLOT) for count in accumulate(len(slot.places) for slot in self._slots)
        ]
        yield from self._fetch([*self._slots, self._ordinary], [*wanted, k])

        filled: dict[int, int] = {}
        slotted = {}
        for slot in self._slots:
            places = [place for place in dict.fromkeys(slot.places) if place not in filled]
            for done, place in enumerate(places):
                if (item := (yield from self._take(slot, len(places) - done))) is None:
                    break
                filled[place], slotted[item] = item, slot.mask
        for place in range(1, k + 1):
            if place not in filled:
                item = yield from self._take(self._ordinary, k - len(filled))
                if item is None:
                    break
                filled[place] = item
        picked = [filled[place] for place in sorted(filled)]
        return Picks(picked, [self._scores[item] for item in picked], len(picked) * self._certified, slotted)

    def _take(self, ranking: _Ranking, wanted: int) -> Searching[int | None]:
        """The best item of `ranking` that the page still admits. `wanted` more are to be taken from it."""
        while ranking.entries or not ranking.ended:
            if not ranking.entries:
                yield from self._fetch([ranking], [wanted])
                continue
            if self._pause and not len(ranking.entries) % _ITEMS_A_PAUSE:
                self._pause()
            item, score, proven, *groups = ranking.entries.popleft()
            if item in self._scores:
                continue
            capped = [(cap, group) for cap, group in enumerate(groups) if group is not None]
            if not self._full.keys().isdisjoint(capped):
                ranking.skipped.append(item)
                continue
            self._scores[item] = score
            self._certified &= proven
            for key in capped:
                self._counts[key] += 1
                if self._counts[key] == self._caps[key[0]].max:
                    self._full[key] = item
            return int(item)
        return None

    def _fetch(self, rankings: list[_Ranking], wanted: list[int]) -> Searching[None]:
        searches = list(map(self._next_search, rankings, wanted))
        results = yield searches
        for ranking, search, result in zip(rankings, searches, results, strict=True):
            rows = np.array(result.items, np.int64)
            groups = [self._catalog.groups(cap.attribute, rows) for cap in self._caps]
            proven = [True] * result.proven + [False] * (len(rows) - result.proven)
            ranking.ended = len(rows) < search.k
            ranking.entries.extend(zip(result.items, result.scores, proven, *groups, strict=True))

    def _next_search(self, ranking: _Ranking, wanted: int) -> Search:
        """For the items after those that `ranking` has given.

        Fetching more and skipping costs less than the scan of the catalog that masks a cap's full values.
        """
        search, skipped = self._search, len(ranking.skipped)
        # Spares cost less than another search. At first they do not widen a given beam.
        k = max(wanted, min(2 * wanted, search.beam or 2 * wanted)) if self._caps else wanted
        more, without = max(k, (_GROWTH - 1) * skipped), list[Mask]()
        if self._full and not isinstance(ranking.mask, Shortlist):
            full = self._full_values()
            if skipped + more > max(self._spare_items, 2 * k) or all(map(self._masks.has, full)):
                more, without = max(k, min(more, self._spare_items)), list(map(self._masks.get, full))
        exclude = [*search.exclude, *self._scores, *ranking.skipped]
        return replace(search, k=more, mask=ranking.mask, exclude=exclude, without=without)

    def _full_values(self) -> list[Filter]:
        """For each cap that has any, the filter that passes the values that are used up."""
        filters = []
        for number, cap in enumerate(self._caps):
            if rows := [item for (theirs, _), item in self._full.items() if theirs == number]:
                values = {
                    each[cap.attribute] for each in self._catalog.values(np.array(rows), [cap.attribute])
                }
                if values := values - {None}:  # An item may have changed during a pause.
                    filters.append(own(OneOf(cap.attribute, tuple(sorted(values)))))
        return filters
