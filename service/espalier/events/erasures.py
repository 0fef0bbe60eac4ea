"""What is kept of an erased user, so that no event from before the erasure brings them back."""

import hashlib
from contextlib import suppress

import msgspec

from espalier.errors import Damaged
from espalier.events import records
from espalier.events.records import Arrival, Retention

_MOST_TRACES = 4096  # A user who is erased again and again keeps those of the latest histories.


class _Erasure(msgspec.Struct, array_like=True):
    time: int
    traces: list[bytes]  # One for each erased event that had an ID, by which a retry with no time is known.


_DECODER = msgspec.msgpack.Decoder(_Erasure)


def record_of(user: str, history: bytes | None, earlier: bytes | None, now: int) -> bytes:
    """The erasure of `history`, which also covers an `earlier` one. Damage to either does not stop it."""
    erasure, traces = _Erasure(now, []), []
    with suppress(Damaged):
        erasure = erasure if earlier is None else records.decoded(earlier, _DECODER)
    with suppress(Damaged):
        traces = [_trace(user, entry.item, entry.mark) for entry in records.entries_of(history) if entry.mark]
    kept = (erasure.traces + traces)[-max(_MOST_TRACES, len(traces)) :]
    return records.encoded(_Erasure(max(now, erasure.time), kept))


def newer(user: str, arrivals: list[Arrival], record: bytes | None, retention: Retention) -> list[Arrival]:
    """The arrivals that the erasure does not cover."""
    if record is None:
        return arrivals
    erasure = records.decoded(record, _DECODER)
    traces = set(erasure.traces)
    erased = {n for n, (item, _, mark) in enumerate(arrivals) if mark and _trace(user, item, mark) in traces}
    if erased and len(arrivals) > retention.items:
        erased.update(range(max(erased)))  # The first of so many were never kept, and so left no trace.
    return [
        arrival
        for n, arrival in enumerate(arrivals)
        if n not in erased and (arrival.time is None or arrival.time > erasure.time)
    ]


def _trace(user: str, item: str, mark: bytes) -> bytes:
    """Only someone who has the whole event can recognise it."""
    return hashlib.blake2s(msgspec.msgpack.encode((user, item, mark)), digest_size=8).digest()
