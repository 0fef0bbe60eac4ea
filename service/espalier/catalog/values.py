"""One attribute value, from the JSON or text that a user wrote. Times are microseconds since 1970."""

import json
import math
import re
import time
from datetime import UTC, datetime, timedelta
from typing import TypeAlias

from espalier.catalog.schema import Kind, shown
from espalier.errors import InvalidInput

Value: TypeAlias = float | int | str | bool | tuple[str, ...] | None

SECOND = 1_000_000
DAY = 86_400 * SECOND
FIRST_TIME, LAST_TIME = -719_162 * DAY, 2_932_897 * DAY - 1  # The years 1 to 9999.
EXACT_BELOW = 2.0**53  # A number holds every whole number below this, and only some above.

EXPECTED = {
    Kind.NUMBER: "a finite number",
    Kind.TEXT: "text",
    Kind.BOOLEAN: "true or false",
    Kind.TIME: "an ISO 8601 date or time, such as '2025-03-01' or '2025-03-01T09:30:00Z'",
    Kind.LIST: "a list of text",
}
INEXACT = "has more digits than a number holds exactly; make the attribute text, and quote its values"

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_WHOLE = re.compile(r"[+-]?\d{1,400}", re.ASCII)
_SURROGATE = re.compile("[\ud800-\udfff]")
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def now_micros() -> int:
    return time.time_ns() // 1000


def datetime_of(micros: int) -> datetime:
    return _EPOCH + micros * _MICROSECOND


def format_time(micros: int) -> str:
    return datetime_of(micros).isoformat().replace("+00:00", "Z")


def is_text(value: object) -> bool:
    """Whether `value` is a string that UTF-8 can hold. JSON escapes can spell one that it cannot."""
    return isinstance(value, str) and (value.isascii() or not _SURROGATE.search(value))


def from_json(kind: Kind, value: object) -> Value:
    """`value` as an attribute of `kind` holds it. Nothing is coerced: "9.5" is not a number."""
    if value is None:
        return None
    if (typed := _typed(kind, value)) is None:
        raise InvalidInput(f"expected {EXPECTED[kind]}, got {shown(value)}")
    if isinstance(value, int) and typed != value:
        raise InvalidInput(f"{shown(value)} {INEXACT}")
    return typed


def number_from(text: str) -> float:
    """The number that `text` spells. A whole one stays whole, so that `from_json` sees any rounding."""
    return int(text) if _WHOLE.fullmatch(text) else float(text)


def from_text(kind: Kind, text: str) -> Value:
    """The value that a field of a raw feed entry spells. Empty is null, and a list is JSON."""
    bare = text if kind is Kind.TEXT else text.strip()
    if not bare:
        return None
    value: object = bare
    if kind is Kind.NUMBER and _NUMBER.fullmatch(bare):
        value = number_from(bare)
    elif kind is Kind.BOOLEAN:
        value = _BOOLEANS.get(bare.lower(), bare)
    elif kind is Kind.LIST:
        value = json_or_text(bare)
    return from_json(kind, value)


def json_or_text(text: str) -> object:
    """What `text` means as JSON or, for the caller's type check to refuse, the text itself."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _typed(kind: Kind, value: object) -> Value:
    match value:
        case bool():
            return value if kind is Kind.BOOLEAN else None
        case int() | float() if kind is Kind.NUMBER:
            return _finite(value)
        case str() if kind is Kind.TEXT:
            return value if is_text(value) else None
        case str() | datetime() if kind is Kind.TIME:
            return _micros(value)
        case list() | tuple() if kind is Kind.LIST:
            return tuple(value) if all(map(is_text, value)) else None
    return None


def _finite(number: float) -> float | None:
    try:
        return float(number) if math.isfinite(number) else None
    except OverflowError:
        return None


def _micros(value: str | datetime) -> int | None:
    if isinstance(value, str):
        if "-" not in value[:5]:  # Python reads some epoch numbers, such as 1701010100000, as compact dates.
            return None
        try:
            value = datetime.fromisoformat(value)
        except ValueError:
            return None
    return micros_at(value)


def micros_at(time: datetime) -> int | None:
    """Since 1970, or None outside the years 1 to 9999. A datetime with no zone is in UTC."""
    micros = (time.replace(tzinfo=time.tzinfo or UTC) - _EPOCH) // _MICROSECOND
    return micros if FIRST_TIME <= micros <= LAST_TIME else None
