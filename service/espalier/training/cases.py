"""What a ranking is tested on: a place in a history, and the items that were wanted from there."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from espalier.arrays import Bools, Ints


@dataclass(frozen=True)
class Cases:
    """A case's history is its user's events before its cut. It is predicted for the time of the cut's event.

    Positions and rows are those of the EventLog that made the cases. Each case wants at least one event.
    """

    cuts: Ints  # int64 [cases]: positions in the log.
    starts: Ints  # int64 [cases + 1]: where each case's part of the next two begins.
    positions: Ints  # int64 [wanted]: the events to be predicted.
    items: Ints  # int32 [wanted]: their rows of the catalog. A case may have one twice.

    def __len__(self) -> int:
        return len(self.cuts)

    def __getitem__(self, which: Bools | Ints | slice) -> Self:
        sizes = np.diff(self.starts)[which]
        starts = np.append(0, sizes.cumsum())
        taken = np.arange(starts[-1]) + (self.starts[:-1][which] - starts[:-1]).repeat(sizes)
        return type(self)(self.cuts[which], starts, self.positions[taken], self.items[taken])

    def wanting(self, events: Bools) -> Self:
        """Wanting only what `events` [log] marks, as for a goal. A case left with none is dropped."""
        kept = events[self.positions]
        starts = np.append(0, kept.cumsum())[self.starts]
        return type(self)(self.cuts, starts, self.positions[kept], self.items[kept])[np.diff(starts) > 0]

    def distinct(self) -> tuple[Ints, Ints]:
        """Each case's wanted items, once each: the case's number, and the item's place in `items`."""
        numbers = np.arange(len(self)).repeat(np.diff(self.starts))
        places = np.unique(numbers << 32 | self.items, return_index=True)[1]
        return numbers[places], places
