"""From a caller's request to the engine's: limits checked, names known, filters parsed."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from espalier.catalog.filters.parser import FilterLimits, parse
from espalier.catalog.filters.tree import Filter
from espalier.catalog.schema import Kind, Schema, shown
from espalier.engine.requests import Boost, Cap, Request, Slot
from espalier.errors import InvalidInput
from espalier.serving import messages
from espalier.serving.calls import View
from espalier.serving.limits import Limits

_filter_limits = cache(FilterLimits)


def check_limits(asked: messages.RecommendRequest, limits: Limits) -> None:
    limits.check("max_k", "k", asked.k)
    limits.check("max_history", "the length of history", len(asked.history))
    if asked.beam:
        limits.check("max_beam", "beam", asked.beam)
    if asked.candidates:
        limits.check("max_candidates", "the length of candidates", len(asked.candidates))
    if asked.exclude:
        limits.check("max_exclude", "the length of exclude", len(asked.exclude))
    if rules := len(asked.boosts) + len(asked.slots) + len(asked.caps):
        limits.check("max_rules", "the number of boosts, slots and caps", rules)
        for slot in asked.slots:
            limits.check("max_k", "the number of a slot's positions", len(slot.positions))


def is_long(asked: messages.RecommendRequest) -> bool:
    """Whether its filters could take more than a few milliseconds to parse."""
    size = len(asked.filter or "")
    for rules in (asked.boosts, asked.slots):
        for rule in rules:
            size += len(rule.filter)
    for value in asked.params.values():
        size += len(value) if isinstance(value, list) else 1
    return size > 1000


def resolve(asked: messages.RecommendRequest, view: View, limits: Limits) -> Request:
    schema, params = view.schema, asked.params
    request = Request(
        history=asked.history,
        k=asked.k,
        filter=None if asked.filter is None else read_filter("filter", asked.filter, params, schema, limits),
        scope=view.scope,
        candidates=asked.candidates,
        exclude=asked.exclude,
        exclude_history=asked.exclude_history,
        beam=asked.beam,
        exact=asked.exact,
    )
    if asked.fields:
        request.fields = [name for name in dict.fromkeys(asked.fields) if _kind("fields", name, schema)]
    if asked.boosts:
        request.boosts = [
            Boost(read_filter(f"boosts[{i}].filter", boost.filter, params, schema, limits), boost.factor)
            for i, boost in enumerate(asked.boosts)
        ]
    if asked.slots:
        request.slots = [
            Slot(read_filter(f"slots[{i}].filter", slot.filter, params, schema, limits), slot.positions)
            for i, slot in enumerate(asked.slots)
        ]
    if asked.caps:
        request.caps = [_cap(f"caps[{i}].attribute", cap, schema) for i, cap in enumerate(asked.caps)]
    return request


def read_filter(field: str, text: str, params: Mapping[str, Any], schema: Schema, limits: Limits) -> Filter:
    try:
        bounds = _filter_limits(limits.max_filter_bytes, limits.max_filter_depth, limits.max_param_bytes)
        return parse(text, params, schema, bounds)
    except InvalidInput as error:
        raise error.at(field) from None


def _kind(field: str, name: str, schema: Schema) -> Kind:
    try:
        return schema.kind(name)
    except InvalidInput as error:
        raise error.at(field) from None


def _cap(field: str, cap: messages.Cap, schema: Schema) -> Cap:
    if _kind(field, cap.attribute, schema) is Kind.LIST:
        raise InvalidInput(f"{shown(cap.attribute)} is a list, and cannot be capped").at(field)
    return Cap(cap.attribute, cap.max)
