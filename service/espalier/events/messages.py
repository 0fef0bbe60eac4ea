"""An event, as callers send it on either transport."""

from espalier.engine.messages import EventType, Name, Strict, Time


class Event(Strict):
    """`time` is RFC 3339 or Unix seconds. `value` is money, and a negative `quantity` makes it a return."""

    user_id: Name
    item_id: Name
    time: Time | None = None
    event_id: Name | None = None
    type: EventType | None = None
    value: float | None = None
    quantity: float | None = None
