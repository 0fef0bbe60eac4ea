"""What a search is asked, and what it answers. Items are positions in the trie's order."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np

from espalier.arrays import Floats, Ints
from espalier.errors import InvalidInput
from espalier.index.bitmap import Bitmap, rank
from espalier.jit import brief_kernel


@dataclass(slots=True)
class Query:
    k: int = 10
    owner: int = 0  # Which of the decoder's histories to continue.
    mask: Bitmap | None = None  # The items allowed; None allows all.
    exclude: Collection[int] = ()
    candidates: Collection[int] | None = None
    bonuses: Sequence[tuple[Bitmap, float]] = ()  # Each adds its number to the rank of its members.
    beam: int | None = None  # One plain pass of this width, in place of a search for proof.
    exact: bool = False  # A far larger budget for the proof.


@dataclass(slots=True)
class Result:
    """min(k, eligible) items, best first."""

    items: list[int]
    scores: list[float | None]  # Without bonuses. None where the model gave no finite score.
    proven: int  # How many of the first items are known to be the best.

    @property
    def certified(self) -> bool:
        return self.proven == len(self.items)


class Constraints(NamedTuple):
    """A batch of queries as arrays. It borrows their bitmaps, so the queries must outlive it."""

    owners: Ints  # int64 [queries]
    masks: Ints  # int64 [queries]: a bitmap's address, or 0 for all items.
    listed: Ints  # int64: each query's listed items in turn, ascending, all within its mask.
    offsets: Ints  # int64 [queries + 1], into `listed`.
    only: Ints  # int64 [queries]: 1 if just the listed items are allowed, 0 if just those are not.
    bonus_masks: Ints  # int64 [queries, rules]: addresses, then zeros.
    bonuses: Floats  # float32 [queries, rules]


def pack(queries: Sequence[Query], size: int) -> Constraints:
    rules = max(len(query.bonuses) for query in queries)
    bonus_masks = np.zeros((len(queries), rules), np.int64)
    bonuses = np.zeros((len(queries), rules), np.float32)
    lists, owners, masks, only = [], [], [], []
    for number, query in enumerate(queries):
        if query.k < 1:
            raise InvalidInput(f"k must be at least 1, not {query.k}")
        named = query.candidates
        lists.append(sorted(set(query.exclude) if named is None else set(named).difference(query.exclude)))
        owners.append(query.owner)
        masks.append(0 if query.mask is None else _address(query.mask, size))
        only.append(named is not None)
        for rule, (members, bonus) in enumerate(query.bonuses):
            bonus_masks[number, rule], bonuses[number, rule] = _address(members, size), bonus
    offsets = np.array([0, *accumulate(map(len, lists))], np.int64)
    listed = np.fromiter(chain.from_iterable(lists), np.int64, offsets[-1])
    columns = np.array([owners, masks, only], np.int64)
    _drop_unmasked(listed, offsets, columns[1], size)
    return Constraints(columns[0], columns[1], listed, offsets, columns[2], bonus_masks, bonuses)


def _address(bitmap: Bitmap, size: int) -> int:
    if bitmap.size != size:
        raise InvalidInput(f"a bitmap of {bitmap.size} items does not fit a trie of {size}")
    return bitmap.address


@brief_kernel
def _drop_unmasked(listed: Ints, offsets: Ints, masks: Ints, size: int) -> None:
    """Close up `listed` over the items that the mask rules out anyway, so that counts can be subtracted."""
    kept = start = 0
    for query, mask in enumerate(masks):
        for at in range(start, offsets[query + 1]):
            item = listed[at]
            if 0 <= item < size and (mask == 0 or rank(mask, item + 1) > rank(mask, item)):
                listed[kept] = item
                kept += 1
        start, offsets[query + 1] = offsets[query + 1], kept
