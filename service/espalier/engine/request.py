"""A request inside the service: the caller's message, and what has been worked out from it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import pyarrow.compute as pc

from espalier.arrays import Ints
from espalier.catalog.event_types import DISLIKE, usual_name
from espalier.catalog.filters.tree import Filter, IsNull, all_of, own
from espalier.catalog.masks import MOST_TESTED
from espalier.catalog.matches import Matches
from espalier.catalog.schema import Schema, shown
from espalier.catalog.table import Catalog
from espalier.catalog.values import now_micros
from espalier.catalog.words import Term, terms_of
from espalier.engine.listing import Listing
from espalier.engine.moments import micros_of
from espalier.engine.retriever import Retriever
from espalier.engine.segment import Search, Selection
from espalier.engine.shelves import SHELVES, ForYou
from espalier.engine.snapshot import Snapshot
from espalier.engine.timeline import Timeline
from espalier.engine.trends import NO_TRENDS, Trends
from espalier.errors import InvalidInput
from espalier.models.base import EARLIEST_DATE, NO_TIME, Context

if TYPE_CHECKING:
    from espalier.engine.messages import RecommendRequest


class Pause(Protocol):
    def __call__(self, changes: bool = True) -> None:
        """Let the engine's thread answer other requests and, with `changes`, change the catalog."""


_NO_ROWS = np.empty(0, np.int64)


@dataclass(slots=True)
class Request:
    asked: "RecommendRequest"
    filter: Filter | None = None
    slot_filters: Sequence[Filter] = ()
    boost_filters: Sequence[Filter] = ()
    key_filter: Filter | None = None  # An item outside it looks like an unknown ID.
    stored_history: Timeline = field(default_factory=Timeline)  # It comes before the message's own.
    trends: Trends = NO_TRENDS
    retriever_name: str | None = None
    arm: tuple[str, str] | None = None  # The experiment and the arm whose retriever that is.
    schema: Schema | None = None  # The attributes that its key may see, by default all.
    most_unindexed: float | None = None  # As for `Matches`.
    terms: Sequence[Term] = field(init=False)  # Of its query.

    # Rows and masks hold for one state of one snapshot, so `bind` sets them as the request's batch starts.
    retriever: Retriever = field(init=False, repr=False)
    shelf: ForYou = field(init=False, repr=False)
    listing: Listing | None = field(init=False, repr=False)
    anchors: Ints = field(init=False, repr=False)  # Distinct products, in order of ID.
    only: Ints | None = field(init=False, repr=False)  # The products that the shelf is limited to.
    timeline: Timeline = field(init=False, repr=False)  # The stored history, then the message's own.
    history: Ints = field(init=False, repr=False)  # The product of each of those events, or -1.
    seen: list[int] = field(init=False, repr=False)  # The products that `exclude_history` leaves out.
    disliked: list[int] = field(init=False, repr=False)
    goal: str | None = field(init=False, repr=False)  # None unless the model has learned it.
    at: int = field(init=False, repr=False)
    exclude: list[int] = field(init=False, repr=False)
    candidates: list[int] | None = field(init=False, repr=False)
    unknown_ids: list[str] = field(init=False, repr=False)
    matches: Matches | None = field(init=False, repr=False)
    mask: Selection = field(init=False, repr=False)
    slot_masks: list[Selection] = field(init=False, repr=False)
    boost_masks: list[Selection] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        try:
            self.terms = terms_of(self.asked.query) if self.asked.query else ()
        except InvalidInput as error:
            raise error.at("query") from None

    def filters(self, catalog: Catalog) -> list[Filter | None]:
        """Those whose masks it needs: its own, then its slots', then its boosts'.

        One variant must pass both a boost and the request. Without variants, a boost's mask is shared.
        """
        whole = all_of(self.key_filter, self.filter)
        boosts = (
            [all_of(whole, boost) for boost in self.boost_filters] if catalog.variants else self.boost_filters
        )
        return [whole, *[all_of(whole, slot) for slot in self.slot_filters], *boosts]

    @property
    def comparisons(self) -> int:
        """In all of its masks. Each rule's may hold the request's own filter too."""
        rules = *self.slot_filters, *self.boost_filters
        whole = sum([filter.comparisons for filter in (self.key_filter, self.filter) if filter])
        return whole + sum([whole + rule.comparisons for rule in rules])

    @property
    def is_shortlisted(self) -> bool:
        named = self.asked.candidates
        return self.asked.shelf == "again" or (named is not None and len(named) <= MOST_TESTED)

    def bind(self, snapshot: Snapshot, pause: Pause | None = None) -> None:
        asked, catalog, unknown = self.asked, snapshot.catalog, dict[str, None]()

        def found(ids: Sequence[str], unreported: int = 0) -> Ints:
            """Each ID's row, or -1. The first `unreported` are never listed as unknown."""
            rows = snapshot.visible_rows(ids, self.key_filter) if ids else _NO_ROWS
            if ids and rows[rows.argmin()] < 0:
                places = np.flatnonzero(rows < 0)
                unknown.update((ids[place], None) for place in places[places >= unreported].tolist())
            return rows

        def products(rows: Ints) -> Ints:
            return np.where(rows < 0, -1, catalog.products(rows)) if len(rows) and catalog.variants else rows

        self.shelf, stored = SHELVES[asked.shelf], self.stored_history
        given = Timeline.of(asked.events) if asked.events else Timeline(asked.history)
        self.timeline = timeline = stored.followed_by(given)
        # A stored history may name items that the key's filter hides.
        self.history = products(found(timeline.items, 0 if self.key_filter is None else len(stored)))
        self.seen = _known(self._excluded_events())
        self.disliked = _known(self.history[places]) if (places := timeline.having({DISLIKE})) else []
        if self.key_filter is not None and (places := stored.having({DISLIKE})):
            # The key may see a product, and not the variant of it that the user disliked.
            self.disliked += _known(products(catalog.rows([stored.items[place] for place in places])))
        named = self.candidates = None
        if asked.candidates is not None:
            rows = found(asked.candidates)
            named = _known(rows)
            self.candidates = _known(products(rows)) if catalog.variants else named
        self.exclude = _known(products(found(asked.exclude))) if asked.exclude else []
        self.anchors = _NO_ROWS
        if asked.anchors:
            rows = np.unique(_known(products(found(asked.anchors)))).astype(np.int64)
            self.anchors = rows[pc.sort_indices(catalog.id_column.strings(rows)).to_numpy()]
        elif self.shelf.needs_anchors:
            raise InvalidInput(f"the shelf {asked.shelf} needs at least one").at("anchors")
        self.only = only = self.shelf.only(self)
        if only is not None:
            if named is None:
                named = self.candidates = only.tolist()
            else:
                rows = np.array(named, np.int64)
                rows = rows[np.isin(catalog.products(rows), only)]
                named, self.candidates = rows.tolist(), catalog.products(rows).tolist()
        self.unknown_ids = list(unknown)
        if self.arm and self.retriever_name not in snapshot.retrievers:  # Its experiment has just stopped.
            self.arm = self.retriever_name = None
        self.retriever = snapshot.retriever(self.retriever_name)
        self.listing = self.shelf.listing(self, catalog)
        goal = usual_name(asked.goal) if asked.goal else self.shelf.goal
        self.goal = goal if goal in self.retriever.model.goals else None
        try:
            self.at = at if asked.at and (at := micros_of(asked.at)) >= EARLIEST_DATE else NO_TIME
        except InvalidInput as error:
            raise error.at("at") from None
        # A mask cannot tell that a variant admits only itself.
        listed = np.array(named, np.int64) if self.is_shortlisted or named != self.candidates else None
        masks: list[Any] = []
        for filter in self.filters(catalog):
            masks.append(
                snapshot.masks.get(filter) if listed is None else snapshot.masks.among(filter, listed)
            )
            if pause:
                pause()
        self.matches = Matches(catalog, self.terms, self.schema, self.most_unindexed) if self.terms else None
        if self.matches:
            # A boost is only asked about eligible items, but with variants one must pass it and match too.
            narrowed = len(masks) if catalog.variants else 1 + len(self.slot_filters)
            masks[:narrowed] = map(self.matches.narrow, masks[:narrowed])
        self.mask, *others = masks
        self.slot_masks, self.boost_masks = others[: len(self.slot_filters)], others[len(self.slot_filters) :]
        for number, cap in enumerate(asked.caps if catalog.variants else ()):
            valued = self.retriever.mask(own(IsNull(cap.attribute, negated=True)))
            if not len(valued) and catalog.set_by_variants(cap.attribute):
                cause = f"only variants have {shown(cap.attribute)}, and a cap counts products"
                raise InvalidInput(cause).at(f"caps[{number}].attribute")

    def context(self, exact: bool) -> Context:
        context = self.shelf.context(self)
        context.exact, context.goal = exact, self.goal
        return context

    def history_context(self) -> Context:
        retriever, rows = self.retriever, self.history
        context = self.timeline.context(rows, retriever.are_placed(rows), retriever.model.window)
        context.at = self.at
        if context.times is not None:
            # A sender's clock may run ahead of ours, and no model has learned from an event yet to come.
            newest = int(context.times[context.times.argmax()])
            context.at = max(now_micros() if self.at == NO_TIME else self.at, newest)
        return context

    def search(self, owner: int) -> Search:
        """For its page, before any slot or cap."""
        asked, exclude = self.asked, self.exclude + self.seen + self.disliked + self.anchors.tolist()
        rules = zip(self.boost_masks, asked.boosts, strict=True) if asked.boosts else ()
        bonuses = [(mask, math.log(boost.factor)) for mask, boost in rules]
        return Search(
            asked.k,
            owner,
            self.mask,
            exclude,
            self.candidates,
            bonuses,
            asked.beam,
            asked.exact,
            self.listing,
        )

    def boosts(self, rows: Ints) -> list[float]:
        """For each of a page's items, the product of the factors that apply to it."""
        factors = np.ones(len(rows))
        with np.errstate(over="ignore", under="ignore"):
            for boost, mask in zip(self.asked.boosts, self.boost_masks, strict=True):
                factors[self.retriever.members(mask, rows)] *= boost.factor
        return list(factors.tolist())

    def _excluded_events(self) -> Ints:
        """The part of `history` that `exclude_history` covers. An event with no type is of no named type."""
        if not (self.asked.exclude_history and self.shelf.excludes_history):
            return _NO_ROWS
        types = self.asked.exclude_types
        return self.history[self.timeline.having(set(map(usual_name, types)))] if types else self.history


def _known(rows: Ints) -> list[int]:
    known: list[int] = (rows[rows >= 0] if len(rows) and rows[rows.argmin()] < 0 else rows).tolist()
    return known
