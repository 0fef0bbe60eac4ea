"""One model ready to answer: the segment of its index, and one for the items that have come since."""

import copy
import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import pyarrow.compute as pc

from espalier.arrays import Bools, Ints, frozen
from espalier.catalog.filters.tree import Filter
from espalier.catalog.masks import MaskCache
from espalier.catalog.table import Catalog
from espalier.engine.index import Index
from espalier.engine.listing import best_listed
from espalier.engine.newcomers import Admitted
from espalier.engine.plan import Plan
from espalier.engine.segment import Search, Segment, Selection
from espalier.index.bitmap import Bitmap
from espalier.index.build import build_trie
from espalier.index.order import Order
from espalier.models.base import Context, Related
from espalier.search.beam import Kernel
from espalier.search.cpu import CpuKernel
from espalier.search.decoder import Decoder
from espalier.search.gpu.loading import load_kernel
from espalier.search.query import Result
from espalier.search.tensor import TensorKernel


@dataclass(frozen=True)
class Runtime:
    """Where retrievers run, and with how much memory for masks."""

    device: str = "cpu"
    mask_bytes: int = 256 << 20
    eager: bool = False  # On a GPU, capture no graphs.


class Retriever:
    """It never changes, so a request that has one reads one set of items."""

    def __init__(self, index: Index, catalog: Catalog, masks: MaskCache, runtime: Runtime) -> None:
        self.index, self.model, self.order = index, index.model, index.order
        self._catalog, self._masks, self._runtime = catalog, masks, runtime
        load = partial(_load_kernel, index, runtime)
        self.segment = Segment(self.model, self.order, index.sorted_sids, index.id_rank, load, runtime.device)
        self._admitted: Admitted | None = None
        self._later: Segment | None = None

    def admitting(self, admitted: Admitted) -> Self:
        """A retriever that also has these items."""
        other, device = copy.copy(self), self._runtime.device
        other._admitted = other._later = None
        if len(admitted.rows):
            places = np.lexsort(admitted.sids.T[::-1])
            rows, sids, model = admitted.rows[places], admitted.sids[places], self.model
            id_rank = frozen(pc.rank(self._catalog.id_column.strings(rows)).to_numpy().astype(np.int32))

            def load() -> Kernel:
                """So short-lived a trie is not worth compiling a kernel for, or capturing graphs."""
                return TensorKernel(build_trie(sids, model.vocab_sizes)[0], device)

            other._admitted, other._later = (
                admitted,
                Segment(model, Order(rows), lambda: sids, id_rank, load, device),
            )
        return other

    @property
    def kernel(self) -> Kernel:
        return self.segment.kernel

    @property
    def admitted_rows(self) -> Ints:
        """Ascending."""
        return np.zeros(0, np.int64) if self._admitted is None else self._admitted.rows

    @property
    def related(self) -> Related | None:
        return (
            self._admitted.newcomers.related if self._admitted else self.model.related(self.index.placement)
        )

    def holds(self, row: int) -> bool:
        """Whether a page can have the item."""
        return row in self.order or (self._later is not None and row in self._later.order)

    def are_placed(self, rows: Ints) -> Bools:
        """Whether each has a SID. A deleted item of the index keeps it, and so still counts as history."""
        placed = self.index.are_placed(rows)
        return placed if self._later is None else placed | (self._later.order.holds(rows) & (rows >= 0))

    def sids(self, rows: Ints) -> Ints:
        """Of rows that are placed."""
        known = self.index.placement.sids
        if self._admitted is None:
            return known.take(rows, 0)
        sids = self._admitted.sids.take(self._admitted.rows.searchsorted(rows), 0, mode="clip")
        sids[rows < len(known)] = known[rows[rows < len(known)]]
        return sids

    def mask(self, filter: Filter | None) -> Bitmap:
        """The eligible products of the index, in its trie's order."""
        return self._masks.get(filter).bitmaps[self.order]

    def members(self, mask: Selection, rows: Ints) -> Bools:
        """Which of `rows`, all of which it holds, are in `mask`."""
        if self._later is None:
            return mask.bitmap(self.order).holds(self.order.position_array(rows))
        found = np.zeros(len(rows), np.bool_)
        for order in (self.order, self._later.order):
            held = order.holds(rows)
            found[held] = mask.bitmap(order).holds(order.position_array(rows[held]))
        return found

    def encode(self, contexts: Sequence[Context]) -> Decoder:
        if self._admitted is not None:
            return self._admitted.newcomers.encode(contexts)
        return self.model.encode(self.index.placement, contexts)

    def search(self, decoder: Decoder, searches: Sequence[Search], counts: dict[str, int]) -> list[Result]:
        """Each search's best rows. `counts` gains one for each search, under the plan that it had."""
        if not any(search.listing for search in searches):
            return self._search_model(decoder, searches, counts)
        results = [self._search_listing(search) for search in searches]
        # The model fills what is left, where an item that is not listed may still make the page.
        rest = {
            place: replace(search, exclude=search.exclude + listed.items)
            for place, (search, listed) in enumerate(zip(searches, results, strict=True))
            if not search.listing
            or self._floor(search, listed) <= search.listing.rest + sum(max(b, 0) for _, b in search.bonuses)
        }
        counts[Plan.SCAN] = counts.get(Plan.SCAN, 0) + len(searches) - len(rest)
        found = self._search_model(decoder, list(rest.values()), counts) if rest else []
        for (place, search), result in zip(rest.items(), found, strict=True):
            if search.listing:
                result.scores = [
                    None if score is None else score + search.listing.rest for score in result.scores
                ]
                result = self._merge(search, result, results[place])
            results[place] = result
        return results

    def _search_listing(self, search: Search) -> Result:
        if not (listing := search.listing):
            return Result([], [], 0)
        held = self.order.holds(listing.rows)
        listing = listing.where(held | self._later.order.holds(listing.rows) if self._later else held)
        eligible = self.members(search.mask, listing.rows) & ~np.isin(listing.rows, search.exclude)
        for other in search.without:
            eligible &= ~self.members(other, listing.rows)
        if search.candidates is not None:
            eligible &= np.isin(listing.rows, search.candidates)
        listing, bonuses = listing.where(eligible), np.zeros(np.count_nonzero(eligible))
        for mask, bonus in search.bonuses:
            bonuses += bonus * self.members(mask, listing.rows)
        return best_listed(listing, bonuses, search.k, self._catalog)

    def _search_model(
        self, decoder: Decoder, searches: Sequence[Search], counts: dict[str, int]
    ) -> list[Result]:
        results, plans = self.segment.search(decoder, searches)
        for plan in set(plans):
            counts[plan] = counts.get(plan, 0) + plans.count(plan)
        if self._later is None:
            return results
        again = [
            replace(search, beam=None, floor=self._floor(search, result))
            for search, result in zip(searches, results, strict=True)
        ]
        return list(map(self._merge, searches, results, self._later.search(decoder, again)[0]))

    def warm_up(self) -> None:
        """Compile every kernel for these arrays, so that no request waits for it."""
        mask, positions = self._masks.get(None), np.arange(min(2, self.order.size))
        self.are_placed(positions)
        self.mask(None).without(self.mask(None)).assign(positions, positions >= 0)
        rows = self.order.rows(positions).tolist()
        searches = [
            Search(2, 0, mask, rows[:1], beam=2),
            Search(2, 1, mask, [], beam=2),
            Search(2, 0, mask, [], rows),
        ]
        self.search(_sample(self.index, self.encode), searches, {})

    def _ranks(self, search: Search, items: list[int], scores: list[float | None]) -> list[float]:
        ranks = [-math.inf if score is None else score for score in scores]
        for mask, bonus in search.bonuses if items else ():
            members = self.members(mask, np.array(items)).tolist()
            ranks = [rank + bonus * member for rank, member in zip(ranks, members, strict=True)]
        return ranks

    def _floor(self, search: Search, result: Result) -> float:
        """What a later item must reach to make the page, less a margin for the kernel's own rounding."""
        if len(result.items) < search.k:
            return -math.inf
        (last,) = self._ranks(search, result.items[-1:], result.scores[-1:])
        return last - 1e-4 * (1 + abs(last))

    def _merge(self, search: Search, first: Result, second: Result) -> Result:
        if not second.items:
            return first
        ranked = [
            zip(
                [-rank for rank in self._ranks(search, one.items, one.scores)],
                self._catalog.ids(np.array(one.items, np.int64)),
                one.items,
                one.scores,
                strict=True,
            )
            for one in (first, second)
        ]
        best = list(heapq.merge(*ranked))[: search.k]  # UTF-8 sorts as code points do.
        items = [item for _, _, item, _ in best]
        # Below the last item that an unfinished search has proved, it may have missed any.
        proven = len(items)
        for one in (first, second):
            if not one.proven and one.items:
                proven = 0
            elif not one.certified and (last := one.items[one.proven - 1]) in items:
                proven = min(proven, items.index(last) + 1)
        return Result(items, [score for *_, score in best], proven)


def _load_kernel(index: Index, runtime: Runtime) -> Kernel:
    if runtime.device == "cpu":
        return CpuKernel(index.trie)
    sample = partial(_sample, index, partial(index.model.encode, index.placement))
    return load_kernel(index.trie, runtime.device, sample, runtime.mask_bytes, runtime.eager)


def _sample(index: Index, encode: Callable[[list[Context]], Decoder]) -> Decoder:
    """Two histories: a short one and an empty one."""
    rows = index.order.rows(np.arange(min(2, index.order.size, index.model.window)))
    return encode([Context(rows), Context(rows[:0])])
