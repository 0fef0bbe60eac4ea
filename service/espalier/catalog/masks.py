"""The masks of the filters in use."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
import pyarrow as pa

from espalier.arrays import Bools, Ints
from espalier.catalog.apply import apply_changes
from espalier.catalog.changes import Change
from espalier.catalog.filters.evaluate import Predicate
from espalier.catalog.filters.tree import And, Compare, Contains, Filter
from espalier.catalog.mask import HORIZON, Mask
from espalier.catalog.schema import PARENT
from espalier.catalog.shortlist import Shortlist
from espalier.catalog.table import Catalog
from espalier.catalog.values import SECOND, now_micros
from espalier.index.order import Order

TICK = SECOND // 2  # now() moves in steps of this, so that most requests find their mask current.
MOST_TESTED = 2000  # Up to so many candidates are tested row by row, and need no filter's mask.
QUICK_PATCH_ROWS = 1 << 14  # A mask that is further behind is better rebuilt off the engine thread.
# The budget bounds the number of masks too. A small catalog's would otherwise be so many that the collector
# stops every request for a large part of a second while it walks them.
FEWEST_ADMITTED, BYTES_PER_ADMISSION = 1024, 1 << 17


class MaskCache:
    """Masks in each of `orders`, least recently used first, within a byte budget that always admits one.

    `get` and `among` belong to the thread that changes the table. The rest are safe on any thread.
    """

    def __init__(
        self,
        catalog: Catalog,
        orders: Sequence[Order],
        budget_bytes: int,
        clock: Callable[[], int] = now_micros,
    ) -> None:
        self._catalog = catalog
        self._orders = orders
        self.budget_bytes = budget_bytes
        self.nbytes = 0
        self._clock = clock
        self._masks: OrderedDict[str, Mask] = OrderedDict()
        self._lock = threading.Lock()
        self._predicate = lru_cache(64)(lambda filter: Predicate(filter, catalog))

    def get(self, filter: Filter | None) -> Mask:
        """The filter's mask, as of now. A later `get` may patch it in place."""
        key, catalog = _key(filter), self._catalog
        with self._lock:
            if (mask := self._masks.get(key)) is not None:
                self._masks.move_to_end(key)
        now = self._now() if mask is None or mask.predicate.clocks else mask.now
        if (
            mask is None
            or not mask.is_patchable(now)
            or (mask.revision != catalog.journal.revision and not mask.follow())
        ):
            return self._build(filter)
        if now != mask.now:
            mask.advance(now)
            self._keep(key, mask)
        return mask

    def has(self, filter: Filter | None) -> bool:
        """Whether `get` would be quick. If not, call `prepare` on another thread first."""
        mask, journal = self._masks.get(_key(filter)), self._catalog.journal
        if mask is None or not mask.is_patchable(self._now(), margin=HORIZON // 10):
            return False
        since = mask.revision
        return journal.revision - since <= QUICK_PATCH_ROWS or not journal.touched(mask.fields, since)

    def prepare(self, filter: Filter | None) -> None:
        """Do the scan of a first use, without the GIL, while the table goes on changing."""
        if not self.has(filter):
            self._build(filter)

    def passes(self, filter: Filter | None, rows: Ints) -> Bools:
        """The filter alone, for any rows of the table, whatever their availability."""
        return self._bound(filter).passes(rows, self._now())

    def among(self, filter: Filter | None, candidates: Ints) -> Shortlist:
        """In place of the filter's mask, for these rows alone."""
        catalog = self._catalog
        if catalog.variants and len(candidates) > MOST_TESTED:
            offers, _ = catalog.offers(candidates, self.get(filter).offers)
            return Shortlist(catalog, offers)
        offers, _ = catalog.offers(candidates)
        return Shortlist(catalog, offers[self._bound(filter).test(offers, self._now())])

    def recent(self, count: int) -> list[Filter | None]:
        """The filters used last, newest first: those worth preparing on the next snapshot."""
        with self._lock:
            return [mask.filter for mask in reversed(self._masks.values())][:count]

    def _bound(self, filter: Filter | None) -> Predicate:
        predicate = self._predicate(filter)
        if predicate.schema is not self._catalog.schema:
            self._predicate.cache_clear()
            predicate = Predicate(filter, self._catalog)
        return predicate

    def _now(self) -> int:
        return self._clock() // TICK * TICK

    def _build(self, filter: Filter | None) -> Mask:
        mask = Mask(filter, self._catalog, self._orders, self._now())
        self._keep(_key(filter), mask)
        return mask

    def _keep(self, key: str, mask: Mask) -> None:
        with self._lock:
            if (replaced := self._masks.pop(key, None)) is not None:
                self.nbytes -= replaced.charged
            mask.charged = mask.nbytes
            self.nbytes += mask.charged
            self._masks[key] = mask
            most = max(FEWEST_ADMITTED, self.budget_bytes // BYTES_PER_ADMISSION)
            while len(self._masks) > (1 if self.nbytes > self.budget_bytes else most):
                self.nbytes -= self._masks.popitem(last=False)[1].charged


def _key(filter: Filter | None) -> str:
    return "" if filter is None else filter.key


def warm_up() -> None:
    """Compile every kernel that changes and filters use, so that no request waits for one."""
    columns = {"id": ["a", "b", "c"], "tags": [["x"]] * 3}
    for table in (pa.table(columns), pa.table(columns | {PARENT: [None, "a", None]})):
        catalog, order = Catalog.from_arrow(table), Order(np.arange(3))
        masks = MaskCache(catalog, [order], budget_bytes=1 << 20)
        masks.get(Filter.of(And((Compare("id", ">", "a"), Contains("tags", "x")))))
        masks.get(None)
        apply_changes(catalog, [Change("c", {"available": False}, as_of=1)], 0, "")
        masks.get(None).first_offers(rows := catalog.rows(["a"]))
        masks.among(None, rows).first_offers(rows)
    apply_changes(catalog, [Change("c", {PARENT: "a"}, as_of=1)], 0, "")
