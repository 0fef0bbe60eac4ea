"""The shelves. Each decides only how items are scored: masks, rules, explain and the proof are shared."""

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

import numpy as np

from espalier.arrays import Floats, Ints
from espalier.catalog.event_types import PURCHASE, RETURN
from espalier.catalog.table import Catalog
from espalier.engine.listing import Listing
from espalier.engine.retriever import Retriever
from espalier.errors import InvalidInput
from espalier.models.base import Context, Related

if TYPE_CHECKING:
    from espalier.engine.request import Request

LEAST_STRENGTH = 1e-4  # An item that is no more strongly related to the anchors is not listed.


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

    def check(self, retriever: Retriever) -> None:
        """Raise InvalidInput if its model cannot serve this shelf."""


class Again(ForYou):
    """The same for the next purchase, among the user's own. An event with no type counts as a purchase."""

    excludes_history = False
    goal = PURCHASE

    def only(self, request: "Request") -> Ints:
        timeline, bought = request.timeline, dict[int, bool]()
        rows, types = request.history.tolist(), timeline.types or [None] * len(timeline)
        for place in timeline.in_time_order():
            # What was sent back is not due, until it is bought anew.
            if types[place] in (PURCHASE, RETURN, None):
                bought[rows[place]] = types[place] != RETURN
        return np.array([row for row, kept in bought.items() if kept and row >= 0], np.int64)


class Trending(ForYou):
    """The log of a decayed count of users. Items with none follow, by the model's prior."""

    def context(self, request: "Request") -> Context:
        return Context(np.zeros(0, np.int64))

    def listing(self, request: "Request", catalog: Catalog) -> Listing | None:
        listing = request.trends.listing(catalog)
        return listing if len(listing.rows) else None


class Anchored(ForYou, ABC):
    """A shelf that starts from a set of items. Those that it does not list follow, by the model."""

    needs_anchors = True

    def context(self, request: "Request") -> Context:
        """The anchors, as one order with no date."""
        rows = request.anchors[request.retriever.are_placed(request.anchors)]
        return Context(rows, times=np.ones(len(rows), np.int64), at=1) if len(rows) else Context(rows)

    def listing(self, request: "Request", catalog: Catalog) -> Listing | None:
        anchors = request.anchors
        rows, strengths = self._from(request.retriever, anchors[request.retriever.are_placed(anchors)])
        listed = strengths > LEAST_STRENGTH
        return Listing(rows[listed], np.log(strengths[listed]), math.log(LEAST_STRENGTH))

    def check(self, retriever: Retriever) -> None:
        self._from(retriever, np.zeros(0, np.int64))

    @abstractmethod
    def strengths(self, related: Related, anchors: Ints) -> tuple[Ints, Floats]: ...

    def _from(self, retriever: Retriever, anchors: Ints) -> tuple[Ints, Floats]:
        try:
            if (related := retriever.related) is None:
                raise InvalidInput(
                    "it needs a model from espalier train, and this one is imported. "
                    "Send the anchors as a history instead"
                )
            return self.strengths(related, anchors)
        except InvalidInput as error:
            raise error.at("shelf") from None


class Similar(Anchored):
    """The log of how alike an item's content is to the anchors'."""

    def strengths(self, related: Related, anchors: Ints) -> tuple[Ints, Floats]:
        return related.similar(anchors)


class Together(Anchored):
    """The log of how much the anchors speak for an item being in the same order."""

    def strengths(self, related: Related, anchors: Ints) -> tuple[Ints, Floats]:
        return related.together(anchors)


SHELVES: dict[str | None, ForYou] = {
    None: ForYou(),
    "for_you": ForYou(),
    "similar": Similar(),
    "together": Together(),
    "trending": Trending(),
    "again": Again(),
}
