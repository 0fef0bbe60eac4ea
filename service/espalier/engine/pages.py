"""From the rows that a batch has picked to its pages."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import pyarrow as pa

from espalier.arrays import Ints
from espalier.catalog.table import Catalog
from espalier.engine.answers import Item, Page
from espalier.engine.hints import spelling_hints
from espalier.engine.request import Request
from espalier.engine.rules import Picks
from espalier.engine.snapshot import Snapshot
from espalier.search.decoder import Decoder
from espalier.search.query import Result

_MANY_IDS = 100  # From here on, Arrow's speed for each ID outweighs its cost for a call.


class Outdated(Exception):
    """An item of the page has changed, or its time has passed, since it was picked."""


def make_pages(
    snapshot: Snapshot, position: str, decoder: Decoder, requests: Sequence[Request], picks: Sequence[Result]
) -> list[Page]:
    """The items of all pages are named at once. `requests` are the decoder's, in order."""
    catalog, version, approximates = snapshot.catalog, snapshot.version, decoder.approximates
    rows = np.fromiter(chain.from_iterable([picked.items for picked in picks]), np.int64)
    scores = chain.from_iterable([picked.scores for picked in picks])
    all_items = [
        Item(id, score, 1.0, "fallback" if score is None else "model", {})
        for id, score in zip(_ids(catalog, rows), scores, strict=True)
    ]
    pages, end = list[Page](), 0
    for request, picked in zip(requests, picks, strict=True):
        start, end, asked = end, end + len(picked.items), request.asked
        items = all_items[start:end]
        if asked.fields or asked.boosts or asked.slots or catalog.variants:
            _describe(catalog, request, picked, rows[start:end], items)
        tolerance, notices = 0.0, ["goal_not_learned"] if asked.goal and not request.goal else []
        if not items:
            notices += spelling_hints(snapshot, request)
        elif approximates:
            tolerance = decoder.tolerance(len(pages), request.retriever.sids(rows[start:end]))
        certified, exhausted = picked.proven == end - start, end - start < asked.k
        unknown_ids = request.unknown_ids
        pages.append(Page(items, certified, tolerance, exhausted, unknown_ids, notices, version, position))
    return pages


def _ids(catalog: Catalog, rows: Ints) -> list[str]:
    if len(rows) < _MANY_IDS:
        return catalog.ids(rows)
    ids: list[str] = catalog.id_column.strings(rows).view(pa.large_string()).to_numpy(False).tolist()
    return ids


def _describe(catalog: Catalog, request: Request, picked: Result, rows: Ints, items: list[Item]) -> None:
    """Give a page's items their slots, boosts, variants and fields."""
    asked, offers, slotted = request.asked, rows, []
    if isinstance(picked, Picks):
        masks = picked.slotted
        slotted = [(place, masks[row]) for place, row in enumerate(picked.items) if row in masks]
    for place, _ in slotted:
        if items[place].score is not None:
            items[place].source = "slot"
    if asked.boosts:
        for item, boost in zip(items, request.boosts(rows), strict=True):
            item.boost = boost
    if catalog.variants:
        offers = request.mask.first_offers(rows)
        for mask in {mask for _, mask in slotted}:
            places = [place for place, theirs in slotted if theirs is mask]
            offers[places] = mask.first_offers(rows[places])
        if (offers < 0).any():
            raise Outdated
        for item, id in zip(items, catalog.ids(offers), strict=True):
            item.variant_id = None if id == item.id else id
    if asked.fields:
        values = catalog.values(offers, list(dict.fromkeys(asked.fields)))
        for item, fields in zip(items, values, strict=True):
            item.fields = fields
