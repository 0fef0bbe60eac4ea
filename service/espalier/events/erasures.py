"""What is kept of an erased user, so that no event from before the erasure brings them back."""

import hashlib
from contextlib import suppress

import msgspec

from espalier.errors import Damaged
from espalier.events import records
from espalier.events.incoming import NewEvent
from espalier.events.retention import Retention

_FORMAT = 1
_MOST_TRACES = 4096  # If a user is erased many times, only the newest traces are kept.


class _Erasure(msgspec.Struct, array_like=True):
    time: int
    traces: list[bytes]  # A hash of each erased event that had an ID, to recognise a retry with no time.


_DECODER = msgspec.msgpack.Decoder(_Erasure)


def record_of(user: str, history: bytes | None, earlier: bytes | None, now: int) -> bytes:
    """The erasure of `history`, which also covers an `earlier` one. Damage to either does not stop it."""
    erasure, events = _Erasure(now, []), []
    with suppress(Damaged):
        erasure = erasure if earlier is None else records.decoded(earlier, _DECODER, _FORMAT)
    with suppress(Damaged):
        events = records.events_of(history)
    traces = [_trace(user, event.item, event.mark) for event in events if event.mark]
    kept = (erasure.traces + traces)[-max(_MOST_TRACES, len(traces)) :]
    # A sender's clock may run ahead, and a retry of its events must not pass for something new.
    return records.encoded(_Erasure(max(now, erasure.time, *(event.time for event in events)), kept), _FORMAT)


def time_of(record: bytes | None) -> int | None:
    """The time up to which the user's events are erased, if any are."""
    return None if record is None else records.decoded(record, _DECODER, _FORMAT).time


def newer(user: str, incoming: list[NewEvent], record: bytes | None, retention: Retention) -> list[NewEvent]:
    """The incoming events that the erasure does not cover."""
    if record is None:
        return incoming
    erasure = records.decoded(record, _DECODER, _FORMAT)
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


def _trace(user: str, item: str, mark: bytes) -> bytes:
    """A hash that only someone who has the whole event can match."""
    return hashlib.blake2s(msgspec.msgpack.encode((user, item, mark)), digest_size=8).digest()
