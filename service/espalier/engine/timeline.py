"""One user's events as columns, and the part of them that a model reads."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import TYPE_CHECKING, Self, TypeVar

import numpy as np

from espalier.arrays import Bools, Ints
from espalier.catalog.event_types import NEGATIVE_TYPES, usual_name
from espalier.catalog.values import SECOND
from espalier.engine.moments import micros_of_each
from espalier.models.base import NO_TIME, Context

if TYPE_CHECKING:
    from espalier.engine.messages import PastEvent

T = TypeVar("T")

# An earlier time than this one, in 1979, is no date. It is a row's number or the like, and only gives order.
EARLIEST_DATE = 300_000_000 * SECOND


@dataclass(slots=True)
class Timeline:
    """Events in the sequence in which they were given. A column that no event fills may be None."""

    items: Sequence[str] = ()
    types: Sequence[str | None] | None = None  # Under their usual names.
    times: Ints | None = None  # int64 microseconds, or NO_TIME.

    @classmethod
    def of(cls, events: Sequence["PastEvent"]) -> Self:
        return cls(
            [event.item_id for event in events],
            [event.type and usual_name(event.type) for event in events],
            micros_of_each([event.time for event in events], "events[{}].time"),
        )

    def __len__(self) -> int:
        return len(self.items)

    def followed_by(self, later: "Timeline") -> "Timeline":
        if not self.items or not later.items:
            return self if self.items else later
        parts = (self, later)
        return Timeline(
            [*self.items, *later.items],
            [type for part in parts for type in part.types or [None] * len(part)],
            np.concatenate([np.full(len(p), NO_TIME) if p.times is None else p.times for p in parts]),
        )

    def pick(self, values: Sequence[T], types: Collection[str]) -> list[T]:
        """Of `values`, one for each event, those of the events that have one of `types`."""
        return list(compress(values, map(types.__contains__, self.types))) if self.types else []

    def context(self, rows: Ints, placed: Bools, window: int) -> Context:
        """What a model reads of these events. `rows` and `placed` have an entry for each."""
        if self.types is None and self.times is None:
            return Context(rows[placed][-window:])
        if self.types and not NEGATIVE_TYPES.isdisjoint(self.types):
            placed = placed & [type not in NEGATIVE_TYPES for type in self.types]
        read, times = np.flatnonzero(placed), None  # `read` holds places in the timeline.
        if self.times is not None:
            read = read[_time_order(self.times[read])]
            times = self.times[read]
            times[times < EARLIEST_DATE] = NO_TIME
        if (start := len(read) - window) > 0:
            if times is not None and times[start] != NO_TIME:
                start = int(np.argmax(times == times[start]))  # The first line of that order.
            read, times = read[start:], None if times is None else times[start:]
        types = list(map(self.types.__getitem__, read.tolist())) if self.types else []
        return Context(
            rows[read],
            types=types if any(types) else None,
            times=times if times is not None and times.max(initial=NO_TIME) != NO_TIME else None,
        )


def _time_order(times: Ints) -> Ints:
    """Ties keep their sequence, and an event with no time stays after all that came before it."""
    return np.argsort(np.where(times == NO_TIME, np.maximum.accumulate(times), times), kind="stable")
