"""Protobuf messages to and from plain values, so that gRPC goes through the very checks that JSON does."""

from datetime import UTC
from typing import Any

import msgspec
from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet

from espalier.catalog.values import EXACT_BELOW, INEXACT
from espalier.errors import InvalidInput


def decode(data: bytes, kind: type[Message]) -> Any:
    try:
        return _plain(kind.FromString(data))
    except DecodeError:
        raise InvalidInput(f"the message is not a {kind.DESCRIPTOR.name}") from None


def encode(answer: object, kind: type[Message]) -> bytes:
    """Protobuf's constructors take nested values, and leave a field that is None unset."""
    data: bytes = kind(**msgspec.to_builtins(answer, builtin_types=[bytes])).SerializeToString()
    return data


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
