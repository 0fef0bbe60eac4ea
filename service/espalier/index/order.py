"""The map between a trie's positions and a catalog's rows."""

import numpy as np

from espalier.arrays import Bools, Ints, frozen


class Order:
    """`rows[p]` is the catalog row of the trie's item p. The trie may leave rows out.

    A row that it leaves out gets a position outside [0, size), which bitmaps and searches pass over.
    Where the rows are the positions, nothing is looked up or kept. Rows must not be negative.
    """

    def __init__(self, rows: Ints) -> None:
        self.size = len(rows)
        self.span = int(rows.max(initial=-1)) + 1  # The trie holds none of the catalog's rows from here on.
        self._rows: Ints | None = None
        if not np.array_equal(rows, np.arange(self.size, dtype=rows.dtype)):
            self._rows = frozen(rows.astype(np.int32, copy=False))
            self._positions = np.full(self.span + 1, -1, np.int32)  # The last serves every later row.
            self._positions[rows] = np.arange(self.size, dtype=np.int32)

    @property
    def is_mapped(self) -> bool:
        """Whether positions differ from rows."""
        return self._rows is not None

    @property
    def nbytes(self) -> int:
        return 0 if self._rows is None else self._rows.nbytes + self._positions.nbytes

    def __contains__(self, row: int) -> bool:
        return row < self.span and (self._rows is None or self._positions[row] >= 0)

    def holds(self, rows: Ints) -> Bools:
        positions = self.position_array(rows)
        return np.asarray((positions >= 0) & (positions < self.size))

    def rows(self, positions: Ints | list[int] | None = None) -> Ints:
        """The int64 row at each of `positions`, by default at all of them."""
        at = np.arange(self.size) if positions is None else np.asarray(positions, np.int64)
        return at if self._rows is None else self._rows[at].astype(np.int64)

    def positions(self, rows: list[int]) -> list[int]:
        return rows if self._rows is None or not rows else list(self.position_array(np.array(rows)).tolist())

    def position_array(self, rows: Ints) -> Ints:
        return rows if self._rows is None else self._positions.take(rows, mode="clip")

    def permute(self, flags: Bools) -> Bools:
        """From a flag for each catalog row, at least up to `span`, to one for each position."""
        return flags[: self.size] if self._rows is None else flags.take(self._rows)
