"""One user's events as columns, and the part of them that a model reads."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Self

import numpy as np

from espalier.arrays import Bools, Ints
from espalier.catalog.event_types import NEGATIVE_TYPES, PURCHASE, usual_name
from espalier.catalog.values import SECOND
from espalier.engine.times import micros_of
from espalier.errors import InvalidInput
from espalier.models.base import NO_TIME, Context

if TYPE_CHECKING:
    from espalier.engine.messages import PastEvent

_KEPT_VIEWS = 200  # Of events other than purchases, as many as a stored history keeps by default.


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
            _micros([event.time for event in events]),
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

    def having(self, types: Collection[str]) -> list[int]:
        """The places of the events that have one of `types`."""
        if not self.types or set(types).isdisjoint(self.types):
            return []
        return [place for place, type in enumerate(self.types) if type in types]

    def in_time_order(self) -> Sequence[int]:
        """The places of all events, oldest first."""
        return range(len(self)) if self.times is None else _time_order(self.times).tolist()

    def context(self, rows: Ints, placed: Bools | None, window: int) -> Context:
        """What a model reads of these. `rows` has an entry for each, as has `placed` unless all are."""
        if self.types is None and self.times is None:
            rows = rows if placed is None else rows[placed]
            return Context(rows if len(rows) <= window else rows[-window:])
        placed = np.ones(len(rows), np.bool_) if placed is None else placed.copy()
        if negative := self.having(NEGATIVE_TYPES):
            placed[negative] = False
        (read,), times = placed.nonzero(), None  # `read` holds places in the timeline.
        if self.times is not None:
            times = self.times[read]
            if np.count_nonzero(times[1:] < times[:-1]):
                order = _time_order(times)
                read, times = read[order], times[order]
        start = _window_start(len(read), times, window)
        if start and self.types and window > _KEPT_VIEWS:
            bought = np.array([self.types[place] in (PURCHASE, None) for place in read.tolist()])
            if bought[:start].any():  # As in a stored history, views push out no purchase.
                kept = np.delete(np.arange(len(read)), np.flatnonzero(~bought)[:-_KEPT_VIEWS])
                read, times = read[kept], None if times is None else times[kept]
                start = _window_start(len(read), times, window)
        if start:
            read, times = read[start:], None if times is None else times[start:]
        types = list(map(self.types.__getitem__, read.tolist())) if self.types else []
        return Context(rows[read], types=types if any(types) else None, times=_known(times))


def _window_start(size: int, times: Ints | None, window: int) -> int:
    """Of `size` events in time order, the first that a model reads. It is the first line of its order."""
    start = max(size - window, 0)
    return (
        int((times == times[start]).argmax()) if start and times is not None and times[start] > 0 else start
    )


def _known(times: Ints | None) -> Ints | None:
    """With NO_TIME for 0, under which a row with no time is stored. None if no time is left."""
    if times is None or not (count := np.count_nonzero(known := times > 0)):
        return None
    return times if count == len(times) else np.where(known, times, NO_TIME)


def _micros(times: Sequence[datetime | float | None]) -> Ints | None:
    """NO_TIME stands for None, unless all are."""
    if not any(times) and times.count(None) == len(times):
        return None
    try:
        # A request may bring thousands. A float of seconds holds each microsecond up to the year 2106.
        seconds = np.array(
            [t.timestamp() if isinstance(t, datetime) and t.tzinfo else t for t in times], float
        )
        if seconds.min() >= 0 and seconds.max() < 2**32:  # None has become NaN, which fails both.
            return np.asarray(np.rint(seconds * SECOND), np.int64)
    except (TypeError, OverflowError):
        pass
    micros = []
    for place, time in enumerate(times):
        try:
            micros.append(NO_TIME if time is None else micros_of(time))
        except InvalidInput as error:
            raise error.at(f"events[{place}].time") from None
    return np.array(micros, np.int64)


def _time_order(times: Ints) -> Ints:
    """Ties keep their sequence, and an event with no time stays after all that came before it."""
    return np.argsort(np.where(times == NO_TIME, np.maximum.accumulate(times), times), kind="stable")
