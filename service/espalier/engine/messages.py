"""A request for a page, as callers send it on either transport.

The engine only reads one, so the rest of it does not import msgspec, which a bare GPU host lacks.
"""

import sys
from datetime import datetime
from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct

from espalier.catalog.event_types import LONGEST_TYPE

Positive: TypeAlias = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Name: TypeAlias = Annotated[str, Meta(min_length=1, max_length=1024)]
Label: TypeAlias = Annotated[str, Meta(min_length=1, max_length=64)]
Shelf: TypeAlias = Literal["for_you", "similar", "together", "trending", "again"]
Scalar: TypeAlias = str | int | float | bool | None
EventType: TypeAlias = Annotated[str, Meta(min_length=1, max_length=LONGEST_TYPE)]
Time: TypeAlias = datetime | float  # RFC 3339, or Unix seconds.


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


class PastEvent(Strict, gc=False):
    """An event in a request. `time` is RFC 3339 or Unix seconds, and events with one time are one order."""

    item_id: str
    type: EventType | None = None
    time: Time | None = None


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
    events: list[PastEvent] = []
    exclude_types: list[EventType] = []
    goal: EventType | None = None
    at: Time | None = None
    placement: Label | None = None
    shelf: Shelf | None = None
    anchors: list[str] = []
    query: str | None = None


class ExplainRequest(RecommendRequest, kw_only=True):
    """A request, and the item to ask about."""

    item_id: str
