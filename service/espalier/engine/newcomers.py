"""Which of a catalog's products a worker places by itself, so that pages have them before a version does.

They and their SIDs follow from the version and the catalog's present state alone. Rows are added in the order
of the feed, so all workers that are at one position in it agree, however they came there.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from espalier.arrays import Bools, Ints
from espalier.catalog.given_sids import given_sids
from espalier.catalog.schema import Schema
from espalier.catalog.table import DELETE, SIDS, Catalog
from espalier.engine.index import Index
from espalier.models.base import Newcomers, Placement, Placer

# Each costs up to a tenth of a millisecond to place, for which the changes behind it in the feed must wait.
MOST_NEWCOMERS = 2000


class Admitted(NamedTuple):
    """The products that are searched beside an index."""

    rows: Ints  # int64
    sids: Ints  # int32 [rows, depth]
    newcomers: Newcomers  # Those that the index had not placed. The rest were deleted when it was built.


class Admissions:
    """It belongs to the thread that decides when the catalog changes."""

    def __init__(self, catalog: Catalog, index: Index, placer: Placer) -> None:
        self._catalog, self._index, self.placer = catalog, index, placer
        self._revision = 0
        self._schema: Schema | None = None
        self._rows: Ints = np.zeros(0, np.int64)
        self._new: Ints = self._rows  # Those of the rows that the index had not placed.
        self._described: Placement | None = None

    def is_due(self) -> bool:
        """Whether the changes since the last call may have touched a newcomer. It is quick."""
        catalog, journal = self._catalog, self._catalog.journal
        if catalog.schema is not self._schema or (changed := journal.rows(self._revision)) is None:
            return True
        changed = changed[~self._index.order.holds(changed)]
        if len(changed) and (catalog.is_product(changed) | np.isin(changed, self._rows)).any():
            return True
        self._revision = journal.revision
        return False

    def follow(self) -> Admitted | None:
        """The products to search from now on, or None if they are as before."""
        if not self.is_due():
            return None
        catalog, index, journal = self._catalog, self._index, self._catalog.journal
        since = self._revision
        changed = journal.rows(since) if catalog.schema is self._schema else None  # None means any.

        first = len(index.placement.sids)
        later = slice(first, len(catalog))
        rows = np.append(
            self._left_out, first + np.flatnonzero(catalog.is_product(later) & ~catalog.deleted[later])
        )
        rows = rows[catalog.is_product(rows) & ~catalog.deleted[rows]][:MOST_NEWCOMERS]
        new = rows[rows >= first]
        stale = ~np.isin(new, self._new) | (changed is None)
        if changed is not None and journal.touched([*self.placer.attributes, SIDS, DELETE], since):
            stale |= np.isin(new, changed)
        if not stale.any() and np.array_equal(rows, self._rows):
            self._revision, self._schema = journal.revision, catalog.schema
            return None

        described = self._describe(new, stale)
        newcomers, back = self.placer.place(new, described), rows[rows < first]
        # Only now, so that the next change tries again if this has failed.
        self._described, self._rows, self._new = described, rows, new
        self._revision, self._schema = journal.revision, catalog.schema
        sids = np.concatenate([index.placement.sids[back], newcomers.sids])
        return Admitted(np.append(back, newcomers.rows), sids, newcomers)

    @cached_property
    def _left_out(self) -> Ints:
        """The rows that have a SID, but were deleted when the trie was built."""
        placed = np.flatnonzero(self._index.placement.placed)
        return placed[~self._index.order.holds(placed)]

    def _describe(self, new: Ints, stale: Bools) -> Placement:
        catalog, model = self._catalog, self._index.model
        read = [name for name in self.placer.attributes if name in catalog.schema]
        given = given_sids(catalog, new[stale], model.sid_map, len(model.vocab_sizes))
        fresh = self.placer.describe(catalog.to_arrow(new[stale], read), given)
        if self._described is None:
            return fresh
        places = np.where(stale, len(self._new) + stale.cumsum() - 1, self._new.searchsorted(new))
        return self._described.extend(fresh).take(places)
