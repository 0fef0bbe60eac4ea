"""Events and users, as callers send and get them on either transport."""

from msgspec import Struct, field

from espalier.engine.messages import EventType, Name, Positive, Strict, Time


class Event(Strict):
    """`time` is RFC 3339 or Unix seconds. `value` is money, and a negative `quantity` makes it a return."""

    user_id: Name
    item_id: Name
    time: Time | None = None
    event_id: Name | None = None
    type: EventType | None = None
    value: float | None = None
    quantity: float | None = None
    recommendation_id: Name | None = None  # That of the page which led to it.


class UserQuery(Strict):
    cursor: str | None = None
    limit: Positive = 1000


class Users(Struct):
    users: list[str]
    next_cursor: str | None = None


class KeptEvent(Struct):
    item_id: str
    time: str | None
    type: str | None
    value: float | None
    quantity: float | None


class History(Struct):
    """Oldest first."""

    events: list[KeptEvent]


class Merge(Strict):
    """Move the events of the visitor `from` to the user `id`."""

    id: Name
    from_: Name = field(name="from")


class EventExport(Strict):
    """`since` is RFC 3339 or Unix seconds."""

    since: Time | None = None
    user: Name | None = None
