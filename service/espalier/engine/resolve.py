"""From a caller's message to a request: its names checked against the schema, and its filters parsed."""

from collections.abc import Mapping
from typing import Any

from espalier.catalog.event_types import NEGATIVE_TYPES, usual_name
from espalier.catalog.filters.parser import DEFAULT_LIMITS, FilterLimits, parse
from espalier.catalog.filters.tree import Filter
from espalier.catalog.schema import Kind, Schema, shown
from espalier.engine.messages import RecommendRequest
from espalier.engine.request import Request
from espalier.errors import InvalidInput


def resolve(
    asked: RecommendRequest,
    schema: Schema,
    key_filter: Filter | None = None,
    limits: FilterLimits = DEFAULT_LIMITS,
) -> Request:
    if asked.events and asked.history:
        raise InvalidInput("it takes the place of `history`, so send only one of them").at("events")
    if asked.goal and usual_name(asked.goal) in NEGATIVE_TYPES:
        raise InvalidInput(f"{shown(asked.goal)} is a negative type, which no model predicts").at("goal")
    request, given = Request(asked, key_filter=key_filter, schema=schema), (asked.params, schema, limits)
    if asked.filter is not None:
        request.filter = read_filter("filter", asked.filter, *given)
    for name in asked.fields:
        _kind("fields", name, schema)
    request.boost_filters = [
        read_filter(f"boosts[{i}].filter", boost.filter, *given) for i, boost in enumerate(asked.boosts)
    ]
    request.slot_filters = [
        read_filter(f"slots[{i}].filter", slot.filter, *given) for i, slot in enumerate(asked.slots)
    ]
    for i, cap in enumerate(asked.caps):
        if _kind(field := f"caps[{i}].attribute", cap.attribute, schema) is Kind.LIST:
            raise InvalidInput(f"{shown(cap.attribute)} is a list, and cannot be capped").at(field)
    return request


def read_filter(
    field: str, text: str, params: Mapping[str, Any], schema: Schema, limits: FilterLimits
) -> Filter:
    try:
        return parse(text, params, schema, limits)
    except InvalidInput as error:
        raise error.at(field) from None


def _kind(field: str, name: str, schema: Schema) -> Kind:
    try:
        return schema.kind(name)
    except InvalidInput as error:
        raise error.at(field) from None
