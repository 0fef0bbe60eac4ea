"""Which rows changed lately, so that what was derived from the table can be patched, not rebuilt."""

from collections.abc import Iterable, Sequence

import numpy as np

from espalier.arrays import Ints

KEPT_ROWS = 1 << 17


class Journal:
    """`revision` counts row changes. Any thread may read it; the rest belongs to the thread that writes.

    Rows are recorded after they are written. A reader that notes the revision, scans the table while it
    changes, and then rereads the rows recorded since, therefore ends with no torn value.
    """

    def __init__(self) -> None:
        self.revision = 0
        self._first = 0  # The revision at which `_rows` starts.
        self._rows = np.zeros(2 * KEPT_ROWS, np.int64)
        self._last_change: dict[str, int] = {}

    def record(self, rows: Sequence[int], fields: Iterable[str]) -> None:
        revision = self.revision + len(rows)
        if revision - self._first > len(self._rows):
            held = self._rows[: self.revision - self._first]
            self._rows[:KEPT_ROWS] = np.concatenate([held, rows[-KEPT_ROWS:]])[-KEPT_ROWS:]
            self._first = revision - KEPT_ROWS
        else:
            self._rows[self.revision - self._first : revision - self._first] = rows
        self._last_change.update(dict.fromkeys(fields, revision))
        self.revision = revision

    def touched(self, fields: Iterable[str], since: int) -> bool:
        return any(self._last_change.get(field, 0) > since for field in fields)

    def rows(self, since: int) -> Ints | None:
        """The rows changed after revision `since`, with repeats. None if that is too long ago."""
        return self._rows[since - self._first : self.revision - self._first] if since >= self._first else None
