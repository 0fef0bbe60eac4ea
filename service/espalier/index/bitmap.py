"""A set of items that can count its members in any range with two memory reads."""

from typing import Self

import numpy as np

from espalier.arrays import Bools, Ints
from espalier.jit import brief_kernel, inline, kernel, load_int64, popcount

BITS = 0xFFFFFFFF


class Bitmap:
    """One bit per item, in trie order.

    Word w holds the bits of items [32w, 32w + 32) in its low half, and the number of set bits before
    them in its high half. There is always a word for position `size`, so that any range can be counted.
    """

    __slots__ = ("__weakref__", "address", "revision", "size", "words")

    def __init__(self, flags: Bools) -> None:
        packed = np.packbits(flags, bitorder="little")
        padded = np.zeros(4 * (len(flags) // 32 + 1), np.uint8)
        padded[: len(packed)] = packed
        self._adopt(padded.view("<u4").astype(np.int64), len(flags))

    def _adopt(self, words: Ints, size: int) -> None:
        _recount(words)
        self.words = words
        self.size = size
        self.address: int = words.ctypes.data
        self.revision = 0  # Rises whenever a bit flips, so that a copy on a device can tell that it is stale.

    @classmethod
    def of(cls, items: Ints, size: int) -> Self:
        """From its members, which may repeat. Items outside [0, size) are passed over."""
        words, items = (
            np.zeros(size // 32 + 1, np.int64),
            items[(items >= 0) & (items < size)].astype(np.int64),
        )
        np.bitwise_or.at(words, items >> 5, 1 << (items & 31))
        result = object.__new__(cls)
        result._adopt(words, size)
        return result

    def __len__(self) -> int:
        last: int = self.words.item(-1)
        return (last >> 32) + (last & BITS).bit_count()

    def __contains__(self, item: int) -> bool:
        return 0 <= item < self.size and bool(self.words[item >> 5] >> (item & 31) & 1)

    def holds(self, items: Ints) -> Bools:
        """Whether each of `items`, which must be below `size`, is a member."""
        return np.asarray(self.words[items >> 5] >> (items & 31) & 1, np.bool_)

    def members(self) -> Ints:
        filled = np.flatnonzero(self.words & BITS)
        words, bits = np.nonzero(self.words[filled, None] >> np.arange(32) & 1)
        return np.asarray(32 * filled[words] + bits)

    def flags(self) -> Bools:
        packed = self.words.astype("<u4").view(np.uint8)
        return np.unpackbits(packed, count=self.size, bitorder="little").view(np.bool_)

    def assign(self, items: Ints, flags: Bools) -> None:
        """Set the bit of each of `items` to its flag, in place. Items past `size` are passed over."""
        if len(items) != len(flags):
            raise ValueError("every item needs one flag")
        order = items.argsort(kind="stable")
        self.revision += _assign(self.words, self.size, items[order].astype(np.int64), flags[order] != 0)

    def without(self, other: Self) -> Self:
        result = object.__new__(type(self))
        result._adopt(self.words & ~other.words, self.size)
        return result


@inline
def rank(address: int, item: int) -> int:
    """How many members of the bitmap at `address` come before `item`."""
    word = load_int64(address, item >> 5)
    return (word >> 32) + popcount(word & ((1 << (item & 31)) - 1))


@kernel
def _recount(words: Ints) -> None:
    before = 0
    for w in range(len(words)):
        bits = words[w] & BITS
        words[w] = before << 32 | bits
        before += popcount(bits)


@brief_kernel
def _assign(words: Ints, size: int, items: Ints, flags: Bools) -> bool:
    """`items` ascend, so the counts between two flips all move by one amount, in a loop that vectorises."""
    flipped, gained, settled = False, 0, 0
    for i in range(len(items) + 1):
        item = items[i] if i < len(items) else size
        if i < len(items) and not (0 <= item < size and (words[item >> 5] >> (item & 31) & 1) != flags[i]):
            continue
        if gained:
            for w in range(np.uint64(settled), np.uint64((item >> 5) + 1)):
                words[w] += gained << 32
        settled = (item >> 5) + 1
        if i < len(items):
            words[item >> 5] ^= 1 << (item & 31)
            gained += 1 if flags[i] else -1
            flipped = True
    return flipped
