"""The two things that a condition compares: attributes, and values written out or passed as parameters."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lark import Token

from espalier.catalog.filters.grammar import Syntax, column, unquoted
from espalier.catalog.filters.tree import Constant, Moment
from espalier.catalog.schema import VARIANT_ID, Kind, Schema, shown, suggestion
from espalier.catalog.values import DAY, EXPECTED, FIRST_TIME, LAST_TIME, SECOND, from_json, number_from
from espalier.errors import InvalidFilter, InvalidInput

_UNITS = {"s": SECOND, "m": 60 * SECOND, "h": 3600 * SECOND, "d": DAY, "w": 7 * DAY}
_DURATION = re.compile(r"([0-9]+(?:\.[0-9]+)?)([smhdw])")
_NOW = ("now", "today", "current_date", "current_timestamp")
_LONGEST_SHIFT = LAST_TIME - FIRST_TIME


@dataclass(frozen=True, slots=True)
class Attribute:
    name: str
    kind: Kind
    column: int


@dataclass(frozen=True, slots=True)
class Given:
    """A value whose kind is not settled: '2025-03-01' is text or a time, by what it is compared with."""

    value: Any
    column: int
    parameter: str | None = None

    def typed(self, kind: Kind, subject: str) -> Constant | None:
        """This value as a constant of `kind`, or None for null. `subject` is what needs that kind."""
        if self.value is None or (isinstance(self.value, Moment) and kind is Kind.TIME):
            return self.value
        try:
            value: Any = from_json(kind, self.value)
        except InvalidInput as error:
            if kind is Kind.NUMBER and type(self.value) is int:
                raise InvalidFilter(f"{subject}: {error}", self.column) from None
            got = "a time" if isinstance(self.value, Moment) else shown(self.value)
            source = f" from :{self.parameter}" if self.parameter else ""
            raise InvalidFilter(f"{subject} needs {EXPECTED[kind]}, got {got}{source}", self.column) from None
        constant: Constant = Moment(value) if kind is Kind.TIME else value
        return constant


def read_operand(syntax: Syntax, params: Mapping[str, object], schema: Schema) -> Attribute | Given:
    children: list[Any] = syntax.children
    sign, token, *shifts = children
    if sign and token.type != "NUMBER":
        raise InvalidFilter(f"only a number can follow {shown(str(sign))}", column(token))
    if token.type in ("NAME", "QUOTED_NAME"):
        attribute = _attribute(token, schema, shifts)
        if shifts:
            message = "an attribute takes no arithmetic; move the duration across, as in added > now() - 7d"
            raise InvalidFilter(message, column(shifts[0].children[0]))
        return attribute
    given = _given(token, params)
    if sign:
        given = Given(-given.value if sign == "-" else given.value, column(sign))
    for shift in shifts:
        direction, duration = shift.children
        given = _shifted(given, direction, duration, params)
    return given


def _attribute(token: Token, schema: Schema, shifts: list[Any]) -> Attribute:
    name = unquoted(token) if token.type == "QUOTED_NAME" else str(token)
    if name == "id" or name in schema:
        return Attribute(name, schema.get(name, Kind.TEXT), column(token))
    if name == "variant_id":
        return Attribute(VARIANT_ID, Kind.TEXT, column(token))
    if name == "available":
        hint = "; unavailable items are never recommended, so no filter needs it"
    elif name.lower() in _NOW:
        hint = "; the present time is now(), as in now() - 7d"
    elif shifts and shifts[0].children[0].start_pos == token.end_pos:  # An ID such as item-12.
        text = "".join([name, *(part for shift in shifts for part in shift.children)])
        hint = f"; if {shown(text)} is text, put it in single quotes"
    else:
        hint = suggestion(name, ["id", *schema]) or "; if it is text, put it in single quotes"
    raise InvalidFilter(f"unknown attribute {shown(name)}{hint}", column(token))


def _given(token: Token, params: Mapping[str, object]) -> Given:
    at = column(token)
    match token.type:
        case "PARAMETER":
            name = token[1:]
            if name not in params:
                raise InvalidFilter(f"params has no {shown(name)}{suggestion(name, params)}", at)
            return Given(params[name], at, name)
        case "NUMBER":
            try:
                return Given(number_from(token), at)
            except ValueError:
                hint = ": subtract it from a time, as in now() - 7d" if _DURATION.fullmatch(token) else ""
                raise InvalidFilter(f"{shown(str(token))} is not a number{hint}", at) from None
        case "TEXT":
            return Given(unquoted(token), at)
        case "BOOLEAN":
            return Given(token.lower() == "true", at)
        case "NOW":
            return Given(Moment(0, relative=True), at)
    return Given(None, at)


def _shifted(given: Given, direction: Token, duration: Token, params: Mapping[str, object]) -> Given:
    spelled = _given(duration, params).value if duration.type == "PARAMETER" else str(duration)
    if not isinstance(spelled, str) or not (parts := _DURATION.fullmatch(spelled)):
        message = f"expected a duration in s, m, h, d or w, such as 7d, got {shown(spelled)}"
        if type(given.value) in (int, float):
            message = "filters have no arithmetic, and a date goes in quotes, as in '2025-03-01'"
        raise InvalidFilter(message, column(duration))
    start = given.typed(Kind.TIME, "a duration")
    if not isinstance(start, Moment):
        return given
    shift = float(parts[1]) * _UNITS[parts[2]] * (-1 if direction == "-" else 1)
    if abs(start.micros + shift) > _LONGEST_SHIFT:
        raise InvalidFilter("a duration can be at most 10,000 years", column(duration))
    return Given(Moment(start.micros + round(shift), start.relative), given.column)
