"""How many events a user's tokens may send."""

import time
from collections.abc import Callable

from cachetools import TTLCache

from espalier.errors import LimitExceeded, RateLimited
from espalier.events.store import hash_of

MINUTE = 60.0
MOST_USERS = 100_000  # Past so many senders in a minute, the one who was quiet for longest starts afresh.


class Allowances:
    """Each user's bucket holds a minute's events, and refills evenly. It belongs to the event loop."""

    def __init__(self, most_users: int = MOST_USERS, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        # When each bucket will be full again. That is never over a minute off, and a full one needs no entry.
        self._full_at: TTLCache[bytes, float] = TTLCache(most_users, MINUTE, clock)

    def __len__(self) -> int:
        return len(self._full_at)

    def spend(self, user: str, events: int, per_minute: int) -> None:
        """Take all of the `events`, or refuse them and take nothing."""
        limit = f"the limit token_events_per_minute of {per_minute:,}"
        if events > per_minute:
            raise LimitExceeded(f"the length of events is {events:,}, over {limit}")
        now, key = self._clock(), hash_of(user)
        refill = max(self._full_at.get(key, now) - now, 0.0) + MINUTE * events / per_minute
        if refill > MINUTE + 1e-6:  # The sum of many shares is rounded.
            raise RateLimited(f"this user's events are over {limit}")
        self._full_at[key] = now + refill
