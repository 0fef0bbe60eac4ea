"""An event, as callers send it on either transport."""

from datetime import datetime

from espalier.engine.messages import Name, Strict


class Event(Strict):
    user_id: Name
    item_id: Name
    time: datetime | None = None
    event_id: Name | None = None
