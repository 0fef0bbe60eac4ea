"""A catalog laid out for one model: the trie, and the items in its order."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from espalier.arrays import Ints, frozen, read_array
from espalier.catalog.table import ItemTable
from espalier.errors import Damaged
from espalier.index.build import build_trie
from espalier.index.trie import Trie
from espalier.models.base import Model, Placement


@dataclass(frozen=True)
class Index:
    """Rows [0, trie.size) of `items` are the trie's items.

    Unplaced and deleted items follow, and then those that arrived later, which `placement` does not cover.
    """

    trie: Trie
    items: ItemTable
    placement: Placement
    id_rank: Ints  # int32 [trie.size]: the order of IDs by their bytes, which settles ties.

    def save(self, folder: Path) -> None:
        """Add the index to a folder whose manifest will cover it."""
        self.trie.write(folder)
        self.items.save(folder)
        np.save(folder / "placement.sids.npy", self.placement.sids.astype(np.int32, copy=False))
        np.save(folder / "placement.inputs.npy", self.placement.inputs.astype(np.int32, copy=False))
        np.save(folder / "placement.vectors.npy", self.placement.vectors)
        np.save(folder / "id_rank.npy", self.id_rank)

    @classmethod
    def load(cls, folder: Path) -> Self:
        trie, items = Trie.read(folder), ItemTable.load(folder)
        sids = read_array(folder / "placement.sids.npy", 2, np.int32)
        inputs = read_array(folder / "placement.inputs.npy", 1, np.int32)
        vectors = read_array(folder / "placement.vectors.npy", 2, np.float32)
        id_rank = read_array(folder / "id_rank.npy", 1, np.int32)
        if not len(id_rank) == trie.size <= len(sids) == len(inputs) <= len(items):
            raise Damaged(f"the trie, the placement and the items in {folder} differ in length")
        if sids.shape[1] != trie.depth or (sids < -1).any() or (sids >= trie.vocab_sizes).any():
            raise Damaged(f"the SIDs in {folder} do not fit its trie")
        if inputs.min(initial=0) < -1 - len(vectors):
            raise Damaged(f"the placement in {folder} lacks some of its vectors")
        return cls(trie, items, Placement(sids, inputs, vectors), id_rank)


def build_index(
    model: Model, items: ItemTable, placement: Placement | None = None, by_id: Ints | None = None
) -> Index:
    """Index `items`, which are left as they are. `placement` has their rows; by default, the model's.

    `by_id` lists the rows in order of ID, for a caller who knows that without sorting.
    """
    if placement is None:
        placement = model.place(items.to_arrow())
    # Starting from ID order puts items that share a SID in the order in which ties are settled.
    if by_id is None:
        by_id = np.argsort(items.id_rank())
    id_rank = np.empty(len(by_id), np.int32)
    id_rank[by_id] = np.arange(len(by_id))
    indexed = placement.placed & ~items.deleted
    rows = by_id[indexed[by_id]]
    trie, order = build_trie(np.take(placement.sids, rows, axis=0), model.vocab_sizes)
    rows = np.concatenate([rows[order], np.flatnonzero(~indexed)])
    return Index(trie, items.take(rows), placement.take(rows), frozen(id_rank[rows[: trie.size]]))
