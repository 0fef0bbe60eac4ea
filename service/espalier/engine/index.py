"""A catalog laid out for one model: what a version stores of a retriever."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from espalier.arrays import Bools, Ints, frozen, read_array
from espalier.catalog.given_sids import given_sids
from espalier.catalog.table import Catalog
from espalier.errors import Damaged
from espalier.index.build import build_trie
from espalier.index.order import Order
from espalier.index.trie import Trie
from espalier.models.base import Model, Placement


@dataclass(frozen=True)
class Index:
    """The trie holds the products that were placed, and not deleted, when it was built."""

    model: Model
    trie: Trie
    order: Order
    placement: Placement  # By catalog row. It may stop before the variants, and the rows that came since.
    id_rank: Ints  # int32, by trie position: the order of IDs by their bytes, which settles ties.

    def __post_init__(self) -> None:
        if self.trie.vocab_sizes != tuple(self.model.vocab_sizes):
            raise Damaged(
                f"the index has vocabularies {self.trie.vocab_sizes} and the model {self.model.vocab_sizes}: "
                "they come from different SID maps"
            )

    @classmethod
    def build(
        cls, model: Model, catalog: Catalog, placement: Placement | None = None, by_id: Ints | None = None
    ) -> Self:
        """`placement` is by default the model's. `by_id` lists the products in order of ID, if known."""
        if placement is None:
            placement = place(model, catalog, np.arange(len(catalog)))
        # Starting from ID order puts items that share a SID in the order in which ties are settled.
        if by_id is None:
            by_id = np.argsort(catalog.id_rank())
        ranks = np.flatnonzero((placement.placed & ~catalog.deleted)[by_id] & catalog.is_product(by_id))
        trie, order = build_trie(np.take(placement.sids, by_id[ranks], axis=0), model.vocab_sizes)
        return cls(model, trie, Order(by_id[ranks[order]]), placement, frozen(ranks[order].astype(np.int32)))

    @property
    def nbytes(self) -> int:
        return self.trie.nbytes + self.order.nbytes + self.placement.nbytes + self.id_rank.nbytes

    @cached_property
    def unplaced(self) -> Ints:
        """The rows that the placement covers, and gives no SID."""
        return np.flatnonzero(~self.placement.placed)

    def sorted_sids(self) -> Ints:
        """By trie position."""
        sids = self.placement.sids
        return sids[self.order.rows()] if self.order.is_mapped else sids[: self.order.size]

    def are_placed(self, rows: Ints) -> Bools:
        """Whether each has a SID here. A deleted item keeps its own. Row -1 has none."""
        return self._placed[np.minimum(rows, len(self._placed) - 1)]

    @cached_property
    def _placed(self) -> Bools:
        return np.append(self.placement.placed, False)  # The last serves -1 and every later row.

    def write(self, folder: Path) -> None:
        """Add the index to a folder whose manifest will cover it."""
        folder.mkdir(parents=True, exist_ok=True)
        self.trie.write(folder)
        self.placement.write(folder)
        np.save(folder / "id_rank.npy", self.id_rank)
        if self.order.is_mapped:
            np.save(folder / "rows.npy", self.order.rows().astype(np.int32))

    @classmethod
    def read(cls, folder: Path, model: Model, catalog_size: int) -> Self:
        """With no file of rows, the trie's positions are the catalog's rows."""
        trie, placement = Trie.read(folder), model.read_placement(folder)
        id_rank, path = read_array(folder / "id_rank.npy", 1, np.int32), folder / "rows.npy"
        rows = read_array(path, 1, np.int32) if path.exists() else np.arange(trie.size, dtype=np.int32)
        if not len(id_rank) == len(rows) == trie.size <= len(placement.sids) <= catalog_size:
            raise Damaged(f"the trie, the placement and the catalog in {folder} differ in length")
        if ((rows < 0) | (rows >= len(placement.sids))).any() or np.bincount(rows).max(initial=0) > 1:
            raise Damaged(f"the rows in {folder} are not distinct rows of its catalog")
        return cls(model, trie, Order(rows), placement, id_rank)


def place(model: Model, catalog: Catalog, rows: Ints, taken: Ints | None = None) -> Placement:
    """Place the products among `rows`, by `_sid` or content, clear of the SIDs that are `taken`."""
    is_product = catalog.is_product(rows)
    given = given_sids(catalog, rows[is_product], model.sid_map, len(model.vocab_sizes))
    placement = model.place(catalog.to_arrow(rows[is_product]), taken, given)
    return placement if is_product.all() else placement.spread(is_product)


def sorted_for_default(
    catalog: Catalog, indexes: Mapping[str, Index], dropped: Bools | None = None
) -> tuple[Catalog, dict[str, Index]]:
    """A copy of the catalog whose rows start in the first index's trie order, and the indexes for that copy.

    Any order of rows gives the same pages. In this one, the retriever that answers most requests has no
    scattered reads to make at a filter's first use. The rows that are `dropped` must be in no trie.

    Variants come last, together by product, and the placements stop before them.
    """
    first = next(iter(indexes.values())).order.rows()
    rest = np.ones(len(catalog), np.bool_) if dropped is None else ~dropped
    rest[first] = False
    is_product = catalog.is_product(slice(0, len(catalog)))
    rows, variants = np.append(first, np.flatnonzero(rest & is_product)), np.flatnonzero(rest & ~is_product)
    moved_to = np.full(len(catalog), -1)
    moved_to[rows] = np.arange(len(rows))
    variants = variants[np.argsort(moved_to[catalog.products(variants)], kind="stable")]
    return catalog.take(np.append(rows, variants)), {
        name: replace(index, order=Order(moved_to[index.order.rows()]), placement=index.placement.take(rows))
        for name, index in indexes.items()
    }
