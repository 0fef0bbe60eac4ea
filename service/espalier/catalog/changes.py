"""A change to one item, read strictly where it can still be refused, and leniently from the feed."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

from espalier.catalog.schema import PARENT, Kind, Schema, shown, suggestion
from espalier.catalog.stock import SOLD_OUT_NAMES, in_stock, is_about_stock, says_no
from espalier.catalog.values import SECOND, Value, format_time, from_json, from_text, is_text, json_or_text
from espalier.errors import InvalidInput

MOST_AHEAD = 300 * SECOND
MOST_SID_CODES = 64

_CONTROL_KINDS = {"_delete": Kind.BOOLEAN, "_as_of": Kind.TIME, "_sid_map": Kind.TEXT, PARENT: Kind.TEXT}
_NOT_ATTRIBUTES = {"available", "_sid", *_CONTROL_KINDS}
# If one of these is unreadable, the item must not be served.
_GUARDS = ("available", "_delete", "_as_of", PARENT)


@dataclass(slots=True)
class Change:
    id: str
    fields: dict[str, Value] = field(default_factory=dict)  # `available`, PARENT and attributes, typed.
    delete: bool | None = None  # False asks for a deleted item to be restored.
    as_of: int | None = None
    sid: tuple[int, ...] | None = None
    sid_map: str | None = None
    implied: bool = False  # Whether `available` was not given, and follows from the stock attribute.

    def describes_item(self, schema: Schema) -> bool:
        """Whether it says more than stock, which is all that a warehouse's system knows of an item."""
        return self.sid is not None or any(describes(name, schema) for name in self.fields)


def describes(name: str, schema: Schema) -> bool:
    """Whether a field says what an item is. A stock system may also name a variant's product."""
    return name in schema and not is_about_stock(name, schema.stock)


def parse_change(record: object, schema: Schema, now: int) -> Change:
    """The change that a JSON object, or a row of a file, describes. Any fault refuses it."""
    change, problems = _read(record, schema, now, strict=True)
    if change is None or problems:
        raise InvalidInput(problems[0] if change is None else f"item {shown(change.id)}: {problems[0]}")
    return change


def parse_changes(records: Iterable[object], schema: Schema, now: int) -> list[Change]:
    changes = []
    for position, record in enumerate(records):
        try:
            changes.append(parse_change(record, schema, now))
        except InvalidInput as error:
            raise InvalidInput(f"items[{position}]: {error}") from None
    return changes


def salvage_change(record: object, schema: Schema, logged_at: int) -> tuple[Change | None, list[str]]:
    """What can be used of a logged JSON change, and its problems. With no usable ID, there is no change.

    An unknown attribute is ignored, and an unreadable one becomes null. An unreadable `available`,
    stock, `_parent`, `_delete` or `_as_of` makes the item unavailable.
    """
    return _dated(*_read(record, schema, logged_at), logged_at)


def parse_entry(entry: Mapping[Any, Any], schema: Schema, logged_at: int) -> tuple[Change | None, list[str]]:
    """As `salvage_change`, for a raw entry of bytes or strings, where empty is null and lists are JSON."""
    record = {_text(name): _text(value) for name, value in entry.items()}
    return _dated(*_read(record, schema, logged_at, raw=True), logged_at)


def _text(raw: bytes | str) -> str:
    # Bytes that are not UTF-8 become lone surrogates, which no kind accepts.
    return raw.decode(errors="surrogateescape") if isinstance(raw, bytes) else raw


def _dated(change: Change | None, problems: list[str], logged_at: int) -> tuple[Change | None, list[str]]:
    """No change is later than its entry, or a fast clock would make it beat the changes that follow."""
    if change is not None:
        change.as_of = logged_at if change.as_of is None else min(change.as_of, logged_at)
    return change, problems


def _read(
    record: object, schema: Schema, now: int, *, raw: bool = False, strict: bool = False
) -> tuple[Change | None, list[str]]:
    if not isinstance(record, Mapping):
        return None, [f"a change is an object with an id, not {shown(record)}"]
    if "id" not in record:
        return None, ["a change needs an id"]
    if not is_text(record["id"]) or not record["id"]:
        return None, [f"id: expected text that is not empty, got {shown(record['id'])}"]
    change, suspect = Change(record["id"]), False
    problems: list[str] = []
    for name, value in record.items():
        if strict and problems:
            break
        try:
            if name in _NOT_ATTRIBUTES or name in schema:
                _read_field(change, name, value, schema, now, raw)
                if name == schema.stock and "available" not in record and change.fields[name] is not None:
                    change.fields["available"], change.implied = in_stock(name, change.fields[name]), True
            elif name != "id":  # A suggestion is slow, and a feed may repeat its mistake in every entry.
                hint = suggestion(str(name), [*schema, *_NOT_ATTRIBUTES]) if strict else ""
                problems.append(f"unknown attribute {shown(name)}{hint}")
        except InvalidInput as error:
            problems.append(f"{name}: {error}")
            suspect |= name in _GUARDS or (name == schema.stock and "available" not in record)
            if name in schema:
                change.fields[name] = None
            elif name == "_sid_map":
                change.sid_map = "?"  # No map has this name, so the SID is never taken for another map's.
    if schema.stock and "available" not in record:  # As in a file, any of these can sell an item out.
        suspect |= any(says_no(name, change.fields[name]) for name in change.fields.keys() & SOLD_OUT_NAMES)
    if suspect:
        change.fields["available"], change.implied = False, False
    return change, problems


def _read_field(change: Change, name: str, given: Any, schema: Schema, now: int, raw: bool) -> None:
    if name == "_sid":
        change.sid = _sid((json_or_text(given) if given else None) if raw else given)
        return
    kind = Kind.BOOLEAN if name == "available" else _CONTROL_KINDS.get(name) or schema[name]
    value = from_text(kind, given) if raw else from_json(kind, given)
    if name == "_delete":
        change.delete = cast(bool | None, value)
    elif name == "_sid_map":
        change.sid_map = cast(str | None, value)
    elif name == "_as_of":
        if isinstance(value, int) and value > now + MOST_AHEAD:
            raise InvalidInput(f"{format_time(value)} is more than five minutes ahead")
        change.as_of = cast(int | None, value)
    elif name == PARENT and value in ("", change.id):
        raise InvalidInput(f"expected the ID of another item, or null, got {shown(value)}")
    elif name == "available" and value is None:
        raise InvalidInput("expected true or false, got null")
    else:
        change.fields[name] = value


def _sid(codes: object) -> tuple[int, ...] | None:
    if codes is None:
        return None
    if isinstance(codes, list | tuple) and 0 < len(codes) <= MOST_SID_CODES and all(map(_is_code, codes)):
        return tuple(map(int, codes))
    raise InvalidInput(f"expected a list of codes, such as [12, 0, 7], got {shown(codes)}")


def _is_code(code: Any) -> bool:
    """gRPC's numbers are floats."""
    return type(code) in (int, float) and 0 <= code < 10**9 and code == int(code)
