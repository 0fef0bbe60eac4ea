"""A batch of queries packed for kernels, and the tests that kernels make of it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from espalier.arrays import Floats, Ints
from espalier.errors import InvalidInput
from espalier.index.bitmap import BITS, Bitmap, rank
from espalier.jit import brief_kernel, inline, load_int64, popcount, prefetch
from espalier.search.query import Query

_NO_BONUSES = np.zeros(0, np.float32)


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
    return Constraints(*_unflatten(*flatten(queries, size), size))


def flatten(queries: Sequence[Query], size: int) -> tuple[Ints, Floats]:
    """Only two arrays for `unflatten`, since passing one to a kernel costs as much as packing a query."""
    numbers, bonuses = [len(queries), 0], list[float]()
    addresses: dict[Bitmap | None, int] = {None: 0}
    for query in queries:
        if query.k < 1:
            raise InvalidInput(f"k must be at least 1, not {query.k}")
        named, mask = query.candidates, query.mask
        if mask is not None and mask not in addresses:
            addresses[mask] = _address(mask, size)
        listed = query.exclude if named is None else set(named).difference(query.exclude)
        numbers += query.owner, addresses[mask], named is not None, len(query.bonuses), len(listed)
        for members, bonus in query.bonuses:
            numbers.append(_address(members, size))
            bonuses.append(bonus)
            numbers[1] = max(numbers[1], len(query.bonuses))
        numbers.extend(listed)
    words = np.fromiter(numbers, np.int64, len(numbers))
    return words, np.array(bonuses, np.float32) if bonuses else _NO_BONUSES


def _address(bitmap: Bitmap, size: int) -> int:
    if bitmap.size != size:
        raise InvalidInput(f"a bitmap of {bitmap.size} items does not fit a trie of {size}")
    return bitmap.address


@brief_kernel
def _unflatten(numbers: Ints, bonuses: Floats, size: int) -> tuple[Any, ...]:
    return unflatten(numbers, bonuses, size)[:]


@inline
def unflatten(numbers: Ints, bonuses: Floats, size: int) -> Constraints:
    """Listed items are sorted in `numbers`. Repeats and those that the mask rules out anyway are dropped,
    so that counts can be subtracted.
    """
    queries, rules, at, bonus = numbers[0], numbers[1], 2, 0
    columns, listed = np.zeros((4, queries + 1), np.int64), np.empty(len(numbers), np.int64)
    owners, masks, offsets, only = columns[0, :-1], columns[1, :-1], columns[2], columns[3, :-1]
    bonus_masks, their = np.zeros((queries, rules), np.int64), np.zeros((queries, rules), np.float32)
    for query in range(queries):
        owners[query], masks[query], only[query], own_rules, count = numbers[at : at + 5]
        at, kept, mask = at + 5, offsets[query], masks[query]
        for rule in range(own_rules):
            bonus_masks[query, rule], their[query, rule] = numbers[at], bonuses[bonus]
            at, bonus = at + 1, bonus + 1
        for item in numbers[at : at + count if mask else at]:
            prefetch(mask + 8 * (item >> 5))
        _sort(numbers, at, at + count)
        before = -1
        for item in numbers[at : at + count]:
            if before < item < size and (mask == 0 or load_int64(mask, item >> 5) >> (item & 31) & 1):
                listed[kept], before = item, item
                kept += 1
        at, offsets[query + 1] = at + count, kept
    return Constraints(owners, masks, listed[: offsets[-1]], offsets, only, bonus_masks, their)


@inline
def _sort(numbers: Ints, first: int, end: int) -> None:
    """Shell's sort. numba's own allocates for each call, which costs more than sorting a history does."""
    gap = 1
    while 9 * gap < end - first:
        gap = 3 * gap + 1
    while gap:
        for start in range(first + gap, end):
            number, at = numbers[start], start
            while at - gap >= first and numbers[at - gap] > number:
                numbers[at], at = numbers[at - gap], at - gap
            numbers[at] = number
        gap //= 3


@inline
def is_live(mask: int, listed: Ints, only: int, low: int, high: int) -> bool:
    """Whether any item from `low` to `high` is eligible."""
    allowed = rank(mask, high) - rank(mask, low) if mask else high - low
    if not allowed or (not only and allowed > len(listed)):
        return allowed > 0
    first = _first_from(listed, low)
    if only:
        return bool(first < len(listed) and listed[first] < high)
    # Listed items are all within the mask, so the range is dead only if it holds `allowed` of them.
    return bool(first + allowed > len(listed) or listed[first + allowed - 1] >= high)


@inline
def next_allowed(mask: int, listed: Ints, only: int, item: int, high: int) -> int:
    """The first item from `item` on that the mask or the candidates allow, or else one not below `high`."""
    if only:
        first = _first_from(listed, item)
        return int(listed[first]) if first < len(listed) else high
    if not mask or item >= high:
        return item
    word = item >> 5
    bits = load_int64(mask, word) & BITS & -(1 << (item & 31))
    while bits == 0 and 32 * (word + 1) < high:
        word += 1
        bits = load_int64(mask, word) & BITS
    return 32 * word + popcount(~bits & (bits - 1))


@inline
def _first_from(listed: Ints, item: int) -> int:
    first, after = 0, len(listed)
    while first < after:
        middle = (first + after) >> 1
        first, after = (middle + 1, after) if listed[middle] < item else (first, middle)
    return first


@inline
def most_bonus(masks: Ints, bonuses: Floats, low: int, high: int) -> float:
    """The most that an item from `low` to `high` can gain: a gain if any has it, a loss if all do."""
    total = np.float32(0)
    for rule in range(len(masks)):
        if masks[rule]:
            members = rank(masks[rule], high) - rank(masks[rule], low)
            if members >= (1 if bonuses[rule] > 0 else high - low):
                total += bonuses[rule]
    return total  # type: ignore[return-value]
