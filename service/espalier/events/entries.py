"""The bodies of staged entries. They are lines of JSON, which DuckDB reads with no work in Python."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from espalier.catalog.event_types import PURCHASE, RETURN
from espalier.errors import Damaged
from espalier.events.incoming import NewEvent
from espalier.events.moves import Move, key_of
from espalier.events.stage import EVENTS, MOVE, Entry

_PAGES_A_LINE = 500

_ENCODER = msgspec.json.Encoder()


class ShownPage(NamedTuple):
    recommendation_id: str
    time: int  # Microseconds since 1970.
    user_id: str | None
    placement: str | None
    shelf: str
    items: list[str]  # Product IDs, in order.
    variants: list[str]  # The variant IDs that the page offered, if any.
    experiment: str | None
    arm: str | None
    model: str


class _Event(msgspec.Struct, omit_defaults=True, gc=False):
    user_id: str
    user_key: int
    item_id: str
    received: int
    time: int | None = None
    type: str | None = None
    value: float | None = None
    quantity: float | None = None
    recommendation_id: str | None = None
    event_key: int | None = None


def events_body(user: str, incoming: Sequence[NewEvent], now: int) -> bytes:
    """A line for each event.

    Each is received a microsecond after the one before, so that the log keeps their sequence. As in a
    history, a run of purchases with no time is one order, and shares the time of its first.
    """
    lines, user_key, name = [], key_of(user), user.encode()
    order_time = None
    for received, new in enumerate(incoming, now):
        in_order = new.time is None and new.type == PURCHASE
        if new.type != RETURN:
            order_time = (order_time or received) if in_order else None
        time, key = order_time if in_order else new.time, _event_key(name, new.mark) if new.mark else None
        amounts = new.value, new.quantity
        lines.append(_Event(user, user_key, new.item, received, time, new.type, *amounts, new.page, key))
    return _ENCODER.encode_lines(lines)


def pages_body(pages: Sequence[ShownPage]) -> bytes:
    """A line holds many pages, as a list for each column."""
    return _ENCODER.encode_lines(
        dict(zip(ShownPage._fields, zip(*pages[start : start + _PAGES_A_LINE], strict=True), strict=True))
        for start in range(0, len(pages), _PAGES_A_LINE)
    )


def move_body(move: Move) -> bytes:
    return _ENCODER.encode(move)


def move_of(body: bytes) -> Move:
    try:
        return msgspec.json.decode(body, type=Move)
    except ValueError as error:
        raise Damaged(f"an entry of the event log is damaged: {error}") from None


def numbered(body: bytes, moves: int) -> bytes:
    """The lines of events or pages, each with the number of `moves` that came before it."""
    start = b'{"moves":%d,' % moves
    return start + body[1:].replace(b"\n{", b"\n" + start) if body else b""


def mentions(user: str) -> tuple[bytes, bytes]:
    """Every entry that holds the user's ID, or moves their events, contains one of these."""
    return _ENCODER.encode(user), b"%d" % key_of(user)


def without_id(user: str, entries: Sequence[Entry]) -> Iterator[Entry]:
    """The entries that mention a user who is being erased, with that ID taken out.

    A merge may have given some of the user's rows to another, so they stay under the key alone, and the moves
    decide what becomes of each. Only a staged merge can cover staged events, so with none those go now.
    """
    key = key_of(user)
    moves = {entry.position: move_of(entry.body) for entry in entries if entry.kind == MOVE}
    merged = any(move.user_key == key and move.to_key is not None for move in moves.values())
    for entry in entries:
        if move := moves.get(entry.position):
            if move.to_id == user:
                yield entry._replace(body=move_body(msgspec.structs.replace(move, to_id=None)))
            continue
        lines = msgspec.json.Decoder().decode_lines(entry.body)
        if entry.kind == EVENTS:
            nameless = [line | {"user_id": None} if line["user_id"] == user else line for line in lines]
            lines = [line for line in nameless if merged or line["user_key"] != key]
        else:
            lines = [_pages_without_id(user, line) for line in lines]
        yield entry._replace(body=_ENCODER.encode_lines(lines))


def _pages_without_id(user: str, columns: dict[str, list[Any]]) -> dict[str, list[Any]]:
    columns.setdefault("user_key", [None] * len(columns["user_id"]))
    for row in [row for row, id in enumerate(columns["user_id"]) if id == user]:
        columns["user_id"][row], columns["user_key"][row] = None, key_of(user)
    return columns


def _event_key(user: bytes, mark: bytes) -> int:
    """What a retry has in common with the first attempt. A merge does not change it."""
    return int.from_bytes(hashlib.blake2s(mark + user, digest_size=8).digest(), "little", signed=True)
