"""What is trending, as the engine is given it."""

import math
from collections.abc import Sequence
from weakref import ref

import numpy as np

from espalier.arrays import Floats
from espalier.catalog.table import Catalog
from espalier.engine.listing import Listing

LEAST_COUNT = 0.01  # One user's, after nearly seven half-lives. An item with no more has stopped trending.


class Trends:
    """Decayed counts of users as of one moment, by the IDs that events gave."""

    def __init__(self, ids: Sequence[str] = (), counts: Floats | None = None) -> None:
        self._ids, self._counts = ids, np.zeros(0) if counts is None else counts
        self._made: tuple[ref[Catalog], int, Listing] | None = None

    def listing(self, catalog: Catalog) -> Listing:
        """A product has its variants' counts too. Its score is the log of its count.

        A variant that moves to another product takes its count there with the next counts.
        """
        size = len(catalog)  # Read first, since the engine's thread may add items meanwhile.
        if self._made is None or self._made[0]() is not catalog or self._made[1] != size:
            rows = catalog.rows(self._ids)
            products, places = np.unique(catalog.products(rows[rows >= 0]), return_inverse=True)
            counts = np.bincount(places, self._counts[rows >= 0], len(products))
            trending = counts > LEAST_COUNT
            listing = Listing(products[trending], np.log(counts[trending]), math.log(LEAST_COUNT))
            self._made = ref(catalog), size, listing
        return self._made[2]


NO_TRENDS = Trends()
