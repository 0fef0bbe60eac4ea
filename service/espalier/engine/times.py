"""A time as callers give it, a datetime or Unix seconds, in microseconds since 1970."""

from datetime import datetime

from espalier.catalog.values import FIRST_TIME, SECOND, micros_at
from espalier.errors import InvalidInput

# As seconds this is in the year 5138, and as milliseconds in 1973, so no real time is taken for the other.
_MOST_SECONDS = 10**11
_LEAST_SECONDS = FIRST_TIME // SECOND


def micros_of(time: datetime | float) -> int:
    """A datetime with no zone is in UTC."""
    if isinstance(time, datetime):
        if (micros := micros_at(time)) is not None:
            return micros
    elif _LEAST_SECONDS <= time < _MOST_SECONDS:
        return round(time * SECOND)
    elif _MOST_SECONDS <= time < _MOST_SECONDS * 10**9:
        raise InvalidInput(
            f"{time:.0f} is too large for Unix seconds; if it is milliseconds, divide by 1,000"
        )
    raise InvalidInput("expected an RFC 3339 time or Unix seconds, between the years 1 and 9999")
