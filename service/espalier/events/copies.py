"""Events that format 1 stored without their types, and that a later push brings again."""

from collections import defaultdict
from collections.abc import Iterable

from espalier.catalog.event_types import PURCHASE, RETURN
from espalier.catalog.values import SECOND
from espalier.events.incoming import UNDATED, NewEvent
from espalier.events.records import TYPE_NOT_KEPT, StoredEvent

_LONGEST_ORDER = 3600 * SECOND  # From its first line to its last, at a till that stamps each.


def without_copies(events: list[StoredEvent], incoming: Iterable[NewEvent]) -> list[StoredEvent]:
    """`events`, less one copy for each incoming event that is to take its place.

    A pushed row had another ID in format 1, so its copy is known by its item and its time.
    """
    copies = defaultdict[str, list[StoredEvent]](list)
    for event in events:
        if event.mark and event.type == TYPE_NOT_KEPT:
            copies[event.item].append(event)
    if not copies:
        return events
    settled, gone = {event.mark for event in events if event.type != TYPE_NOT_KEPT}, set[int]()
    for new in incoming:
        if new.mark and new.mark not in settled:
            settled.add(new.mark)
            if alike := [old for old in copies[new.item] if id(old) not in gone and _times_agree(old, new)]:
                gone.add(id(next((old for old in alike if old.mark == new.mark), alike[0])))
    return [event for event in events if id(event) not in gone]


def _times_agree(copy: StoredEvent, new: NewEvent) -> bool:
    """Whether a push in format 1 may have given the row `new` the time that `copy` has."""
    if new.time is None:
        return False
    if new.time == UNDATED and copy.time >= copy.received:  # It was stamped as it arrived.
        return True
    # A line of an order kept its own time, where it now has that of the first line.
    return 0 <= copy.time - new.time <= (_LONGEST_ORDER if new.type in (PURCHASE, RETURN, None) else 0)
