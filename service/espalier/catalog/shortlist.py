"""A filter's eligible products among a list of candidates, for one request only."""

from collections.abc import Callable

import numpy as np

from espalier.arrays import Bools, Ints
from espalier.catalog.table import Catalog
from espalier.index.bitmap import Bitmap
from espalier.index.order import Order


class Shortlist:
    """It answers as a `Mask` does. A candidate that is a variant admits only itself."""

    def __init__(self, catalog: Catalog, offers: Ints) -> None:
        """`offers` are those of the candidates that pass the filter."""
        passed, products = catalog.available[offers], catalog.products(offers)
        if catalog.variants:
            passed &= catalog.available[products] & catalog.is_product(products)
        self._catalog, self._offers = catalog, offers[passed]
        self.products = products[passed]  # One for each offer, so they may repeat.
        self._bitmaps: dict[Order, Bitmap] = {}

    def keep(self, passes: Callable[[Ints], Bools]) -> None:
        """Leave only the offers that pass this test too."""
        passed = passes(self._offers)
        self._offers, self.products, self._bitmaps = self._offers[passed], self.products[passed], {}

    def bitmap(self, order: Order) -> Bitmap:
        if order not in self._bitmaps:
            self._bitmaps[order] = Bitmap.of(order.position_array(self.products), order.size)
        return self._bitmaps[order]

    def first_offers(self, products: Ints) -> Ints:
        """The row of each product's first offer by ID, or -1."""
        distinct, places = np.unique(self.products, return_inverse=True)
        firsts = self._catalog.id_column.pool.least(self._offers, places, len(distinct))
        places = distinct.searchsorted(products)
        return np.where(np.append(distinct, -1)[places] == products, np.append(firsts, -1)[places], -1)
