"""The ledger of a shop in which some products have variants."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from loadtest.ledger import Item, Ledger
from loadtest.traffic import Ask

SIZES = ("L", "M", "S")  # In order of ID.


class VariantLedger(Ledger):
    """`items` has each variant's own fields. A page is judged as if each product were its offer."""

    def __init__(self, items: Mapping[str, Item], split: Sequence[str]) -> None:
        """The products of `split` each have a variant from the moment `split_at` on."""
        super().__init__(items)
        self.variants = {product: [f"{product}/{size}" for size in SIZES] for product in split}
        self.parents = {id: product for product, ids in self.variants.items() for id in ids}
        self.split_at = math.inf

    def lost_changes(self, listed: Mapping[str, Mapping[str, Any]], as_of: float) -> Iterator[str]:
        filled = {id: self._filled(id) for id in self.parents.keys() & self.items.keys()}
        yield from Ledger(self.items | filled).lost_changes(listed, as_of)
        for id, found in listed.items():
            if found["parent"] != self.parents.get(id):
                yield f"{id} should have the parent {self.parents.get(id)}, and has {found['parent']}"

    def violations(self, ask: Ask, page: Mapping[str, Any], as_of: float) -> Iterator[tuple[str, str]]:
        variants = self.variants if as_of >= self.split_at else {}
        items = dict(self.items)
        if len(page["items"]) < ask.k:  # Only then do the items that it leaves out matter.
            items = {id: item for id, item in items.items() if id not in self.parents}
            for product in variants:
                first = self._first(product, ask, as_of)
                items[product] = self._offer(first) if first else Item({}, available=False)
        for served in page["items"]:
            product, named = served["id"], served["variant_id"]
            if product in self.parents:
                yield "variant as an item", product
            elif named not in variants.get(product, [None]) or (named and named not in self.items):
                yield "wrong variant", f"{product} has no offer {named}"
                items.pop(product, None)
            elif named:
                items[product] = self._offer(named)
                parts = self.items[product], self.items[named]
                if items[product].since > as_of and any(p.since <= as_of and not p.available for p in parts):
                    yield "sold-out item", named  # Whatever becomes of the other part's change.
                if (first := self._first(product, ask, as_of)) and first < named:
                    yield "wrong variant", f"{named} is on offer, though {first} passes"
        yield from Ledger(items).violations(ask, page, as_of)

    def _first(self, product: str, ask: Ask, as_of: float) -> str | None:
        """The first variant that is certain to pass. One in mid-change may come before it."""
        for id in self.variants[product]:
            offer = self._offer(id) if id in self.items else None
            if offer and offer.since <= as_of and offer.available and ask.filter.passes(offer.fields):
                return id
        return None

    def _filled(self, id: str) -> Item:
        variant, product = self.items[id], self.items[self.parents[id]]
        own = {name: value for name, value in variant.fields.items() if value is not None}
        own.pop("_parent", None)
        return replace(variant, fields={**product.fields, **own}, since=max(variant.since, product.since))

    def _offer(self, id: str) -> Item:
        variant, product = self._filled(id), self.items[self.parents[id]]
        return replace(variant, available=variant.available and product.available, indexed=product.indexed)
