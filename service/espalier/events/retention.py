"""The rules by which events enter and leave one user's history."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from espalier.catalog.event_types import DISLIKE, PURCHASE, RETURN
from espalier.catalog.values import SECOND
from espalier.engine.timeline import Timeline
from espalier.events import records
from espalier.events.copies import without_copies
from espalier.events.incoming import NewEvent
from espalier.events.records import StoredEvent
from espalier.models.base import EARLIEST_DATE

# An event only ever pushes out older ones of its own group. There are four: purchases, dislikes, and these.
_SALES = "sales"  # Events with a value or a quantity and no type, as the lines of a till's log are.
_OTHERS = "others"  # A type is any text, so a group for each would leave a history without a bound.

_time_of = attrgetter("time")


class Retention(NamedTuple):
    """How many of a user's newest events are kept, each for `seconds` from when it was received."""

    items: int  # Of views, carts and all others together.
    purchases: int  # Of purchases, of dislikes and of untyped sales, each.
    seconds: float

    @property
    def budgets(self) -> tuple[int, int]:
        return self.items, self.purchases

    @property
    def fewest(self) -> int:
        """A history of so many events has lost none to a newer one."""
        return min(self.items, self.purchases)

    def surplus(self, group: str, events: list[StoredEvent]) -> int:
        """How many of a group's oldest events must go. An order goes whole, once enough newer lines stay."""
        budget = self.items if group == _OTHERS else self.purchases
        if (over := len(events) - budget) <= 0 or events[over].time < EARLIEST_DATE:
            return max(over, 0)
        # Only an order that would take its group past twice the budget loses its first lines.
        return max(bisect_left(events, events[over].time, key=_time_of), over - budget)


def kept(record: bytes | None, retention: Retention, now: int) -> list[StoredEvent]:
    """The record's events that are within `retention`, which may be less than it was written with."""
    oldest = now - retention.seconds * SECOND
    events = [event for event in records.events_of(record) if event.received > oldest]
    if len(events) <= retention.fewest:
        return events
    groups = _grouped(events).items()
    gone = {id(event) for name, group in groups for event in group[: retention.surplus(name, group)]}
    return [event for event in events if id(event) not in gone] if gone else events


def kept_timeline(record: bytes | None, retention: Retention, now: int) -> Timeline:
    """As `kept`, for a request. Mostly the last write left nothing to cut, and no event need be looked at."""
    if record is None:
        return Timeline()
    whole = records.whole_timeline(record, retention.budgets, now - retention.seconds * SECOND)
    return whole or records.timeline_of(kept(record, retention, now))


def extended(record: bytes | None, incoming: Sequence[NewEvent], retention: Retention, now: int) -> bytes:
    """The record with the `incoming` events added.

    The history is cut to length after each event, not once at the end. So it makes no difference how
    timed events are divided into calls, and a replay of more events than are kept ends in the same history.
    """
    history = _History(without_copies(kept(record, retention, now), incoming), retention)
    order_time = None  # The stamp of the run of untimed purchases that is under way.
    for new in incoming:
        if (copy := history.copy_out_of_turn(new)) is not None:
            history.remove(copy)
        elif history.holds(new.mark):
            continue
        time = new.time
        if time is None:
            time = order_time if order_time and new.type == PURCHASE else history.next_stamp(now)
        if new.type != RETURN:  # A line with a negative quantity does not end its order.
            order_time = time if new.time is None and new.type == PURCHASE else None
        received = now if copy is None else copy.received
        history.add(StoredEvent(new.item, time, new.mark, received, new.type, new.value, new.quantity))
    return records.record_of(history.events(), retention.budgets)


def merged(
    record: bytes | None, other: bytes, floor: int | None, retention: Retention, now: int
) -> bytes | None:
    """The record with those events of `other` that are later than `floor`. Each keeps its age."""
    events = kept(record, retention, now)
    held = {(event.mark, event.item) for event in events if event.mark}
    history = _History(events, retention)
    for event in kept(other, retention, now):
        if (floor is None or event.time > floor) and (event.mark, event.item) not in held:
            history.add(event)
    return records.record_of(events, retention.budgets) if (events := history.events()) else None


class _History:
    """A history as it changes. Each of its lists is in order of time, and then of arrival."""

    def __init__(self, events: list[StoredEvent], retention: Retention) -> None:
        self._retention = retention
        self._events = events  # It also holds the removed ones, so no two events share an `id`.
        self._removed: set[int] = set()
        self._last_added: StoredEvent | None = None
        self._groups = _grouped(events)
        self._by_mark: dict[bytes | None, StoredEvent] = {event.mark: event for event in events if event.mark}

    def events(self) -> list[StoredEvent]:
        return [event for event in self._events if id(event) not in self._removed]

    def holds(self, mark: bytes | None) -> bool:
        return mark in self._by_mark

    def next_stamp(self, now: int) -> int:
        """A time after every event, even if another worker's clock runs ahead of this one's."""
        return max(now, self._events[-1].time + 1) if self._events else now

    def copy_out_of_turn(self, new: NewEvent) -> StoredEvent | None:
        """The stored copy of `new`, if it has no date and the row before it was just added behind it.

        Rows with no date are ordered by arrival alone. A replay adds the views that were pushed out once
        more, so the purchases among them must move with them.
        """
        copy, before = self._by_mark.get(new.mark), self._last_added
        if copy and before and before.time == copy.time == new.time and copy.time < EARLIEST_DATE:
            return copy
        return None

    def add(self, event: StoredEvent) -> None:
        group = self._groups[name := _group_of(event)]
        insort(self._events, event, key=_time_of)
        insort(group, event, key=_time_of)
        self._last_added = event
        if event.mark:
            self._by_mark[event.mark] = event
        for oldest in group[: self._retention.surplus(name, group)]:
            self.remove(oldest)

    def remove(self, event: StoredEvent) -> None:
        self._groups[_group_of(event)].remove(event)
        self._removed.add(id(event))
        if event.mark:
            self._by_mark.pop(event.mark, None)


def _group_of(event: StoredEvent) -> str:
    if event.type:
        return event.type if event.type in (PURCHASE, DISLIKE) else _OTHERS
    return _OTHERS if event.value is None and event.quantity is None else _SALES


def _grouped(events: list[StoredEvent]) -> defaultdict[str, list[StoredEvent]]:
    groups = defaultdict(list)
    for event in events:
        groups[_group_of(event)].append(event)
    return groups
