"""A request inside the service: the caller's message, and what has been worked out from it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import pyarrow.compute as pc

from espalier.arrays import Bools, Ints
from espalier.catalog.event_types import DISLIKE, usual_name
from espalier.catalog.filters.tree import Filter, IsNull, all_of, own
from espalier.catalog.mask import Mask
from espalier.catalog.masks import MOST_TESTED
from espalier.catalog.matches import Matches
from espalier.catalog.schema import Schema, shown
from espalier.catalog.table import Catalog
from espalier.catalog.values import now_micros
from espalier.catalog.words import Term, terms_of
from espalier.engine.listing import Listing
from espalier.engine.retriever import Retriever
from espalier.engine.segment import Search, Selection
from espalier.engine.shelves import SHELVES, ForYou
from espalier.engine.snapshot import Snapshot
from espalier.engine.timeline import Timeline
from espalier.engine.times import micros_of
from espalier.engine.trends import NO_TRENDS, Trends
from espalier.errors import EspalierError, InvalidInput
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
    placed: Bools | None = field(init=False, repr=False)  # Which of those have a SID. None if all do.
    seen: list[int] = field(init=False, repr=False)  # The products that `exclude_history` leaves out.
    disliked: list[int] = field(init=False, repr=False)
    goal: str | None = field(init=False, repr=False)  # None unless the model has learned it.
    at: int = field(init=False, repr=False)
    exclude: list[int] = field(init=False, repr=False)
    candidates: list[int] | None = field(init=False, repr=False)
    unknown_ids: list[str] = field(init=False, repr=False)
    matches: Matches | None = field(init=False, repr=False)
    mask: Selection = field(init=False, repr=False)
    slot_masks: Sequence[Selection] = field(init=False, repr=False)
    boost_masks: Sequence[Selection] = field(init=False, repr=False)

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
        for error in bind_all(snapshot, [self], pause).values():
            raise error

    def _bind(self, batch: "_Batch", history: Ints, known: list[int]) -> None:
        """`history` has the row of each event in its timeline, or -1. `known` has those that are rows.

        Most requests use few of the features, and pay only a test for each of the others.
        """
        asked, snapshot, timeline = self.asked, batch.snapshot, self.timeline
        catalog = snapshot.catalog
        unknown: dict[str, None] = {}
        self.shelf = shelf = SHELVES[asked.shelf]
        self.history, self.disliked = history, []
        if len(known) < len(history):
            # A stored history may name items that the key's filter hides.
            start = 0 if self.key_filter is None else len(self.stored_history)
            unknown = _unknown(timeline.items[start:], history[start:])
        self.seen = known if asked.exclude_history and shelf.excludes_history else []
        if self.seen and asked.exclude_types:  # An event with no type is of no named type.
            self.seen = _known(history[timeline.having(set(map(usual_name, asked.exclude_types)))])
        if timeline.types:
            self._bind_dislikes(catalog)

        named = self.candidates = None
        self.exclude, self.anchors = [], _NO_ROWS
        if asked.candidates is not None or asked.exclude or asked.anchors:
            named = self._bind_lists(snapshot, unknown)
        if shelf.needs_anchors and not asked.anchors:
            raise InvalidInput(f"the shelf {asked.shelf} needs at least one").at("anchors")
        self.only = only = shelf.only(self)
        if only is not None:
            if named is None:
                named = self.candidates = only.tolist()
            else:
                rows = np.array(named, np.int64)
                rows = rows[np.isin(catalog.products(rows), only)]
                named, self.candidates = rows.tolist(), catalog.products(rows).tolist()
        self.unknown_ids = [*unknown]

        if self.arm and self.retriever_name not in snapshot.retrievers:  # Its experiment has just stopped.
            self.arm = self.retriever_name = None
        name = self.retriever_name
        self.retriever = batch.retrievers.get(name) or batch.retriever(name)
        self.listing = shelf.listing(self, catalog)
        goal = usual_name(asked.goal) if asked.goal else shelf.goal
        self.goal = goal if goal and goal in self.retriever.model.goals else None
        try:
            self.at = at if asked.at and (at := micros_of(asked.at)) >= EARLIEST_DATE else NO_TIME
        except InvalidInput as error:
            raise error.at("at") from None

        if named is None and not (self.slot_filters or self.boost_filters or self.terms):
            whole = self.filter if self.key_filter is None else all_of(self.key_filter, self.filter)
            self.mask, self.slot_masks, self.boost_masks, self.matches = batch.mask(whole), (), (), None
        else:
            self._bind_masks(batch, named)
        if catalog.variants and asked.caps:
            self._check_caps(catalog)

    def _bind_dislikes(self, catalog: Catalog) -> None:
        if places := self.timeline.having({DISLIKE}):
            self.disliked = _known(self.history[places])
        if self.key_filter is not None and (places := self.stored_history.having({DISLIKE})):
            # The key may see a product, and not the variant of it that the user disliked.
            rows = catalog.rows([self.stored_history.items[place] for place in places])
            self.disliked += _known(_products(catalog, rows))

    def _bind_lists(self, snapshot: Snapshot, unknown: dict[str, None]) -> list[int] | None:
        """Returns the candidates' own rows, which may be variants."""
        asked, catalog, named = self.asked, snapshot.catalog, None

        def found(ids: Sequence[str]) -> Ints:
            rows = snapshot.visible_rows(ids, self.key_filter) if ids else _NO_ROWS
            if _any_unknown(rows):
                unknown.update(_unknown(ids, rows))
            return rows

        if asked.candidates is not None:
            named = _known(rows := found(asked.candidates))
            self.candidates = _known(_products(catalog, rows)) if catalog.variants else named
        if asked.exclude:
            self.exclude = _known(_products(catalog, found(asked.exclude)))
        if asked.anchors:
            rows = np.unique(_known(_products(catalog, found(asked.anchors)))).astype(np.int64)
            self.anchors = rows[pc.sort_indices(catalog.id_column.strings(rows)).to_numpy()]
        return named

    def _bind_masks(self, batch: "_Batch", named: list[int] | None) -> None:
        catalog, slots = batch.snapshot.catalog, len(self.slot_filters)
        # A mask cannot tell that a variant admits only itself.
        listed = np.array(named, np.int64) if self.is_shortlisted or named != self.candidates else None
        masks: list[Any] = [batch.mask(filter, listed) for filter in self.filters(catalog)]
        self.matches = Matches(catalog, self.terms, self.schema, self.most_unindexed) if self.terms else None
        if self.matches:
            # A boost is only asked about eligible items, but with variants one must pass it and match too.
            narrowed = len(masks) if catalog.variants else 1 + slots
            masks[:narrowed] = map(self.matches.narrow, masks[:narrowed])
        self.mask, self.slot_masks, self.boost_masks = masks[0], masks[1 : 1 + slots], masks[1 + slots :]

    def _check_caps(self, catalog: Catalog) -> None:
        for number, cap in enumerate(self.asked.caps):
            valued = self.retriever.mask(own(IsNull(cap.attribute, negated=True)))
            if not len(valued) and catalog.set_by_variants(cap.attribute):
                cause = f"only variants have {shown(cap.attribute)}, and a cap counts products"
                raise InvalidInput(cause).at(f"caps[{number}].attribute")

    def context(self, exact: bool) -> Context:
        context = self.shelf.context(self)
        context.exact, context.goal = exact, self.goal
        return context

    def history_context(self) -> Context:
        context = self.timeline.context(self.history, self.placed, self.retriever.model.window)
        context.at = self.at
        if context.times is not None:
            # A sender's clock may run ahead of ours, and no model has learned from an event yet to come.
            newest = int(context.times[context.times.argmax()])
            context.at = max(now_micros() if self.at == NO_TIME else self.at, newest)
        return context

    def search(self, owner: int) -> Search:
        """For its page, before any slot or cap."""
        asked, exclude = self.asked, self.seen
        if self.exclude or self.disliked or asked.anchors:
            exclude = self.exclude + exclude + self.disliked + self.anchors.tolist()
        bonuses: Sequence[tuple[Selection, float]] = ()
        if asked.boosts:
            rules = zip(self.boost_masks, asked.boosts, strict=True)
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


class _Batch:
    """What the requests of one batch share, each looked up once."""

    def __init__(self, snapshot: Snapshot, pause: Pause | None) -> None:
        self.snapshot, self._pause = snapshot, pause
        self.retrievers: dict[str | None, Retriever] = {}
        self._masks: dict[str | None, Mask] = {}

    def retriever(self, name: str | None) -> Retriever:
        retriever = self.retrievers[name] = self.snapshot.retriever(name)
        return retriever

    def mask(self, filter: Filter | None, listed: Ints | None = None) -> Selection:
        """With `listed`, for those rows alone."""
        key, masks = None if filter is None else filter.key, self.snapshot.masks
        mask: Selection | None = self._masks.get(key) if listed is None else masks.among(filter, listed)
        if mask is None:
            mask = self._masks[key] = masks.get(filter)
        if self._pause:
            self._masks.clear()  # The catalog may change.
            self._pause()
        return mask


def bind_all(
    snapshot: Snapshot, requests: Sequence[Request], pause: Pause | None = None
) -> dict[int, EspalierError]:
    """Bind each request, with one look-up for all their histories. Returns the refusals, by place."""
    refusals: dict[int, EspalierError] = {}
    ids: list[str] = []
    bounds = [0]  # Of each request's part of `ids`.
    by_key: dict[Filter, list[int]] = {}
    for place, request in enumerate(requests):
        asked = request.asked
        try:
            given = Timeline.of(asked.events) if asked.events else Timeline(asked.history)
            request.timeline = timeline = request.stored_history.followed_by(given)
            ids += timeline.items
            if request.key_filter is not None and timeline.items:
                by_key.setdefault(request.key_filter, []).append(place)
        except EspalierError as error:
            refusals[place] = error
        bounds.append(len(ids))

    rows = snapshot.catalog.rows(ids) if ids else _NO_ROWS
    for key_filter, places in by_key.items():
        events = np.concatenate([np.arange(bounds[place], bounds[place + 1]) for place in places])
        try:
            rows[events] = snapshot.visible(rows[events], key_filter)
        except EspalierError as error:
            refusals |= dict.fromkeys(places, error)
    rows = _products(snapshot.catalog, rows)

    batch, listed, lacking = _Batch(snapshot, pause), rows.tolist(), _any_unknown(rows)
    placed: dict[Retriever, Bools | None] = {}
    for place, request in enumerate(requests):
        if place in refusals:
            continue
        span = slice(bounds[place], bounds[place + 1])
        known = listed[span]
        if lacking and -1 in known:
            known = [row for row in known if row >= 0]
        try:
            request._bind(batch, rows[span], known)
        except EspalierError as error:
            refusals[place] = error
            continue
        if (retriever := request.retriever) not in placed:
            flags = retriever.are_placed(rows)
            placed[retriever] = None if np.count_nonzero(flags) == len(flags) else flags
        request.placed = None if (some := placed[retriever]) is None else some[span]
    return refusals


def _products(catalog: Catalog, rows: Ints) -> Ints:
    return np.where(rows < 0, -1, catalog.products(rows)) if catalog.variants and len(rows) else rows


def _any_unknown(rows: Ints) -> bool:
    return bool(len(rows) and rows[rows.argmin()] < 0)


def _unknown(ids: Sequence[str], rows: Ints) -> dict[str, None]:
    return {id: None for id, row in zip(ids, rows.tolist(), strict=True) if row < 0}


def _known(rows: Ints) -> list[int]:
    known: list[int] = (rows[rows >= 0] if _any_unknown(rows) else rows).tolist()
    return known
