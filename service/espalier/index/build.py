"""From SIDs in any order to a trie: one sort, and one scan for where neighbours part."""

from collections.abc import Sequence
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from espalier.arrays import Ints
from espalier.errors import InvalidInput
from espalier.index.trie import CODE_TYPES, DENSE_BYTES, END, Trie
from espalier.jit import kernel

MAX_DEPTH = 255

# Items take the place of nodes at the first level that tells nearly all SIDs apart. Items that still
# share a prefix there look alike to the beam, so no crowd of them may remain.
_NEARLY_ALL = 0.99
_CROWD = 16


def build_trie(
    sids: ArrayLike, vocab_size: int | Sequence[int], *, dense_bytes: int = DENSE_BYTES
) -> tuple[Trie, Ints]:
    """The trie of `sids` [items, depth], and its order: the trie's item i is row `order[i]` of `sids`.

    `vocab_size` is one number, or one per level. A short SID is padded with -1; to have its ending
    scored, give it an EOS code first. Items that share a SID are all kept, in the order given.
    """
    codes, vocab_sizes = _narrow(sids, vocab_size)
    order = _sort(codes, max(vocab_sizes).bit_length())
    codes = np.take(codes, order, axis=0)
    shared = _shared_lengths(codes)

    distinct = _starts(shared, len(vocab_sizes))
    enough, crowd = _NEARLY_ALL * (len(distinct) - 1), np.diff(distinct).max(initial=_CROWD)
    del distinct

    offsets, edges = [], []
    parents: Ints = np.array([0, len(codes)], np.int32)
    for level in range(len(vocab_sizes)):
        starts = _starts(shared, level + 1)
        if len(starts) - 1 >= enough and np.diff(starts).max(initial=0) <= crowd:
            break
        offsets.append(np.searchsorted(starts, parents).astype(np.int32))
        edges.append(codes[starts[:-1], level])
        parents = starts
    trie = Trie(
        vocab_sizes, [*offsets, parents], [*edges, codes[:, level]], codes[:, level + 1 :], dense_bytes
    )
    return trie, order


def _narrow(sids: ArrayLike, vocab_size: int | Sequence[int]) -> tuple[Ints, list[int]]:
    """Checked codes in the narrowest type that holds them, and the vocabulary of each level."""
    try:
        codes = np.asarray(sids)
    except ValueError:
        raise InvalidInput("SIDs must have one length: pad the short ones with -1") from None
    sizes = np.atleast_1d(vocab_size)
    if not codes.size and codes.ndim == 1:
        codes = np.empty((0, len(sizes)), np.int32)
    if codes.ndim != 2 or codes.dtype.kind not in "iu" or not 0 < codes.shape[1] <= MAX_DEPTH:
        raise InvalidInput(f"SIDs must be whole numbers of shape [items, 1 to {MAX_DEPTH} codes]")
    if isinstance(vocab_size, Integral):
        sizes = sizes.repeat(codes.shape[1])
    if len(sizes) != codes.shape[1] or not 0 < sizes.min() <= sizes.max() < 2**31:
        raise InvalidInput(f"SIDs of {codes.shape[1]} codes need one positive vocabulary size, or one each")

    low, high = int(codes.min(initial=0)), int(codes.max(initial=0))
    if low < 0 or high >= sizes.min():
        wrong = (codes < END) | (codes >= sizes)
        wrong[:, 0] |= codes[:, 0] == END
        wrong[:, 1:] |= (codes[:, :-1] == END) & (codes[:, 1:] != END)
        if wrong.any():
            row, level = np.unravel_index(wrong.argmax(), wrong.shape)
            raise InvalidInput(
                f"SID {codes[row].tolist()} in row {row} has a wrong code at level {level}: "
                f"codes run from 0 to {sizes[level] - 1}, and -1 only pads the end"
            )
    kind = next(kind for kind in CODE_TYPES if np.iinfo(kind).min <= low and high <= np.iinfo(kind).max)
    return np.ascontiguousarray(codes, kind), sizes.tolist()


def _sort(codes: Ints, code_bits: int) -> Ints:
    """A stable order. As many codes as fit share a 64-bit key with the row number; the rest settle ties."""
    row_bits = len(codes).bit_length()
    packed = min(codes.shape[1], (63 - row_bits) // code_bits)
    keys = _pack(codes, packed, code_bits, row_bits)
    keys.sort()
    order = (keys & ((1 << row_bits) - 1)).astype(np.int32)
    if packed < codes.shape[1]:
        keys >>= row_bits
        pairs = np.flatnonzero(keys[1:] == keys[:-1])
        tied = np.union1d(pairs, pairs + 1)
        rows = order[tied]
        order[tied] = rows[np.lexsort((*codes[rows, packed:].T[::-1], keys[tied]))]
    return order


def _starts(shared: Ints, length: int) -> Ints:
    """The first item of each distinct prefix of `length` codes, and then the number of items."""
    return np.flatnonzero(shared < length).astype(np.int32)


@kernel
def _pack(codes: Ints, columns: int, code_bits: int, row_bits: int) -> Ints:
    keys = np.empty(len(codes), np.int64)
    for row in range(len(codes)):
        key = 0
        for column in range(columns):
            key = key << code_bits | (codes[row, column] - END)
        keys[row] = key << row_bits | row
    return keys


@kernel
def _shared_lengths(codes: Ints) -> Ints:
    """uint8 [items + 1]: how many leading codes each sorted item shares with the one before it."""
    shared = np.zeros(len(codes) + 1, np.uint8)
    for row in range(1, len(codes)):
        length = 0
        while length < codes.shape[1] and codes[row, length] == codes[row - 1, length]:
            length += 1
        shared[row] = length
    return shared
