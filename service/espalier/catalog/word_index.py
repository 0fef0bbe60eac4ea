"""The index of one text or list attribute, as the catalog changes.

It has three layers, each of which overrides those before it: postings of every row, which a version stores;
postings of the rows that were edited since; and the latest edits, whose words are searched one by one.
"""

from typing import Self

import numpy as np

from espalier.arrays import Ints
from espalier.catalog import bits
from espalier.catalog.columns import TextColumn
from espalier.catalog.journal import Journal
from espalier.catalog.postings import NO_LISTS, Postings, merged, read_words
from espalier.catalog.words import Term, words_of

EDITED_SHARE = 16  # Once one row in this many is edited, the first layer is made again.

_NO_ROWS = np.zeros(0, np.int64)
_NO_POSTINGS = Postings(NO_LISTS)


class WordIndex:
    """`follow` and `find` belong to the thread that changes the table. The rest is safe on any."""

    def __init__(
        self,
        column: TextColumn,
        cells: Ints,
        revision: int,
        first: Postings = _NO_POSTINGS,
        second: Postings = _NO_POSTINGS,
        edited: Ints = _NO_ROWS,
    ) -> None:
        """The postings describe `cells`, read after this `revision`. `second` has the rows `edited`."""
        self.column, self.cells = column, cells
        self.made_at = self._revision = revision
        self.first, self._second, self._edited = first, second, edited
        self._latest: dict[int, str] = {}  # Each row's words, with a space on both sides of each.
        self._overridden: Ints | None = None  # Bits: the rows for which the first layer no longer holds.
        self._note_overridden()

    @classmethod
    def empty(cls, column: TextColumn) -> Self:
        return cls(column, np.zeros(0, np.int32), 0)

    @property
    def nbytes(self) -> int:
        return self.cells.nbytes + self.first.nbytes + self._second.nbytes

    def updated(self, revision: int, size: int) -> Self:
        """One whose postings have every edit so far. Only the rows that changed are read."""
        column, cells = self.column, self.column.cells[:size].copy()
        changed = self._changed(cells)
        edited = np.union1d(self._edited, changed) if len(self._edited) else changed
        kept = np.arange(size, dtype=np.int32)
        kept[changed] = -1
        parts = [self._second.lists.moved(kept), *read_words(column, changed, cells[changed])]
        if len(self.cells) and EDITED_SHARE * len(edited) < size:
            return type(self)(column, cells, revision, self.first, Postings(merged(parts)), edited)
        kept[edited] = -1
        return type(self)(
            column, cells, revision, Postings.of(merged([self.first.lists.moved(kept), *parts]), size)
        )

    def take(self, rows: Ints, size: int, column: TextColumn) -> Self:
        """In one layer, for `column`, which holds these of our `size` rows in this order."""
        moved_to = np.full(size, -1, np.int32)
        moved_to[rows] = np.arange(len(rows), dtype=np.int32)
        outdated = np.union1d(self._edited, self._changed(self.column.cells[:size]))
        again = moved_to[outdated]
        again, moved_to[outdated] = again[again >= 0], -1
        lists, cells = self.first.lists.moved(moved_to), column.cells[: len(rows)].copy()
        if len(again) or len(lists.rows) < len(self.first.lists.rows):
            lists = merged([lists, *read_words(column, again, cells[again])])
        return type(self)(column, cells, 0, Postings.of(lists, len(rows)))

    def whole(self, size: int) -> Postings:
        """Postings that describe the column by themselves. It must not change meanwhile."""
        if self._second is _NO_POSTINGS and np.array_equal(self.cells, self.column.cells[:size]):
            return self.first
        return self.take(np.arange(size), size, self.column).first

    def follow(self, name: str, journal: Journal, size: int, most: float) -> bool:
        """Read the latest edits. False, with nothing done, if there would be more than `most`."""
        if journal.touched([name], self._revision):
            column, rows = self.column, journal.rows(self._revision)
            rows = self._changed(column.cells[:size]) if rows is None else rows
            rows = np.unique(rows[column.cells[rows] != self._known(rows)])
            held = np.fromiter(self._latest, np.int64, len(self._latest))
            if len(np.union1d(rows, held)) > most:
                return False
            # An edit that has been undone needs no entry, since the postings hold again.
            for row in held[column.cells[held] == self._known(held)].tolist():
                del self._latest[row]
            for row, value in zip(rows.tolist(), column.to_json(column.cells[rows]), strict=True):
                words = words_of(" ".join(value) if isinstance(value, list) else value or "")
                self._latest[row] = f" {' '.join(words)} "
            self._note_overridden()
        self._revision = journal.revision
        return len(self._latest) <= most

    def find(self, term: Term) -> tuple[list[Ints], Ints | None]:
        """The rows that match as of the last `follow`: some in lists, and perhaps more as bits."""
        word, overridden = term.word.encode(), self._overridden
        common = self.first.common.get(span := self.first.span(word, term.is_prefix))
        lists = [self.first.rows(span)] if common is None and span[0] < span[1] else []
        if overridden is None:
            return lists, common
        lists = [rows[~bits.holds(overridden, rows)] for rows in lists]
        rows = self._second.rows(self._second.span(word, term.is_prefix))
        lists.append(rows[self.column.cells[rows] == self.cells[rows]])
        sought = f" {term.word}" if term.is_prefix else f" {term.word} "
        lists.append(np.array([row for row, words in self._latest.items() if sought in words], np.int32))
        return lists, None if common is None else common & ~overridden[: len(common)]

    def _known(self, rows: Ints) -> Ints:
        """The cells that the postings describe. A row that came later was null."""
        known, early = np.full(len(rows), self.column.null, np.int32), rows < len(self.cells)
        known[early] = self.cells[rows[early]]
        return known

    def _changed(self, cells: Ints) -> Ints:
        known = len(self.cells)
        return np.flatnonzero(np.append(cells[:known] != self.cells, cells[known:] >= 0))

    def _note_overridden(self) -> None:
        rows = np.append(self._edited, np.fromiter(self._latest, np.int64, len(self._latest)))
        self._overridden = bits.of(rows[rows < len(self.cells)], len(self.cells)) if len(rows) else None
