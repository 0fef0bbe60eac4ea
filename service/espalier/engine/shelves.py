"""The shelves. Each decides only how items are scored: masks, rules, explain and the proof are shared."""

from typing import TYPE_CHECKING

import numpy as np

from espalier.arrays import Ints
from espalier.catalog.event_types import PURCHASE, RETURN
from espalier.catalog.table import Catalog
from espalier.engine.listing import Listing
from espalier.errors import InvalidInput
from espalier.models.base import Context

if TYPE_CHECKING:
    from espalier.engine.request import Request


class ForYou:
    """The model's log-probability of the user's next event."""

    needs_anchors = False
    excludes_history = True
    goal: str | None = None  # For a request that sets none.

    def context(self, request: "Request") -> Context:
        """What the model reads."""
        return request.history_context()

    def listing(self, request: "Request", catalog: Catalog) -> Listing | None:
        """The items that have a score of the shelf's own."""
        return None

    def only(self, request: "Request") -> Ints | None:
        """The products that it is limited to."""
        return None


class Again(ForYou):
    """The same for the next purchase, among the user's own. An event with no type counts as a purchase."""

    excludes_history = False
    goal = PURCHASE

    def only(self, request: "Request") -> Ints:
        timeline, bought = request.timeline, dict[int, bool]()
        rows, types = request.history.tolist(), timeline.types or [None] * len(timeline)
        for place in timeline.in_time_order():
            if types[place] in (
                PURCHASE,
                RETURN,
                None,
            ):  # What was sent back is not due, until it is bought anew.
                bought[rows[place]] = types[place] != RETURN
        return np.array([row for row, kept in bought.items() if kept and row >= 0], np.int64)


class Trending(ForYou):
    """The log of a decayed count of users. Items with none follow, by the model's prior."""

    def context(self, request: "Request") -> Context:
        return Context(np.zeros(0, np.int64))

    def listing(self, request: "Request", catalog: Catalog) -> Listing | None:
        listing = request.trends.listing(catalog)
        return listing if len(listing.rows) else None


class Anchored(ForYou):
    """A shelf that starts from a set of items. Those that it does not list follow, by the model."""

    needs_anchors = True

    def context(self, request: "Request") -> Context:
        """The anchors, as one order with no date."""
        rows = request.anchors[request.retriever.are_placed(request.anchors)]
        return Context(rows, times=np.ones(len(rows), np.int64), at=1) if len(rows) else Context(rows)

    def listing(self, request: "Request", catalog: Catalog) -> Listing | None:
        raise InvalidInput("this model cannot serve it").at("shelf")


SHELVES: dict[str | None, ForYou] = {
    None: ForYou(),
    "for_you": ForYou(),
    "similar": Anchored(),
    "together": Anchored(),
    "trending": Trending(),
    "again": Again(),
}
