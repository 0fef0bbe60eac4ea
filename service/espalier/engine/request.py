"""A request inside the service: the caller's message, and what has been worked out from it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from espalier.catalog.filters.tree import Filter, IsNull, all_of, own
from espalier.catalog.mask import Mask
from espalier.catalog.schema import shown
from espalier.catalog.table import Catalog
from espalier.engine.retriever import Retriever
from espalier.engine.snapshot import Snapshot
from espalier.errors import InvalidInput
from espalier.models.base import Context

if TYPE_CHECKING:
    from espalier.engine.messages import RecommendRequest


@dataclass(slots=True)
class Request:
    asked: "RecommendRequest"
    filter: Filter | None = None
    slot_filters: Sequence[Filter] = ()
    boost_filters: Sequence[Filter] = ()
    key_filter: Filter | None = None  # An item outside it looks like an unknown ID.
    stored_history: Sequence[str] = ()  # It comes before the message's own.
    retriever_name: str | None = None

    # Rows and masks hold for one state of one snapshot, so `bind` sets them as the request's batch starts.
    retriever: Retriever = field(init=False, repr=False)
    seen: list[int] = field(init=False, repr=False)  # The product of every known ID in the history.
    exclude: list[int] = field(init=False, repr=False)
    candidates: list[int] | None = field(init=False, repr=False)
    unknown_ids: list[str] = field(init=False, repr=False)
    mask: Mask = field(init=False, repr=False)
    slot_masks: list[Mask] = field(init=False, repr=False)
    boost_masks: list[Mask] = field(init=False, repr=False)

    def filters(self, catalog: Catalog) -> list[Filter | None]:
        """Those whose masks it needs: its own, then its slots', then its boosts'.

        One variant must pass both a boost and the request. Without variants, a boost's mask is shared.
        """
        whole = all_of(self.key_filter, self.filter)
        boosts = (
            [all_of(whole, boost) for boost in self.boost_filters] if catalog.variants else self.boost_filters
        )
        return [whole, *[all_of(whole, slot) for slot in self.slot_filters], *boosts]

    def bind(self, snapshot: Snapshot) -> None:
        asked, catalog, unknown = self.asked, snapshot.catalog, dict[str, None]()

        def known(ids: Sequence[str], reported: bool = True) -> list[int]:
            rows: list[int] = snapshot.visible_rows(ids, self.key_filter).tolist() if ids else []
            if -1 not in rows:
                return rows
            unknown.update((id, None) for id, row in zip(ids, rows, strict=True) if row < 0 and reported)
            return [row for row in rows if row >= 0]

        def products(rows: list[int]) -> list[int]:
            return catalog.products(np.array(rows)).tolist() if rows and catalog.variants else rows

        # A stored history may name items that the key's filter hides.
        self.seen = products(known(self.stored_history, self.key_filter is None) + known(asked.history))
        named = None if asked.candidates is None else known(asked.candidates)
        self.candidates = named and products(named)
        self.exclude = products(known(asked.exclude))
        self.unknown_ids = list(unknown)
        self.retriever = snapshot.retriever(self.retriever_name)
        masks = [snapshot.masks.get(filter) for filter in self.filters(catalog)]
        if named != self.candidates:  # Some are variants, which admit only themselves.
            masks = [mask.within(np.array(named)) for mask in masks]
        self.mask, *others = masks
        self.slot_masks, self.boost_masks = others[: len(self.slot_filters)], others[len(self.slot_filters) :]
        for number, cap in enumerate(asked.caps if catalog.variants else ()):
            valued = self.retriever.mask(own(IsNull(cap.attribute, negated=True)))
            if not len(valued) and catalog.set_by_variants(cap.attribute):
                cause = f"only variants have {shown(cap.attribute)}, and a cap counts products"
                raise InvalidInput(cause).at(f"caps[{number}].attribute")

    def context(self, exact: bool) -> Context:
        """The model reads the newest items that it has placed."""
        index = self.retriever.index
        history = list(islice(filter(index.placed, reversed(self.seen)), index.model.window))
        return Context(np.array(history[::-1], np.int64), exact)

    def boost(self, position: int) -> float:
        """The product of the factors that apply to the trie's item."""
        rules, order = zip(self.asked.boosts, self.boost_masks, strict=True), self.retriever.order
        return math.prod(
            [boost.factor for boost, mask in rules if position in mask.bitmaps[order]], start=1.0
        )
