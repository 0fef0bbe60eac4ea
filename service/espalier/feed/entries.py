"""What feed entries mean. One with an `id` is a change, and the others are named by their one field."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import msgspec

from espalier.catalog.changes import Change, parse_entry, salvage_change
from espalier.catalog.schema import Schema
from espalier.errors import InvalidInput
from espalier.feed.base import Chunk, Entry, Mark, Position
from espalier.feed.cursor import Cursor
from espalier.feed.messages import Rejection

CHANGES_AN_ENTRY = 500  # When many are sent, and need not apply as one.
EPOCH = {"_epoch": ""}  # Marks where a feed begins, or begins again.

MOST_ATTRIBUTES = 1000  # Each is a column in every worker, so one entry could otherwise exhaust them all.

_LAST_MILLIS = 253_402_300_799_000  # The end of the year 9999. A producer may choose any ID.
_QUOTED = 300  # Characters of a rejected entry that the status and the worker's log quote.


def batch(records: Sequence[object]) -> dict[str, str]:
    """Several changes in one entry, so that they are stored and applied all or none."""
    return {"_batch": msgspec.json.encode(records).decode()}


def declared(attributes: Schema, retype: bool) -> dict[str, str]:
    return {"_retype" if retype else "_schema": json.dumps(attributes.to_json())}


def stock_declared(name: str) -> dict[str, str]:
    return {"_stock": name}


def activated(sid_map: str) -> dict[str, str]:
    return {"_activated": sid_map}


def replaced(since: Position) -> dict[str, str]:
    return {"_replaced": str(since)}


def with_attributes(schema: Schema, attributes: Schema, retype: bool) -> Schema:
    if (count := len(schema.keys() | attributes.keys())) > max(MOST_ATTRIBUTES, len(schema)):
        raise InvalidInput(f"that would make {count:,} attributes, and the limit is {MOST_ATTRIBUTES:,}")
    for name, kind in attributes.items():
        if schema.get(name, kind) != kind and not retype:
            raise InvalidInput(f"{name!r} is {schema[name]}; only `feed push --replace` can make it {kind}")
    return schema.extended(attributes)


class Run(NamedTuple):
    """Changes that were appended under one schema and one SID map. Each has its time."""

    schema: Schema
    sid_map: str
    changes: list[Change]


@dataclass(slots=True)
class Update:
    """A chunk of the feed, parsed, so that applying it takes the engine's thread as briefly as can be."""

    chunk: Chunk
    cursor: Cursor  # Where the replica stands once this is applied.
    runs: list[Run]
    rejections: list[Rejection] = field(default_factory=list)
    superseded: int = 0  # Changes that lost to newer ones. Known once the update is applied.
    marks: list[Mark] = field(default_factory=list)  # Of its entries, as the feed holds them.

    def reject(self, position: Position, item_id: str, problem: str) -> None:
        self.rejections.append(Rejection(str(position), item_id[:_QUOTED], problem[:_QUOTED]))


def time_of(position: Position) -> int:
    """When an entry was appended, in microseconds."""
    return 1000 * min(position.millis, _LAST_MILLIS)


def parse_chunk(chunk: Chunk, cursor: Cursor, schema: Schema) -> Update:
    """Read the chunk that follows `cursor`. Nothing that a producer can append makes this fail."""
    update = Update(chunk, cursor.after(chunk), [Run(schema, cursor.sid_map, [])])
    for entry in chunk.entries:
        try:
            _add_entry(update, entry)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            update.reject(entry.position, "", str(error))
    return update


def _add_entry(update: Update, entry: Entry) -> None:
    schema, sid_map, _ = update.runs[-1]
    logged_at = time_of(entry.position)
    name, body = next(iter(entry.fields.items())) if len(entry.fields) == 1 else (b"", b"")
    match name:
        case b"_batch":
            for record in msgspec.json.decode(body, type=list):
                _add_change(update, entry.position, *salvage_change(record, schema, logged_at))
        case b"_schema" | b"_retype":
            attributes = Schema(msgspec.json.decode(body, type=dict[str, str]))
            update.runs.append(Run(with_attributes(schema, attributes, name == b"_retype"), sid_map, []))
        case b"_stock":
            update.runs.append(Run(Schema(schema, body.decode() or None), sid_map, []))
        case b"_activated":
            update.cursor = replace(update.cursor, sid_map=body.decode())
            update.runs.append(Run(schema, update.cursor.sid_map, []))
        case b"_replaced":
            update.cursor = update.cursor.with_gaps_closed(Position.parse(body.decode()))
        case b"_epoch":
            pass
        case _:
            _add_change(update, entry.position, *parse_entry(entry.fields, schema, logged_at))


def _add_change(update: Update, position: Position, change: Change | None, problems: list[str]) -> None:
    if change is not None:
        update.runs[-1].changes.append(change)
    if problems:
        update.reject(position, change.id if change else "", "; ".join(problems))
