"""Callers' events, checked and put in the terms in which they are stored."""

import hashlib
import math
from collections.abc import Iterable
from typing import NamedTuple

from espalier.catalog.changes import MOST_AHEAD
from espalier.catalog.event_types import NEGATIVE_TYPES, RETURN, usual_name
from espalier.catalog.values import format_time
from espalier.engine.times import micros_of
from espalier.errors import InvalidInput
from espalier.events.messages import Event

UNDATED = 0  # The time under which a file's row is pushed if it has none: the start of 1970.


class NewEvent(NamedTuple):
    """An event that has been checked, and not yet stored. Times here are microseconds since 1970."""

    item: str
    time: int | None
    mark: bytes | None  # A digest of its event_id.
    type: str | None  # Under its usual name.
    value: float | None
    quantity: float | None
    page: str | None = None  # Its recommendation_id, which only the log keeps.


def by_user(events: Iterable[Event], now: int) -> dict[str, list[NewEvent]]:
    incoming: dict[str, list[NewEvent]] = {}
    for position, event in enumerate(events):
        try:
            if (time := None if event.time is None else micros_of(event.time)) is not None:
                check_time(time, now)
        except InvalidInput as error:
            raise error.at(f"events[{position}].time") from None
        for name, amount in ("value", event.value), ("quantity", event.quantity):
            if amount is not None and not math.isfinite(amount):
                raise InvalidInput(f"expected a finite number, got {amount}").at(f"events[{position}].{name}")
        type = event.type and usual_name(event.type)
        if (event.quantity or 0) < 0 and type not in NEGATIVE_TYPES:
            type = RETURN
        mark = hashlib.blake2s(event.event_id.encode(), digest_size=8).digest() if event.event_id else None
        new = NewEvent(event.item_id, time, mark, type, event.value, event.quantity, event.recommendation_id)
        incoming.setdefault(event.user_id, []).append(new)
    return incoming


def check_time(time: int, now: int) -> None:
    """An event from the future would pass for the user's latest, whatever they did next."""
    if time > now + MOST_AHEAD:
        raise InvalidInput(
            f"{format_time(time)} is more than five minutes ahead; a time with no zone is read as UTC"
        )
