"""Times as callers give them, a datetime or Unix seconds, in microseconds since 1970."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

import numpy as np

from espalier.arrays import Ints
from espalier.catalog.values import FIRST_TIME, LAST_TIME, SECOND
from espalier.errors import InvalidInput
from espalier.models.base import NO_TIME

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
# As seconds this is in the year 5138, and as milliseconds in 1973, so no real time is taken for the other.
_MOST_SECONDS = 10**11
_LEAST_SECONDS = FIRST_TIME // SECOND


def micros_of(time: datetime | float) -> int:
    """A datetime with no zone is in UTC."""
    if isinstance(time, datetime):
        micros = (time.replace(tzinfo=time.tzinfo or UTC) - _EPOCH) // _MICROSECOND
        if FIRST_TIME <= micros <= LAST_TIME:
            return micros
    elif _LEAST_SECONDS <= time < _MOST_SECONDS:
        return round(time * SECOND)
    elif _MOST_SECONDS <= time < _MOST_SECONDS * 10**9:
        raise InvalidInput(
            f"{time:.0f} is too large for Unix seconds; if it is milliseconds, divide by 1,000"
        )
    raise InvalidInput("expected an RFC 3339 time or Unix seconds, between the years 1 and 9999")


def micros_of_each(times: Sequence[datetime | float | None], field: str) -> Ints | None:
    """NO_TIME stands for None, unless all are. `field` names a refused time, with `{}` for its place."""
    if not any(times) and times.count(None) == len(times):
        return None
    try:
        # A request may bring thousands. A float of seconds holds each microsecond up to the year 2106.
        seconds = np.array(
            [t.timestamp() if isinstance(t, datetime) and t.tzinfo else t for t in times], float
        )
        if seconds.min() >= 0 and seconds.max() < 2**32:  # None has become NaN, which fails both.
            return np.asarray(np.rint(seconds * SECOND), np.int64)
    except (TypeError, OverflowError):
        pass
    micros = []
    for place, time in enumerate(times):
        try:
            micros.append(NO_TIME if time is None else micros_of(time))
        except InvalidInput as error:
            raise error.at(field.format(place)) from None
    return np.array(micros, np.int64)
