"""A request for a page, as callers send it on either transport.

The engine only reads one, so the rest of it does not import msgspec, which a bare GPU host lacks.
"""

import sys
from typing import Annotated, TypeAlias

from msgspec import Meta, Struct

Positive: TypeAlias = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Name: TypeAlias = Annotated[str, Meta(min_length=1, max_length=1024)]
Scalar: TypeAlias = str | int | float | bool | None


class Strict(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """A caller's message. A field that we passed over could be a constraint that they rely on."""


class Boost(Strict):
    """Multiply the probability of the items that pass `filter`."""

    filter: str
    factor: Annotated[float, Meta(gt=0, le=sys.float_info.max)]


class Slot(Strict):
    """Keep `positions`, counted from 1, for the best items that pass `filter`."""

    filter: str
    positions: Annotated[list[Positive], Meta(min_length=1)]


class Cap(Strict):
    """Show at most `max` items for each value of `attribute`."""

    attribute: str
    max: Positive


class RecommendRequest(Strict):
    """A history, oldest first, and the constraints on the page that follows it."""

    history: list[str] = []
    user_id: Name | None = None
    k: Positive = 10
    filter: str | None = None
    params: dict[str, Scalar | list[Scalar]] = {}
    candidates: list[str] | None = None
    exclude: list[str] = []
    exclude_history: bool = True
    beam: Positive | None = None
    exact: bool = False
    fields: list[str] = []
    min_feed_position: str | None = None
    timeout_ms: Positive | None = None
    boosts: list[Boost] = []
    slots: list[Slot] = []
    caps: list[Cap] = []


class ExplainRequest(RecommendRequest, kw_only=True):
    """A request, and the item to ask about."""

    item_id: str
