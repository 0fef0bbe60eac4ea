"""The items that match one request's query, and its masks narrowed to them. Nothing here is cached."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property, reduce
from weakref import WeakKeyDictionary

import numpy as np

from espalier.arrays import Bools, Ints
from espalier.catalog import bits
from espalier.catalog.mask import Mask, set_bits
from espalier.catalog.schema import PARENT
from espalier.catalog.shortlist import Shortlist
from espalier.catalog.table import Catalog
from espalier.catalog.word_index import WordIndex
from espalier.catalog.words import Term
from espalier.errors import NotReady
from espalier.index.bitmap import Bitmap
from espalier.index.order import Order

MOST_UNINDEXED = 512  # Reading so many edited titles takes a few milliseconds, once.
_SMALL_ORDER = 4096  # Up to this size, asking about each of an order's rows beats listing the matches.

_variant_bits: WeakKeyDictionary[Catalog, tuple[int, Ints]] = WeakKeyDictionary()  # Each with its revision.


class Unindexed(NotReady):
    """`Catalog.index_words` must run first, on a thread that may be slow."""


class Matches:
    """An offer matches if each term is in its own text or its product's. Only the engine may ask."""

    def __init__(
        self,
        catalog: Catalog,
        terms: Sequence[Term],
        attributes: Iterable[str] | None,
        most_unindexed: float | None,
    ) -> None:
        """Raises Unindexed if an attribute has no index, or its postings lack over `most_unindexed` edits.

        With None for that, it does the indexing itself.
        """
        self._catalog, self._size = catalog, len(catalog)
        indexes = [_followed(catalog, name, most_unindexed) for name in catalog.text_columns(attributes)]
        self._terms: list[Ints] = []  # Bits for each term: the rows whose own text has it.
        for term in terms:
            self._terms.append(self._find(indexes, term))
            if len(terms) > 2 and not self._terms[-1].view(np.uint32).any():
                break
        self.rows: Ints = reduce(np.bitwise_and, self._terms)  # Bits: those whose own text has every term.

    def holds(self, offers: Ints) -> Bools:
        if not self._catalog.variants:
            return bits.holds(self.rows, offers)
        products = self._catalog.products(offers)
        return reduce(
            np.logical_and, [bits.holds(each, offers) | bits.holds(each, products) for each in self._terms]
        )

    def narrow(self, mask: Mask | Shortlist) -> "MatchedMask | Shortlist":
        if isinstance(mask, Mask):
            return MatchedMask(mask, self, self._catalog)
        mask.keep(self.holds)
        return mask

    def products(self, among: Ints) -> Ints:
        """Bits: the products that match by their own text, or by an offer that is `among` these bits."""
        if not len(self._undecided):
            return self.rows
        offers, _ = self._catalog.offers(self._undecided, among)
        products = self._catalog.products(offers if len(self._terms) == 1 else offers[self.holds(offers)])
        return self.rows | bits.of(products[products < self._size], self._size)

    @cached_property
    def _undecided(self) -> Ints:
        """Rows whose offers include all that match only with the help of a variant's own text."""
        if not self._catalog.variants:
            return np.zeros(0, np.int64)
        variants = np.zeros_like(self.rows)
        known = _variants_of(self._catalog)[: len(variants)]
        variants[: len(known)] = known
        if not any((each & variants).view(np.uint32).any() for each in self._terms):
            return np.zeros(0, np.int64)
        rarest = min(self._terms, key=bits.count) if len(self._terms) > 1 else self.rows
        return bits.members(rarest & (variants | ~self.rows))

    def _find(self, indexes: list[WordIndex], term: Term) -> Ints:
        result = np.zeros(bits.width(self._size), np.uint8)
        for index in indexes:
            lists, common = index.find(term)
            for rows in lists:  # Unlike `bits.of`, this leaves the model's weights in the processor's cache.
                set_bits(result, rows.astype(np.int64), np.ones(len(rows), np.bool_))
            if common is not None:
                result[: len(common)] |= common
        return result


class MatchedMask:
    """It answers as a `Mask` does, for the offers that both pass its filter and match."""

    def __init__(self, mask: Mask, matches: Matches, catalog: Catalog) -> None:
        self._mask, self._matches, self._catalog = mask, matches, catalog
        self._products = matches.products(mask.offers)
        self._bitmaps: dict[Order, Bitmap] = {}

    def bitmap(self, order: Order) -> Bitmap:
        if order not in self._bitmaps:
            self._bitmaps[order] = _Intersection(self._mask.bitmap(order), self._in_order(order))
        return self._bitmaps[order]

    def first_offers(self, products: Ints) -> Ints:
        """The row of each eligible product's first offer by ID."""
        offers, places = self._catalog.offers(products, self._mask.offers)
        held = self._matches.holds(offers)
        return self._catalog.id_column.pool.least(offers[held], places[held], len(products))

    def _in_order(self, order: Order) -> Ints:
        if not order.is_mapped:
            return self._products
        if order.size <= _SMALL_ORDER:
            return bits.of(np.flatnonzero(bits.holds(self._products, order.rows())), order.size)
        positions = order.position_array(bits.members(self._products))
        return bits.of(positions[positions >= 0], order.size)


class _Intersection(Bitmap):
    __slots__ = ()

    def __init__(self, bitmap: Bitmap, positions: Ints) -> None:
        words = positions.view("<u4")[: len(bitmap.words)].astype(np.int64)
        words &= bitmap.words
        self._adopt(words, bitmap.size)


def _followed(catalog: Catalog, name: str, most: float | None) -> WordIndex:
    index = catalog.word_index(name)
    if index and index.follow(name, catalog.journal, len(catalog), MOST_UNINDEXED if most is None else most):
        return index
    if most is not None:
        raise Unindexed("the catalog's words are being indexed")
    catalog.index_words([name])
    return _followed(catalog, name, math.inf)


def _variants_of(catalog: Catalog) -> Ints:
    """Bits. They are made again only after a change has named a parent."""
    known, journal = _variant_bits.get(catalog), catalog.journal
    if known is None or journal.touched([PARENT], known[0]):
        is_variant = ~catalog.is_product(slice(0, len(catalog)))
        known = _variant_bits[catalog] = journal.revision, np.packbits(is_variant, bitorder="little")
    return known[1]
