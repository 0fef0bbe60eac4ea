"""A request inside the service: the caller's message, and what has been worked out from it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from espalier.catalog.filters.tree import Filter, all_of
from espalier.engine.retriever import Retriever
from espalier.engine.snapshot import Snapshot
from espalier.index.bitmap import Bitmap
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
    seen: list[int] = field(init=False, repr=False)  # Every known row of the history.
    exclude: list[int] = field(init=False, repr=False)
    candidates: list[int] | None = field(init=False, repr=False)
    unknown_ids: list[str] = field(init=False, repr=False)
    mask: Bitmap = field(init=False, repr=False)
    slot_masks: list[Bitmap] = field(init=False, repr=False)
    boost_masks: list[Bitmap] = field(init=False, repr=False)

    def filters(self) -> list[Filter | None]:
        """Those whose masks it needs: its own, then its slots', then its boosts'."""
        own = all_of(self.key_filter, self.filter)
        return [own, *[all_of(own, slot) for slot in self.slot_filters], *self.boost_filters]

    def bind(self, snapshot: Snapshot) -> None:
        asked, unknown = self.asked, dict[str, None]()

        def known(ids: Sequence[str], reported: bool = True) -> list[int]:
            rows: list[int] = snapshot.visible_rows(ids, self.key_filter).tolist() if ids else []
            if -1 not in rows:
                return rows
            unknown.update((id, None) for id, row in zip(ids, rows, strict=True) if row < 0 and reported)
            return [row for row in rows if row >= 0]

        # A stored history may name items that the key's filter hides.
        self.seen = known(self.stored_history, self.key_filter is None) + known(asked.history)
        self.candidates = None if asked.candidates is None else known(asked.candidates)
        self.exclude = known(asked.exclude)
        self.unknown_ids = list(unknown)
        self.retriever = snapshot.retriever(self.retriever_name)
        self.mask, *others = map(self.retriever.mask, self.filters())
        self.slot_masks, self.boost_masks = others[: len(self.slot_filters)], others[len(self.slot_filters) :]

    def context(self, exact: bool) -> Context:
        """The model reads the newest items that it has placed."""
        index = self.retriever.index
        history = list(islice(filter(index.placed, reversed(self.seen)), index.model.window))
        return Context(np.array(history[::-1], np.int64), exact)

    def boost(self, position: int) -> float:
        """The product of the factors that apply to the trie's item."""
        rules = zip(self.asked.boosts, self.boost_masks, strict=True)
        return math.prod([boost.factor for boost, members in rules if position in members], start=1.0)
