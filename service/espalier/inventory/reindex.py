"""The next index of a catalog, using what the last one knew: its SIDs, and the order of its IDs."""

from typing import cast

import numpy as np
import pyarrow.compute as pc

from espalier.arrays import Ints
from espalier.catalog.columns import IdColumn
from espalier.catalog.table import ItemTable
from espalier.catalog.values import now_micros
from espalier.engine.index import Index, build_index
from espalier.models.base import Model, Placement


def reindex(model: Model, items: ItemTable, last: Index | None, keep_sids: bool) -> Index:
    """Index `items`, whose first rows are those of `last`, less the tombstones that have expired."""
    rows = np.arange(len(items))
    placement = _extended(model, items, last.placement) if last and keep_sids else place(model, items, rows)
    by_id = _in_id_order(items, np.argsort(last.id_rank) if last else rows[:0])
    if not (kept := ~items.expired(now_micros())).all():
        items, placement = items.take(rows[kept]), placement.take(rows[kept])
        by_id = (kept.cumsum() - 1)[by_id[kept[by_id]]]
    return build_index(model, items, placement, by_id)


def place(model: Model, items: ItemTable, rows: Ints, taken: Ints | None = None) -> Placement:
    """Place `rows`, by their `_sid` or their content, clear of the SIDs that are `taken`."""
    given = items.given_sids(rows, model.sid_map, len(model.vocab_sizes))
    return model.place(items.to_arrow(rows), taken, given)


def _extended(model: Model, items: ItemTable, known: Placement) -> Placement:
    """The items that `known` has placed stay where they are, and the others get another try."""
    rows, settled = np.arange(len(items)), np.zeros(len(items), np.bool_)
    settled[: len(known.sids)] = known.placed
    if not len(unsettled := rows[~settled]):
        return known
    rows[unsettled] = len(known.sids) + np.arange(len(unsettled))
    return known.extend(place(model, items, unsettled, known.sids[known.placed])).take(rows)


def _in_id_order(items: ItemTable, ordered: Ints) -> Ints:
    """All rows by ID, given the first ones by ID. Sorting every ID again would be half of a build."""
    ids = cast(IdColumn, items.column("id")).strings
    others = np.arange(len(ordered), len(items))
    others = others[pc.sort_indices(ids(others)).to_numpy()]
    sought, below = ids(others), np.zeros(len(others), np.int64)
    for bit in reversed(range(len(ordered).bit_length())):  # A binary search for all of them at once.
        trial = np.minimum(below + (1 << bit), len(ordered))
        below = np.where(pc.less(ids(ordered[trial - 1]), sought), trial, below)
    return np.insert(ordered, below, others)
