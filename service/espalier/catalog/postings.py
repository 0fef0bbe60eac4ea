"""An inverted index of one attribute: its words in order, each with the rows that hold it."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from espalier.arrays import Ints
from espalier.catalog import bits
from espalier.catalog.columns import TextColumn
from espalier.catalog.strings import binary_array, buffers_of
from espalier.catalog.words import words_of_each

CHUNK_ROWS = 1 << 16
# A word or prefix is common if it has one row in 32, since its bits are then no larger than its list of rows.
COMMON_SHARE, LEAST_COMMON = 32, 2048
_LONGEST_COMMON_PREFIX = 32  # Bytes.


class Lists(NamedTuple):
    """Word i is held by rows[starts[i] : starts[i + 1]]."""

    words: pa.Array  # large_binary
    starts: Ints  # int64
    rows: Ints  # int32

    def moved(self, moved_to: Ints) -> "Lists":
        """With each row r as the int32 `moved_to[r]`, or left out where that is -1."""
        rows = pc.take(moved_to, self.rows).to_numpy()  # numpy would first widen every index.
        if not len(dropped := np.flatnonzero(rows < 0)):
            return Lists(self.words, self.starts, rows)
        return Lists(self.words, self.starts - dropped.searchsorted(self.starts), rows[rows >= 0])


NO_LISTS = Lists(pa.array([], pa.large_binary()), np.zeros(1, np.int64), np.zeros(0, np.int32))


def read_words(column: TextColumn, rows: Ints, cells: Ints) -> Iterator[Lists]:
    """Those of `rows`, whose cells are `cells`, in parts for `merged`."""
    rows, cells = rows[cells >= 0], cells[cells >= 0]
    for start in range(0, len(rows), CHUNK_ROWS):
        chunk = slice(start, start + CHUNK_ROWS)
        values = pa.array(cells[chunk]).dictionary_encode()  # Each distinct value is read once.
        split = words_of_each(column.strings(values.dictionary.to_numpy()))
        words = split.flatten().dictionary_encode()
        by_row = pa.ListArray.from_arrays(split.offsets, words.indices).take(values.indices)
        pairs = by_row.flatten().to_numpy().astype(np.int64) << 32
        pairs |= rows[chunk].repeat(np.diff(by_row.offsets.to_numpy()))
        pairs.sort()
        pairs = pairs[np.diff(pairs, prepend=-1) > 0]
        starts = pairs.searchsorted(np.arange(len(words.dictionary) + 1) << 32)
        yield Lists(words.dictionary.view(pa.large_binary()), starts, pairs.astype(np.int32))


def merged(parts: Sequence[Lists]) -> Lists:
    """With each word once, in the order of bytes, so that the rows of a prefix lie together."""
    words = pa.concat_arrays([part.words for part in (NO_LISTS, *parts)])
    # As strings of bytes, the lists of rows are each moved in one copy.
    lists = pa.concat_arrays(
        [binary_array(rows.view(np.uint8), 4 * at) for _, at, rows in (NO_LISTS, *parts)]
    )
    order = pc.sort_indices(words).to_numpy()
    order = order[
        ((pc.binary_length(words).to_numpy() > 0) & (pc.binary_length(lists).to_numpy() > 0))[order]
    ]
    if not len(order):
        return NO_LISTS
    words, (data, offsets) = words.take(order), buffers_of(lists.take(order))
    firsts = np.flatnonzero(
        np.append(True, pc.not_equal(words[1:], words[:-1]).to_numpy(zero_copy_only=False))
    )
    return Lists(words.take(firsts), offsets[np.append(firsts, len(words))] // 4, data.view(np.int32))


class Postings:
    """Merged lists, which never change. A common word or prefix has bits too, which bound its cost."""

    def __init__(self, lists: Lists, common: dict[tuple[int, int], Ints] | None = None) -> None:
        """`common` is keyed by a span of words: its first, and the one after its last."""
        self.lists, self.common = lists, common or {}
        data, offsets = buffers_of(lists.words)
        self._data, self._offsets, self._count = data.data, offsets.data, len(lists.words)

    @classmethod
    def of(cls, lists: Lists, size: int) -> Self:
        """With the bits, for a catalog of `size` rows."""
        postings, least = cls(lists), max(size // COMMON_SHARE, LEAST_COMMON)
        # Whatever has `least` rows covers one of these places in the array of rows.
        for number in np.unique(lists.starts.searchsorted(range(0, len(lists.rows), least), "right") - 1):
            word = postings._word(number)
            ends = [end for end in range(1, len(word))[:_LONGEST_COMMON_PREFIX] if word[end] >> 6 != 2]
            for sought, is_prefix in (*[(word[:end], True) for end in ends], (word, True), (word, False)):
                if len(rows := postings.rows(span := postings.span(sought, is_prefix))) < least:
                    break
                if span not in postings.common:
                    postings.common[span] = bits.of(rows, size)
        return postings

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (*self.lists, *self.common.values()))

    def span(self, word: bytes, is_prefix: bool) -> tuple[int, int]:
        numbers = range(self._count)
        first = bisect_left(numbers, word, key=self._word)
        if first == self._count or not (found := self._word(first)).startswith(word):
            return first, first
        if is_prefix:
            return first, bisect_left(numbers, word + b"\xff", first, key=self._word)
        return first, first + (found == word)

    def rows(self, span: tuple[int, int]) -> Ints:
        """A row comes once for each of its words in the span."""
        _, starts, rows = self.lists
        return rows[starts[span[0]] : starts[span[1]]]

    def _word(self, number: int) -> bytes:
        return self._data[self._offsets[number] : self._offsets[number + 1]].tobytes()
