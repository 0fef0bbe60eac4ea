"""Each filter's eligible items, evaluated once on the catalog and kept as a bitmap in each trie's order.

The bitmaps are patched as rows change and time passes.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
import pyarrow as pa

from espalier.arrays import Bools, Ints
from espalier.catalog.columns import Rows
from espalier.catalog.filters.evaluate import Predicate
from espalier.catalog.filters.tree import And, Compare, Contains, Filter
from espalier.catalog.table import Catalog
from espalier.catalog.values import SECOND, now_micros
from espalier.index.bitmap import Bitmap
from espalier.index.order import Order

TICK = SECOND // 2  # now() moves in steps of this, so that most requests find their mask current.
HORIZON = 600 * SECOND  # How far ahead a mask lists the rows that now() will pass.
QUICK_PATCH_ROWS = 1 << 14  # A mask that is further behind is better rebuilt off the engine thread.


class _Mask:
    def __init__(self, filter: Filter | None, catalog: Catalog, orders: Sequence[Order], now: int) -> None:
        self.revision = catalog.journal.revision  # Before the scan, so that changes during it are patched.
        self.filter = filter
        self.predicate = Predicate(filter, catalog)
        self.fields = self.predicate.attributes | {"available"}
        self.now, self.horizon = now, now + HORIZON
        self.upcoming: list[Ints] = []  # int64 [2, n]: a time up to the horizon, and a row to retest then.
        scanned = slice(0, max(order.span for order in orders))
        eligible = self._eligible(catalog, scanned)
        self.bitmaps = {order: Bitmap(order.permute(eligible)) for order in orders}
        self._watch(scanned)
        self.charged = 0  # The bytes that the cache has counted for it.

    @property
    def nbytes(self) -> int:
        overhead = 2048 + 16 * len(self.filter.key if self.filter else "")  # The tree and its closures.
        arrays = [*(bitmap.words for bitmap in self.bitmaps.values()), *self.upcoming]
        return sum(array.nbytes for array in arrays) + overhead

    def is_patchable(self, catalog: Catalog, now: int, margin: int = 0) -> bool:
        in_time = not self.predicate.clocks or self.now <= now <= self.horizon - margin
        return in_time and self.predicate.schema is catalog.schema

    def follow(self, catalog: Catalog) -> bool:
        """Retest the rows that changed. False if the journal no longer has them."""
        journal = catalog.journal
        if journal.touched(self.fields, self.revision):
            if (rows := journal.rows(self.revision)) is None:
                return False
            self._retest(catalog, rows)
            self._watch(rows)
        self.revision = journal.revision
        return True

    def advance(self, catalog: Catalog, now: int) -> None:
        """Retest the rows whose time now() has reached."""
        self.now = now
        if self.upcoming:
            upcoming = np.concatenate(self.upcoming, axis=1)
            times, rows = upcoming
            if len(due := rows[times <= now]):
                self._retest(catalog, due)
            later = times >= now  # A row that equals the bound changes again just after.
            self.upcoming = [upcoming[:, later]] if later.any() else []

    def _retest(self, catalog: Catalog, rows: Ints) -> None:
        eligible = self._eligible(catalog, rows)
        for order, bitmap in self.bitmaps.items():
            bitmap.assign(order.position_array(rows), eligible)

    def _eligible(self, catalog: Catalog, rows: Rows) -> Bools:
        eligible = self.predicate.test(rows, self.now)
        eligible &= catalog.available[rows]
        return eligible

    def _watch(self, rows: Rows) -> None:
        for column, offset in self.predicate.clocks:
            cells = column.at(rows)
            near = ((cells >= self.now + offset) & (cells <= self.horizon + offset)).nonzero()[0]
            if len(near):
                self.upcoming.append(
                    np.stack([cells[near] - offset, near if isinstance(rows, slice) else rows[near]])
                )


class MaskCache:
    """Masks in each of `orders`, least recently used first, within a byte budget that always admits one.

    `get` belongs to the thread that changes the table. The other methods are safe on any thread.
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
        self._masks: OrderedDict[str, _Mask] = OrderedDict()
        self._lock = threading.Lock()
        self._predicate = lru_cache(64)(lambda filter: Predicate(filter, catalog))

    def get(self, filter: Filter | None, order: Order) -> Bitmap:
        """The available items that pass, now. A later `get` may patch the same bitmap in place."""
        key, catalog = _key(filter), self._catalog
        with self._lock:
            if (mask := self._masks.get(key)) is not None:
                self._masks.move_to_end(key)
        now = self._now() if mask is None or mask.predicate.clocks else mask.now
        if (
            mask is None
            or not mask.is_patchable(catalog, now)
            or (mask.revision != catalog.journal.revision and not mask.follow(catalog))
        ):
            return self._build(filter).bitmaps[order]
        if now != mask.now:
            mask.advance(catalog, now)
            self._keep(key, mask)
        return mask.bitmaps[order]

    def has(self, filter: Filter | None) -> bool:
        """Whether `get` would be quick. If not, call `prepare` on another thread first."""
        mask, journal = self._masks.get(_key(filter)), self._catalog.journal
        if mask is None or not mask.is_patchable(self._catalog, self._now(), margin=HORIZON // 10):
            return False
        since = mask.revision
        return journal.revision - since <= QUICK_PATCH_ROWS or not journal.touched(mask.fields, since)

    def prepare(self, filter: Filter | None) -> None:
        """Do the scan of a first use, without the GIL, while the table goes on changing."""
        if not self.has(filter):
            self._build(filter)

    def passes(self, filter: Filter | None, rows: Ints) -> Bools:
        """The filter alone, for any rows of the table, whatever their availability."""
        predicate = self._predicate(filter)
        if predicate.schema is not self._catalog.schema:
            self._predicate.cache_clear()
            predicate = Predicate(filter, self._catalog)
        return predicate.test(rows, self._now())

    def recent(self, count: int) -> list[Filter | None]:
        """The filters used last, newest first: those worth preparing on the next snapshot."""
        with self._lock:
            return [mask.filter for mask in reversed(self._masks.values())][:count]

    def _now(self) -> int:
        return self._clock() // TICK * TICK

    def _build(self, filter: Filter | None) -> _Mask:
        mask = _Mask(filter, self._catalog, self._orders, self._now())
        self._keep(_key(filter), mask)
        return mask

    def _keep(self, key: str, mask: _Mask) -> None:
        with self._lock:
            if (replaced := self._masks.pop(key, None)) is not None:
                self.nbytes -= replaced.charged
            mask.charged = mask.nbytes
            self.nbytes += mask.charged
            self._masks[key] = mask
            while self.nbytes > self.budget_bytes and len(self._masks) > 1:
                self.nbytes -= self._masks.popitem(last=False)[1].charged


def _key(filter: Filter | None) -> str:
    return "" if filter is None else filter.key


def warm_up() -> None:
    """Compile every kernel that changes and filters use, so that no request waits for one."""
    catalog = Catalog.from_arrow(pa.table({"id": ["a", "b", "c"], "tags": [["x"]] * 3}))
    order = Order(np.arange(len(catalog)))
    masks = MaskCache(catalog, [order], budget_bytes=0)
    masks.get(Filter.of(And((Compare("id", ">", "a"), Contains("tags", "x")))), order)
    masks.get(None, order).assign(catalog.rows(["a"]), np.zeros(1, np.bool_))
