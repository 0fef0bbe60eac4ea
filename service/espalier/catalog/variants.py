"""Which rows of the catalog are variants of which products.

What a shopper can buy is an *offer*: a variant, or a product that has never had one. Filters test offers,
and the trie holds products.
"""

from typing import Self

import numpy as np

from espalier.arrays import Bools, Ints
from espalier.catalog.strings import with_room, writable
from espalier.jit import brief_kernel, inline, kernel


class Variants:
    """The arrays are by row, and may have room to spare. One thread writes, and others may read meanwhile.

    Each product's variants form a linked list, so a change costs no more as the catalog grows.
    """

    def __init__(self, parents: Ints, split: Bools, size: int) -> None:
        """`parents` is int32: a variant's product, or -1. `split` marks the rows that have had a variant."""
        self.parents, self.split = writable(parents), writable(split)
        self._first, self._next = np.full((2, len(parents)), -1, np.int32)
        _link(self.parents[:size], self._first, self._next)

    @classmethod
    def of(cls, parents: Ints) -> Self:
        split = np.zeros(len(parents), np.bool_)
        split[parents[parents >= 0]] = True
        return cls(parents.astype(np.int32), split, len(parents))

    @property
    def nbytes(self) -> int:
        return 13 * len(self.parents)

    def take(self, rows: Ints) -> Self:
        """For a catalog of `rows`, which hold the product of each variant among them."""
        moved_to = np.full(len(self.parents) + 1, -1, np.int32)  # A product's -1 lands on the extra place.
        moved_to[rows] = np.arange(len(rows))
        return type(self)(moved_to[self.parents[rows]], self.split[rows], len(rows))

    def append(self, row: int) -> None:
        if row == len(self.parents):
            self._first, self._next = with_room(self._first, row), with_room(self._next, row)
            self.split, self.parents = with_room(self.split, row), with_room(self.parents, row)
        self.parents[row] = self._first[row] = self._next[row] = -1

    def move(self, row: int, parent: int) -> None:
        """Make `row` a variant of `parent` or, with -1, a product."""
        if self.parents[row] != parent:
            _move(self.parents, self._first, self._next, row, parent)
        if parent >= 0:
            self.split[parent] = True

    def products(self, rows: Ints | slice) -> Ints:
        """The product of each row, which for a product is itself."""
        if isinstance(rows, slice):
            parents = self.parents[rows]
            return np.where(parents < 0, np.arange(rows.start, rows.stop), parents)
        return _products(self.parents, rows.astype(np.int64))

    def offers(self, rows: Ints, among: Ints | None = None) -> tuple[Ints, Ints]:
        """The offers that `rows` stand for, and for each its place in `rows`. A variant stands for itself.

        `among` is uint8, with a bit for each row, and leaves out the offers whose bit is not set.
        """
        return _offers(self.parents, self.split, self._first, self._next, rows.astype(np.int64), among)

    def any_offer(self, flags: Bools) -> Bools:
        """From a flag for each row as an offer, whether each row is a product with a flagged offer."""
        return _any_offer(self.parents, self.split, flags)


@kernel
def _link(parents: Ints, first: Ints, following: Ints) -> None:
    for row in range(len(parents) - 1, -1, -1):
        if parents[row] >= 0:
            following[row], first[parents[row]] = first[parents[row]], row


@brief_kernel
def _move(parents: Ints, first: Ints, following: Ints, row: int, parent: int) -> None:
    old = parents[row]
    if old >= 0 and first[old] == row:
        first[old] = following[row]
    elif old >= 0:
        before = first[old]
        while following[before] != row:
            before = following[before]
        following[before] = following[row]
    parents[row], following[row] = parent, -1
    if parent >= 0:
        following[row], first[parent] = first[parent], row


@brief_kernel
def _products(parents: Ints, rows: Ints) -> Ints:
    """In place."""
    for i, row in enumerate(rows):
        if parents[row] >= 0:
            rows[i] = parents[row]
    return rows


@inline
def _is_among(bits: Ints | None, row: int) -> bool:
    """A row past the end has arrived since the bits were set, with nothing that would make it pass."""
    if bits is None:
        return True
    return bool(row >> 3 < len(bits) and bits[row >> 3] >> (row & 7) & 1 == 1)


@brief_kernel
def _offers(
    parents: Ints, split: Bools, first: Ints, following: Ints, rows: Ints, among: Ints | None
) -> tuple[Ints, Ints]:
    """It keeps the GIL, as `_move` does, so it never sees a list that is half changed."""
    offers, places = [], []
    for place, row in enumerate(rows):
        if parents[row] >= 0 or not split[row]:
            if _is_among(among, row):
                offers.append(row)
                places.append(place)
            continue
        offer = np.int64(first[row])
        while 0 <= offer < len(following):  # Past the end if the arrays have just grown.
            if _is_among(among, int(offer)):
                offers.append(offer)
                places.append(place)
            offer = following[offer]
    return np.array(offers), np.array(places)


@kernel
def _any_offer(parents: Ints, split: Bools, flags: Bools) -> Bools:
    found = np.zeros(len(flags), np.bool_)
    for row in range(len(flags)):
        parent = parents[row]
        if not flags[row] or parent >= len(flags):  # Past the end if the row has just changed.
            continue
        if parent < 0 and not split[row]:
            found[row] = True
        elif parent >= 0 and parents[parent] < 0:
            found[parent] = True
    return found
