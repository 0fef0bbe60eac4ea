"""One filter's eligible products, evaluated once on the catalog and kept as a bitmap in each trie's order."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np

from espalier.arrays import Bools, Ints
from espalier.catalog.columns import Rows
from espalier.catalog.filters.evaluate import Predicate
from espalier.catalog.filters.tree import Filter
from espalier.catalog.schema import PARENT
from espalier.catalog.strings import with_room
from espalier.catalog.table import Catalog
from espalier.catalog.values import SECOND
from espalier.index.bitmap import Bitmap
from espalier.index.order import Order
from espalier.jit import brief_kernel

HORIZON = 600 * SECOND  # How far ahead a mask lists the rows that now() will pass.


class Mask:
    """A product is eligible if it is available, and one of its offers is both available and passes.

    It is patched as rows change and time passes.
    """

    def __init__(self, filter: Filter | None, catalog: Catalog, orders: Sequence[Order], now: int) -> None:
        self.revision = catalog.journal.revision  # Before the scan, so that changes during it are patched.
        self.filter, self._catalog = filter, catalog
        self.predicate = Predicate(filter, catalog)
        self.fields = self.predicate.attributes | {"available", PARENT}
        self.now, self.horizon = now, now + HORIZON
        self.upcoming: list[Ints] = []  # int64 [2, n]: a time up to the horizon, and a row to retest then.
        self.charged = 0  # The bytes that the cache has counted for it.

        self._own, self._variants = filter is not None and filter.own, catalog.variants
        by_offer = self._variants is not None and not self._own
        scanned = slice(0, len(catalog) if by_offer else max(order.span for order in orders))
        eligible = self._offered(scanned)
        self.offers = np.zeros(0, np.uint8)  # A bit for each row as an offer, if there are variants.
        if self._variants and not self._own:
            self.offers = np.packbits(eligible, bitorder="little")
            eligible = self._variants.any_offer(eligible) & catalog.available[scanned]
        self.bitmaps = {order: Bitmap(order.permute(eligible)) for order in orders}
        self._later: WeakKeyDictionary[Order, Bitmap] = WeakKeyDictionary()
        self._watch(slice(0, len(catalog)))

    @property
    def nbytes(self) -> int:
        overhead = 2048 + 16 * len(self.filter.key if self.filter else "")  # The tree and its closures.
        arrays = [*(bitmap.words for bitmap in self.bitmaps.values()), *self.upcoming, self.offers]
        return sum(array.nbytes for array in arrays) + overhead

    def first_offers(self, products: Ints) -> Ints:
        """The row of each product's first offer by ID that is available and passes, or -1."""
        offers, places = self._catalog.offers(products, self.offers)
        return self._catalog.id_column.pool.least(offers, places, len(products))

    def bitmap(self, order: Order) -> Bitmap:
        """In an order that it was made for, or in one of a few rows, which are tested at the first call."""
        if (bitmap := self.bitmaps.get(order)) is None and (bitmap := self._later.get(order)) is None:
            bitmap = self._later[order] = Bitmap(self._eligible(order.rows()))
        return bitmap

    def is_patchable(self, now: int, margin: int = 0) -> bool:
        in_time = not self.predicate.clocks or self.now <= now <= self.horizon - margin
        return (
            in_time
            and self.predicate.schema is self._catalog.schema
            and self._variants is self._catalog.variants
        )

    def follow(self) -> bool:
        """Retest the rows that changed. False if the journal no longer has them."""
        journal = self._catalog.journal
        if journal.touched(self.fields, self.revision):
            if (rows := journal.rows(self.revision)) is None:
                return False
            self._retest(rows)
            self._watch(rows)
        self.revision = journal.revision
        return True

    def advance(self, now: int) -> None:
        """Retest the rows whose time now() has reached."""
        self.now = now
        if self.upcoming:
            upcoming = np.concatenate(self.upcoming, axis=1)
            times, rows = upcoming
            if len(due := rows[times <= now]):
                self._retest(due)
            later = times >= now  # A row that equals the bound changes again just after.
            self.upcoming = [upcoming[:, later]] if later.any() else []

    def _retest(self, rows: Ints) -> None:
        if self._variants and not self._own:
            rows = np.union1d(rows, self._catalog.products(rows))
        eligible = self._eligible(rows)
        for order, bitmap in (*self.bitmaps.items(), *self._later.items()):
            bitmap.assign(order.position_array(rows), eligible)

    def _eligible(self, rows: Ints) -> Bools:
        """Test these rows, and note which of their offers pass."""
        catalog = self._catalog
        if not self._variants or self._own:
            return self._offered(rows)
        offers, places = catalog.offers(rows)
        offered = self._offered(offers)
        if 8 * len(self.offers) < len(catalog):
            self.offers = with_room(self.offers, len(catalog) // 8)
        set_bits(self.offers, offers, offered)
        eligible = np.bincount(places[offered], minlength=len(rows)) > 0
        return np.asarray(eligible & catalog.available[rows] & catalog.is_product(rows))

    def _offered(self, rows: Rows) -> Bools:
        offered = self.predicate.test(rows, self.now)
        if not self._own:
            offered &= self._catalog.available[rows]
        return offered

    def _watch(self, rows: Rows) -> None:
        for column, offset in self.predicate.clocks:
            cells = column.at(rows)
            near = ((cells >= self.now + offset) & (cells <= self.horizon + offset)).nonzero()[0]
            if len(near):
                self.upcoming.append(
                    np.stack([cells[near] - offset, near if isinstance(rows, slice) else rows[near]])
                )


@brief_kernel
def set_bits(bits: Ints, rows: Ints, flags: Bools) -> None:
    for i, row in enumerate(rows):
        bits[row >> 3] = bits[row >> 3] & ~(1 << (row & 7)) | flags[i] << (row & 7)
