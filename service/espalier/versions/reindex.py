"""The next indexes of a catalog, using what the last ones knew: their SIDs, and the order of the IDs."""

from collections.abc import Mapping

import numpy as np
import pyarrow.compute as pc

from espalier.arrays import Ints
from espalier.catalog.table import Catalog
from espalier.catalog.values import now_micros
from espalier.engine.index import Index, place, sorted_for_default
from espalier.engine.snapshot import Snapshot
from espalier.models.base import Model, Placement


def reindex(last: Snapshot, models: Mapping[str, Model]) -> tuple[Catalog, dict[str, Index]]:
    """A copy of the catalog, less its expired tombstones, and an index for each model.

    A model that `last` serves keeps the SIDs that it gave.
    """
    catalog, known = last.catalog, last.indexes
    by_id = _in_id_order(catalog, next(iter(known.values()), None))
    indexes = {}
    for name, model in models.items():
        if name in known:
            placement = _extended(model, catalog, known[name].placement)
        else:
            placement = place(model, catalog, np.arange(len(catalog)))
        indexes[name] = Index.build(model, catalog, placement, by_id)
    return sorted_for_default(catalog, indexes, dropped=catalog.expired(now_micros()))


def _extended(model: Model, catalog: Catalog, known: Placement) -> Placement:
    """The items that `known` has placed stay where they are, and the others get another try."""
    rows, settled = np.arange(len(catalog)), np.zeros(len(catalog), np.bool_)
    settled[: len(known.sids)] = known.placed
    if not len(unsettled := rows[~settled]):
        return known
    rows[unsettled] = len(known.sids) + np.arange(len(unsettled))
    return known.extend(place(model, catalog, unsettled, known.sids[known.placed])).take(rows)


def _in_id_order(catalog: Catalog, last: Index | None) -> Ints:
    """The products by ID. Sorting again the IDs that `last` has ranked would be half of a build."""
    ordered = last.order.rows(np.argsort(last.id_rank)) if last else np.zeros(0, np.int64)
    ids, unranked = catalog.id_column.strings, np.ones(len(catalog), np.bool_)
    unranked[ordered] = False
    others = np.flatnonzero(unranked & catalog.is_product(slice(0, len(catalog))))
    others = others[pc.sort_indices(ids(others)).to_numpy()]
    sought, below = ids(others), np.zeros(len(others), np.int64)
    for bit in reversed(range(len(ordered).bit_length())):  # A binary search for all of them at once.
        trial = np.minimum(below + (1 << bit), len(ordered))
        below = np.where(pc.less(ids(ordered[trial - 1]), sought), trial, below)
    return np.insert(ordered, below, others)
