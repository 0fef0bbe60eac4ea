"""Sets of the catalog's rows, as uint8 arrays with a bit for each row.

Each has whole 32-bit words, and ends in a byte of zeros, which answers for any row that has come since.
"""

import numpy as np

from espalier.arrays import Bools, Ints


def width(size: int) -> int:
    """The bytes of a set of `size` rows."""
    return 4 * (size // 32 + 2)


def of(rows: Ints, size: int) -> Ints:
    """`rows` may repeat."""
    flags = np.zeros(8 * width(size), np.bool_)
    flags[rows.astype(np.intp, copy=False)] = True
    return np.packbits(flags, bitorder="little")


def holds(bits: Ints, rows: Ints) -> Bools:
    return np.asarray(bits.take(rows >> 3, mode="clip") >> (rows & 7).astype(np.uint8) & 1).view(np.bool_)


def members(bits: Ints, most: int | None = None) -> Ints:
    """Ascending. With `most`, an even sample from at most so many of the bytes."""
    filled = np.flatnonzero(bits != 0)
    if most is not None:
        filled = filled[:: len(filled) // most + 1]
    places = np.flatnonzero(np.unpackbits(bits[filled].view(np.uint8), bitorder="little").view(np.bool_))
    return np.asarray(8 * filled[places >> 3] + (places & 7))


def count(bits: Ints) -> int:
    return int(np.bitwise_count(bits.view(np.uint32)).sum())
