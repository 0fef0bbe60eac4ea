"""One user's history as it is stored: the record's format, and what a request reads of it."""

from collections.abc import Sequence
from itertools import pairwise, repeat
from typing import Any, TypeVar

import msgspec
import numpy as np

from espalier.engine.timeline import Timeline
from espalier.errors import Damaged

FORMAT = 2  # A record is its format as one byte, then MessagePack. Its events run oldest first.

# Format 1 kept no types, so these events may well have had one. No caller's type is empty.
TYPE_NOT_KEPT = ""

_TIME = np.dtype("<i8")

T = TypeVar("T")


class StoredEvent(msgspec.Struct, array_like=True, gc=False):
    """Times are microseconds since 1970. Format 1 is a list of these, each of which ends at `received`."""

    item: str
    time: int
    mark: bytes | None
    received: int
    type: str | None = TYPE_NOT_KEPT
    value: float | None = None
    quantity: float | None = None


class _Front(msgspec.Struct, array_like=True, gc=False):
    """Format 2 is in columns, of which a request decodes only these. One that no event fills is empty."""

    budgets: tuple[int, int]  # Those that the history was cut to.
    first_received: int
    items: list[str]
    times: bytes  # Little-endian int64, as `received` is.
    types: list[str | None]


class _Columns(_Front, array_like=True, gc=False):
    marks: list[bytes | None]
    received: bytes
    values: list[float | None]
    quantities: list[float | None]


_FORMAT_1 = msgspec.msgpack.Decoder(list[StoredEvent])
_FRONT = msgspec.msgpack.Decoder(_Front)
_COLUMNS = msgspec.msgpack.Decoder(_Columns)


def record_of(events: Sequence[StoredEvent], budgets: tuple[int, int]) -> bytes:
    received = [event.received for event in events]
    columns = _Columns(
        budgets,
        min(received, default=0),
        [event.item for event in events],
        np.array([event.time for event in events], _TIME).tobytes(),
        _unless_unfilled([event.type for event in events]),
        _unless_unfilled([event.mark for event in events]),
        np.array(received, _TIME).tobytes(),
        _unless_unfilled([event.value for event in events]),
        _unless_unfilled([event.quantity for event in events]),
    )
    return encoded(columns, FORMAT)


def events_of(record: bytes | None) -> list[StoredEvent]:
    if record is None:
        return []
    if record.startswith(b"\x01"):
        return _with_stamps_parted(decoded(record, _FORMAT_1, 1))
    c = decoded(record, _COLUMNS, FORMAT)
    _check_lengths(c.items, [c.times, c.received], [c.marks, c.types, c.values, c.quantities])
    times, received = (np.frombuffer(column, _TIME).tolist() for column in (c.times, c.received))
    rest: list[Any] = [column or repeat(None) for column in (c.types, c.values, c.quantities)]
    return list(map(StoredEvent, c.items, times, c.marks or repeat(None), received, *rest))


def whole_timeline(record: bytes, budgets: tuple[int, int], oldest: float) -> Timeline | None:
    """All the record's events, if it shows that they are within `budgets` and received after `oldest`."""
    if record.startswith(b"\x01"):
        return None
    front = decoded(record, _FRONT, FORMAT)
    if front.budgets != budgets or front.first_received <= oldest:
        return None
    _check_lengths(front.items, [front.times], [front.types])
    return Timeline(front.items, _named(front.types), np.frombuffer(front.times, _TIME))


def timeline_of(events: Sequence[StoredEvent]) -> Timeline:
    return Timeline(
        [event.item for event in events],
        _named([event.type for event in events]),
        np.array([event.time for event in events], np.int64),
    )


def encoded(value: object, format: int) -> bytes:
    return bytes([format]) + msgspec.msgpack.encode(value)


def decoded(record: bytes, decoder: "msgspec.msgpack.Decoder[T]", format: int) -> T:
    if not record or record[0] != format:
        raise Damaged("a stored history has a format that this release does not read")
    try:
        return decoder.decode(record[1:])
    except ValueError as error:
        raise _damaged(error) from None


def _damaged(cause: object) -> Damaged:
    return Damaged(f"a stored history is damaged, and erasing its user clears it: {cause}")


def _check_lengths(items: list[str], times: list[bytes], others: list[list[Any]]) -> None:
    if set(map(len, times)) != {len(items) * _TIME.itemsize} or set(map(len, others)) - {0, len(items)}:
        raise _damaged("its columns differ in length")


def _unless_unfilled(column: list[T | None]) -> list[T | None]:
    return [] if column and column[0] is None and column.count(None) == len(column) else column


def _named(types: list[str | None]) -> list[str | None] | None:
    """The types as a timeline has them."""
    if not any(types):
        return None
    return types if all(types) else [type or None for type in types]


def _with_stamps_parted(events: list[StoredEvent]) -> list[StoredEvent]:
    """Format 1 gave one stamp to all the untimed events of a call, which a model would take for one order."""
    for before, event in pairwise(events):
        event.time = max(event.time, before.time + (event.time == event.received))
    return events
