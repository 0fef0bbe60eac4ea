"""Items to which a shelf gives scores of its own, and the search among them."""

from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from espalier.arrays import Bools, Floats, Ints
from espalier.catalog.table import Catalog
from espalier.search.query import Result


class Listing(NamedTuple):
    """Every other item scores `rest` plus the model's log-probability, and so less than any of these."""

    rows: Ints  # int64: distinct products.
    scores: Floats  # float64: each is finite, and above `rest`.
    rest: float

    def where(self, kept: Bools) -> "Listing":
        return Listing(self.rows[kept], self.scores[kept], self.rest)


def best_listed(eligible: Listing, bonuses: Floats, k: int, catalog: Catalog) -> Result:
    """Equal items are in order of ID."""
    ranks = eligible.scores + bonuses
    near = np.flatnonzero(ranks >= np.partition(ranks, -k)[-k]) if len(ranks) > k else np.arange(len(ranks))
    by_id = near[pc.sort_indices(catalog.id_column.strings(eligible.rows[near])).to_numpy()]
    best = by_id[np.argsort(-ranks[by_id], kind="stable")[:k]]
    return Result(eligible.rows[best].tolist(), eligible.scores[best].tolist(), len(best))
