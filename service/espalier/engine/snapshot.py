"""All that a request reads: one catalog, and the retrievers that rank it."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Self

import numpy as np

from espalier.arrays import Ints
from espalier.catalog.filters.tree import Filter
from espalier.catalog.masks import MaskCache
from espalier.catalog.schema import shown
from espalier.catalog.table import Catalog
from espalier.engine.index import Index, sorted_for_default
from espalier.engine.newcomers import Admissions
from espalier.engine.retriever import Retriever, Runtime
from espalier.errors import NotFound
from espalier.models.base import Model
from espalier.search.gpu.device import device_named

ON_CPU = Runtime()


class Snapshot:
    """Only the engine's thread may change `catalog`: between batches, or in a costly request's pause.

    Any thread may admit newcomers, and move `feed_position` to an entry whose newcomers are admitted.
    """

    def __init__(
        self, catalog: Catalog, indexes: Mapping[str, Index], runtime: Runtime = ON_CPU, version: int = 0
    ) -> None:
        """`indexes` names the retrievers. The first is the default."""
        self.catalog, self.runtime, self.version = catalog, runtime, version
        self.feed_position = ""
        self.masks = MaskCache(catalog, [index.order for index in indexes.values()], runtime.mask_bytes)
        self.retrievers = {
            name: Retriever(index, catalog, self.masks, runtime) for name, index in indexes.items()
        }
        self._admissions = {
            name: Admissions(catalog, index, placer)
            for name, index in indexes.items()
            if (placer := index.model.placer(index.placement))
        }

    @classmethod
    def of(cls, model: Model, catalog: Catalog, runtime: Runtime = ON_CPU) -> Self:
        """One retriever over a copy of `catalog`."""
        return cls(*sorted_for_default(catalog, {"default": Index.build(model, catalog)}), runtime)

    @property
    def default(self) -> Retriever:
        return next(iter(self.retrievers.values()))

    @property
    def indexes(self) -> dict[str, Index]:
        return {name: retriever.index for name, retriever in self.retrievers.items()}

    @property
    def turn(self) -> AbstractContextManager[object]:
        """Held while a model or a kernel runs, so that no other thread captures a CUDA graph."""
        return nullcontext() if self.runtime.device == "cpu" else device_named(self.runtime.device).turn

    def device_fault(self) -> str | None:
        """Ask the device whether it has failed for good."""
        return None if self.runtime.device == "cpu" else device_named(self.runtime.device).check()

    @property
    def nbytes(self) -> int:
        return self.catalog.nbytes + self.masks.nbytes + sum(index.nbytes for index in self.indexes.values())

    def retriever(self, name: str | None) -> Retriever:
        if name is not None and name not in self.retrievers:
            raise NotFound(f"version {self.version} has no retriever named {shown(name)}")
        return self.default if name is None else self.retrievers[name]

    def visible_rows(self, ids: Sequence[str], key_filter: Filter | None) -> Ints:
        """Each ID's row, or -1 if it is unknown or lies outside a key's filter."""
        return self.visible(self.catalog.rows(ids), key_filter)

    def visible(self, rows: Ints, key_filter: Filter | None) -> Ints:
        """The same for rows, which it changes in place."""
        if key_filter is not None:
            known = np.flatnonzero(rows >= 0)
            rows[known[~self.masks.passes(key_filter, rows[known])]] = -1
        return rows

    def state(self, row: int, retriever: Retriever) -> str:
        """A variant has its product's state, and is unplaced while that is missing."""
        index = retriever.index
        if self.catalog.deleted[row]:
            return "deleted"
        (row,) = products = self.catalog.products(np.array([row]))
        if self.catalog.deleted[row] or not self.catalog.is_product(products)[0]:
            return "unplaced"
        if retriever.holds(row):
            return "indexed"
        return "pending" if row >= len(index.placement.sids) or index.are_placed(products)[0] else "unplaced"

    def awaits_newcomers(self) -> bool:
        return any(admissions.is_due() for admissions in self._admissions.values())

    def admit_newcomers(self) -> None:
        """Let pages have the products that came since the indexes. The catalog must not change meanwhile."""
        for name, admissions in self._admissions.items():
            if (admitted := admissions.follow()) is not None:
                self.retrievers[name] = self.retrievers[name].admitting(admitted)

    def warm_up(self) -> None:
        catalog = self.catalog
        catalog.values(catalog.rows(catalog.ids(np.arange(min(2, len(catalog))))), list(catalog.schema))
        for retriever in self.retrievers.values():
            retriever.warm_up()
        for admissions in self._admissions.values():
            admissions.placer.warm_up()
