"""One user's history as it is stored, and the rules by which events enter and leave it."""

import hashlib
from bisect import insort
from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple, TypeVar

import msgspec

from espalier.catalog.changes import MOST_AHEAD
from espalier.catalog.schema import Kind
from espalier.catalog.values import SECOND, format_time, from_json
from espalier.errors import Damaged, InvalidInput
from espalier.events.messages import Event

FORMAT = b"\x01"  # A record is this byte, then MessagePack. A history is a list of events, oldest first.

T = TypeVar("T")


class Retention(NamedTuple):
    """A user's newest `items` events are kept, each for `seconds` from when it was received."""

    items: int
    seconds: float


class NewEvent(NamedTuple):
    """An event that has been checked, and not yet stored. Times here are microseconds since 1970."""

    item: str
    time: int | None
    mark: bytes | None  # A digest of its event_id.


class StoredEvent(msgspec.Struct, array_like=True, gc=False):
    item: str
    time: int
    mark: bytes | None
    received: int


_DECODER = msgspec.msgpack.Decoder(list[StoredEvent])


def by_user(events: Iterable[Event], now: int) -> dict[str, list[NewEvent]]:
    incoming: dict[str, list[NewEvent]] = {}
    for position, event in enumerate(events):
        try:
            time = from_json(Kind.TIME, event.time)
            assert time is None or isinstance(time, int)
            check_time(time or 0, now)
        except InvalidInput as error:
            raise error.at(f"events[{position}].time") from None
        mark = hashlib.blake2s(event.event_id.encode(), digest_size=8).digest() if event.event_id else None
        incoming.setdefault(event.user_id, []).append(NewEvent(event.item_id, time, mark))
    return incoming


def check_time(time: int, now: int) -> None:
    """An event from the future would pass for the user's latest, whatever they did next."""
    if time > now + MOST_AHEAD:
        raise InvalidInput(
            f"{format_time(time)} is more than five minutes ahead; a time with no zone is read as UTC"
        )


def items_of(record: bytes | None, retention: Retention, now: int) -> list[str]:
    return [event.item for event in _kept(record, retention, now)]


def extended(record: bytes | None, incoming: Iterable[NewEvent], retention: Retention, now: int) -> bytes:
    """The record with the `incoming` events added.

    The history is cut to length after each event, not once at the end. So it makes no difference how
    events are divided into calls, and a replay of more events than are kept ends in the same history.
    """
    kept = _kept(record, retention, now)
    marks = {event.mark for event in kept}
    for item, time, mark in incoming:
        if mark is not None and mark in marks:
            continue
        if time is None:  # It comes last, even if another worker's clock runs ahead of this one's.
            time = max(now, kept[-1].time) if kept else now
        insort(kept, StoredEvent(item, time, mark, now), key=attrgetter("time"))
        marks.add(mark)
        if len(kept) > retention.items:
            marks.discard(kept.pop(0).mark)
    return encoded(kept)


def events_of(record: bytes | None) -> list[StoredEvent]:
    return [] if record is None else decoded(record, _DECODER)


def encoded(value: object) -> bytes:
    return FORMAT + msgspec.msgpack.encode(value)


def decoded(record: bytes, decoder: "msgspec.msgpack.Decoder[T]") -> T:
    if not record.startswith(FORMAT):
        raise Damaged("a stored history has a format that this release does not read")
    try:
        return decoder.decode(record[1:])
    except ValueError as error:
        raise Damaged(f"a stored history is damaged, and erasing its user clears it: {error}") from None


def _kept(record: bytes | None, retention: Retention, now: int) -> list[StoredEvent]:
    oldest = now - retention.seconds * SECOND
    return [event for event in events_of(record) if event.received > oldest][-retention.items :]
