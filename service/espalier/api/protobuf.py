"""Protobuf messages to and from plain values, so that gRPC goes through the very checks that JSON does."""

import dataclasses
import struct
from datetime import UTC
from typing import Any

import msgspec
from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet

from espalier.catalog.values import EXACT_BELOW, INEXACT
from espalier.engine.answers import Item, Page
from espalier.errors import InvalidInput

_BESIDE_ITEMS = [field.name for field in dataclasses.fields(Page) if field.name != "items"]
_NUMBERS = struct.Struct("<BdBd")
_ITEM_FRAME = _NUMBERS.size + 6  # With the tags and lengths of `id`, `source` and the empty `fields`.
_ONE_BYTE = 127  # The greatest length that is written as one.


def decode(data: bytes, kind: type[Message]) -> Any:
    try:
        return _plain(kind.FromString(data))
    except DecodeError:
        raise InvalidInput(f"the message is not a {kind.DESCRIPTOR.name}") from None


def encode(answer: object, kind: type[Message]) -> bytes:
    """Protobuf's constructors take nested values, and leave a field that is None unset."""
    items = b""
    if isinstance(answer, Page) and (items := _bare_items(answer.items)):
        answer = {name: getattr(answer, name) for name in _BESIDE_ITEMS}  # Encodings join by concatenation.
    data: bytes = kind(**msgspec.to_builtins(answer, builtin_types=[bytes])).SerializeToString()
    return items + data


def _bare_items(items: list[Item]) -> bytes:
    """A page's `items` in the wire format, in a third of the library's time. Empty unless all are bare.

    A field is a byte with its number and type, and then a double, or a length and so many bytes.
    """
    encoded = []
    for item in items:
        id, source = item.id.encode(), item.source.encode()
        size = len(id) + len(source) + _ITEM_FRAME
        if item.fields or item.variant_id is not None or item.score is None or size > _ONE_BYTE:
            return b""
        numbers = _NUMBERS.pack(0x11, item.score, 0x19, item.boost)
        encoded.append(b"\x0a%c\x0a%c%b%b\x22%c%b\x2a\0" % (size, len(id), id, numbers, len(source), source))
    return b"".join(encoded)


def _plain(message: Any) -> Any:
    if unknown := UnknownFieldSet(message):
        raise InvalidInput(f"{message.DESCRIPTOR.name} has no field number {unknown[0].field_number}")
    match message.DESCRIPTOR.name:
        case "IdList":
            return list(message.ids)
        case "Struct":
            return {name: _plain(value) for name, value in message.fields.items()}
        case "ListValue":
            return [_plain(value) for value in message.values]
        case "Value":
            return _value(message)
        case "Timestamp":
            try:
                return message.ToDatetime(UTC)
            except ValueError as error:
                raise InvalidInput(str(error)) from None
    return {field.name: _field(field, value) for field, value in message.ListFields()}


def _field(field: Any, value: Any) -> Any:
    if field.message_type is None:
        return value[:] if field.is_repeated else value
    if field.message_type.GetOptions().map_entry:
        return dict(value)
    return [_plain(each) for each in value] if field.is_repeated else _plain(value)


def _value(value: Any) -> Any:
    match value.WhichOneof("kind"):
        case None:  # Were this read as null, a mistake could blank an attribute.
            raise InvalidInput("a Value has no kind set; null is `null_value`")
        case "null_value":
            return None
        case "number_value":  # Protobuf has one kind of number, and a SID's codes must be whole.
            number = value.number_value
            if EXACT_BELOW <= abs(number) <= 2**64:  # The sender's library may have rounded a 64-bit ID.
                raise InvalidInput(f"{number:.0f} {INEXACT}")
            return int(number) if number.is_integer() and abs(number) < EXACT_BELOW else number
        case "list_value" | "struct_value" as kind:
            return _plain(getattr(value, kind))
        case kind:
            return getattr(value, kind)
