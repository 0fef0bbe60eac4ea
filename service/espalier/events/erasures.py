"""A user's erasure record, which never expires.

After an erasure, it keeps earlier events from bringing the user back. Before one, it lists the visitors that
were merged into the user, since events may still come under their IDs, and the erasure must reach those too.
"""

import hashlib
import secrets
from contextlib import suppress

import msgspec

from espalier.errors import Damaged
from espalier.events import records
from espalier.events.incoming import NewEvent
from espalier.events.retention import Retention

_FORMAT = 1
_MOST_TRACES = 4096  # If a user is erased many times, only the newest traces are kept.
_MOST_VISITORS = 100  # The newest.
_SALT_BYTES = 8


class _Erasure(msgspec.Struct, array_like=True):
    time: int | None = None  # None if the user has never been erased.
    traces: list[bytes] = []  # A hash of each erased event that had an ID, to recognise a retry with no time.
    visitors: bytes = b""  # A salt, and then their IDs as `_masked` gives them.


_DECODER = msgspec.msgpack.Decoder(_Erasure)


def record_of(user: str, history: bytes | None, earlier: bytes | None, now: int) -> bytes:
    """The erasure of `history`, which also covers an `earlier` one. Damage to either does not stop it."""
    erasure, events = _Erasure(), []
    with suppress(Damaged):
        erasure = _decoded(earlier)
    with suppress(Damaged):
        events = records.events_of(history)
    traces = [_trace(user, event.item, event.mark) for event in events if event.mark]
    kept = (erasure.traces + traces)[-max(_MOST_TRACES, len(traces)) :]
    # A sender's clock may run ahead, and a retry of its events must not pass for something new.
    time = max(now, (erasure.time or 0) + 1, *(event.time for event in events))
    return records.encoded(_Erasure(time, kept), _FORMAT)


def time_of(record: bytes | None) -> int | None:
    """The time up to which the user's events are erased, if any are."""
    return _decoded(record).time


def visitors_of(user: str, record: bytes | None) -> list[str]:
    """Oldest first. A damaged record lists none."""
    with suppress(Damaged, ValueError):
        if held := _decoded(record).visitors:
            return msgspec.msgpack.decode(
                _masked(user, held[:_SALT_BYTES], held[_SALT_BYTES:]), type=list[str]
            )
    return []


def with_visitors(user: str, record: bytes | None, visitors: list[str]) -> bytes | None:
    """The record, listing these in place of those that it had."""
    visitors = [each for each in dict.fromkeys(visitors[::-1]) if each != user][:_MOST_VISITORS][::-1]
    if visitors == visitors_of(user, record):
        return record
    erasure, salt = _decoded(record), secrets.token_bytes(_SALT_BYTES)
    erasure.visitors = salt + _masked(user, salt, msgspec.msgpack.encode(visitors))
    return records.encoded(erasure, _FORMAT)


def newer(user: str, incoming: list[NewEvent], record: bytes | None, retention: Retention) -> list[NewEvent]:
    """The incoming events that the erasure does not cover."""
    if (erasure := _decoded(record)).time is None:
        return incoming
    traces = set(erasure.traces)
    erased = {n for n, new in enumerate(incoming) if new.mark and _trace(user, new.item, new.mark) in traces}
    if erased and len(incoming) > retention.fewest:
        # This retries more events than a history holds. Its first ones were dropped, and so have no trace.
        erased.update(range(max(erased)))
    return [
        event
        for n, event in enumerate(incoming)
        if n not in erased and (event.time is None or event.time > erasure.time)
    ]


def _decoded(record: bytes | None) -> _Erasure:
    return _Erasure() if record is None else records.decoded(record, _DECODER, _FORMAT)


def _masked(user: str, salt: bytes, data: bytes) -> bytes:
    """Its own inverse. SQLite leaves stray copies of records, which must show no ID after an erasure."""
    mask = hashlib.shake_256(salt + user.encode()).digest(len(data))
    return (int.from_bytes(data) ^ int.from_bytes(mask)).to_bytes(len(data))


def _trace(user: str, item: str, mark: bytes) -> bytes:
    """A hash that only someone who has the whole event can match."""
    return hashlib.blake2s(msgspec.msgpack.encode((user, item, mark)), digest_size=8).digest()
