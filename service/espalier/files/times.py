"""Dates and times in their usual spellings. A time with no zone is in UTC.

A log has millions of different times but few different days, so each part of a cell is parsed once.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from espalier.arrays import Bools, Floats
from espalier.catalog.schema import Kind
from espalier.catalog.values import DAY, FIRST_TIME, LAST_TIME, SECOND
from espalier.files.sheet import SheetColumn, flags, matches

_EPOCH = date(1970, 1, 1).toordinal()
_SERIAL_EPOCH = 25_569  # 1 January 1970, as spreadsheets count days.
_UNIX_SECONDS = (3e8, 4.2e9)  # From 1979 to 2103. No two units of Unix time overlap in these years.

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_ORDINAL = r"\d\d?(?:st|nd|rd|th|\.)?"
_DATE = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](?:\d{4}|\d\d)"
    rf"|(?:{_ORDINAL}[- /]{_MONTH}|{_MONTH}[- /]{_ORDINAL}),?[- /](?:\d{{4}}|\d\d)"
)
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_CLOCK = r"\d\d?:\d\d(?::\d\d)?"
_ENDING = r"\pZ?(?:[ap]m)? ?(?:z|utc|gmt)?(?:[-+]\d\d(?::?\d\d)?)?"
_TIME_OF_DAY = rf"(?P<clock>{_CLOCK})(?:[.,](?P<fraction>\d+))?(?P<ending>{_ENDING})"
_TIME = rf"{_WEEKDAY}(?P<day>{_DATE})(?:(?:t|,? +| at ){_TIME_OF_DAY})?"

_ADVICE = "pass --date-order day or --date-order month"
_DAY_FORMATS = {
    order: ("%Y %m %d", f"{numbers} %Y", f"{numbers} %y", "%d %b %Y", "%d %b %y", "%b %d %Y", "%b %d %y")
    for order, numbers in (("day", "%d %m"), ("month", "%m %d"))
}


def looks_like_time(text: pa.ChunkedArray) -> Bools:
    return matches(text, _TIME)


def looks_like_time_of_day(text: pa.ChunkedArray) -> Bools:
    return matches(text, _TIME_OF_DAY)


def looks_like_count_of_time(text: pa.ChunkedArray) -> Bools:
    """A Unix time, a spreadsheet's day number or YYYYMMDD, from about 1980 to 2060."""
    return matches(text, r"[345]\d{4}(?:\.\d+)?|(?:19|20)\d{6}|(?:[3-9]|[12]\d)\d{8}(?:\d{3}){0,3}(?:\.\d+)?")


def parse_times(column: SheetColumn) -> pa.ChunkedArray:
    """A column of trimmed text as timestamps."""
    given = flags(column.cells.is_valid())
    if not given.any():
        return column.cells.cast(Kind.TIME.arrow)
    if (matches(column.cells, r"-?\d+(?:\.\d+)?(?:e\+?\d+)?") == given).all():
        return _from_numbers(column)
    for iso in (pa.timestamp("us"), Kind.TIME.arrow):
        with suppress(pa.ArrowInvalid):
            times = column.cells.cast(iso).cast(Kind.TIME.arrow)
            return within_calendar(column, times.cast(pa.int64()))
    return _from_words(column, given)


def within_calendar(column: SheetColumn, micros: pa.ChunkedArray) -> pa.ChunkedArray:
    outside = pc.or_(pc.less(micros, FIRST_TIME), pc.greater(micros, LAST_TIME))
    column.refuse(flags(outside), "is not between the years 1 and 9999")
    return micros.cast(Kind.TIME.arrow)


def _from_words(column: SheetColumn, given: Bools) -> pa.ChunkedArray:
    parts = pc.extract_regex(column.cells, f"(?i)^{_TIME}$")
    column.refuse(given & flags(parts.is_null()), "is not a date or a time, such as 2024-03-25 14:30")
    day, clock, fraction, ending = parts.flatten()
    within_day = _each_distinct(pc.binary_join_element_wise(clock, ending, " "), _parse_clock)
    column.refuse(given & flags(within_day.is_null()), "has no such time of day")
    micros = pc.utf8_slice_codeunits(pc.utf8_rpad(fraction, 6, "0"), 0, 6).cast(pa.int64())
    return within_calendar(column, pc.add(pc.add(_days(column, day, given), within_day), micros))


def _days(column: SheetColumn, text: pa.ChunkedArray, given: Bools) -> pa.ChunkedArray:
    """The start of each day, in the one order of day and month that fits the whole column."""
    order = column.sheet.options.date_order
    if order is None:
        column.refuse(matches(text, r"\d\d-\d\d-\d\d"), f"may start with the year; if it does not, {_ADVICE}")
    if order is None and not matches(text, r"\d\d?[-/]\d\d?[-/]\d+").any():
        order = "day"  # No country puts the month first in 01.02.2024, and the other spellings need no order.
    orders = ("day", "month") if order is None else (order,)
    readings = [_each_distinct(text, partial(_parse_day, _DAY_FORMATS[each])) for each in orders]
    best = min(readings, key=lambda reading: reading.null_count)
    column.refuse(given & flags(best.is_null()), "is not a date, with day and month in the order of the rest")
    if readings[0].null_count == readings[-1].null_count:
        column.refuse(
            flags(pc.not_equal(readings[0], readings[-1])), f"may have the day or the month first; {_ADVICE}"
        )
    return best


def _each_distinct(text: pa.ChunkedArray, parse: Callable[[str], int | None]) -> pa.ChunkedArray:
    distinct = text.unique().drop_null()
    parsed = pa.array([parse(value) for value in distinct.to_pylist()], pa.int64())
    return parsed.take(pc.index_in(text, distinct))


def _parse_day(formats: tuple[str, ...], text: str) -> int | None:
    words = re.findall(r"\d+|[a-z]{3,}", text.lower())
    spaced = " ".join(word if word.isdigit() else word[:3] for word in words)
    for format in formats:
        with suppress(ValueError):
            return (datetime.strptime(spaced, format).toordinal() - _EPOCH) * DAY
    return None


def _parse_clock(text: str) -> int | None:
    """Microseconds from midnight UTC, for a clock and its ending, such as `2:30 pm +01:00`."""
    clock, _, ending = text.lower().partition(" ")
    hour, minute, second = (int(part or 0) for part in [*clock.split(":"), "", ""][:3])
    twelve_hours = "am" in ending or "pm" in ending
    if hour > (12 if twelve_hours else 23) or minute > 59 or second > 60:
        return None
    if twelve_hours:
        hour = hour % 12 + 12 * ("pm" in ending)
    if zone := re.search(r"([-+])(\d\d):?(\d*)", ending):
        hour, minute = hour - int(zone[1] + zone[2]), minute - int(zone[1] + (zone[3] or "0"))
    return (hour * 3600 + minute * 60 + second) * SECOND


def _from_numbers(column: SheetColumn) -> pa.ChunkedArray:
    """Times written as one number. Their size tells the unit."""
    numbers = column.cells.cast(pa.float64())
    low, high = pc.min(numbers).as_py(), pc.max(numbers).as_py()
    for format, least in (("%Y%m%d", 19e6), ("%Y%m%d%H%M%S", 19e12)):
        if least <= low and high < least * 22 / 19:
            times = pc.strptime(column.cells, format, "us", error_is_null=True)
            if times.null_count == numbers.null_count:
                return times.cast(Kind.TIME.arrow)
    if low >= 30_000 and high < 60_000:
        column.notice("read as a spreadsheet's day numbers, in which 45292 is 1 January 2024")
        micros = pc.round(pc.multiply(pc.subtract(numbers, _SERIAL_EPOCH), DAY), -3)
    else:  # Seconds, milliseconds, microseconds or nanoseconds from 1970.
        micros = pc.round(pc.multiply(numbers, SECOND / _ticks_per_second(column, numbers)))
    column.refuse(flags(pc.greater(pc.abs(micros), 2.0**62)), "is not between the years 1 and 9999")
    return within_calendar(column, micros.cast(pa.int64(), safe=False))


def _ticks_per_second(column: SheetColumn, numbers: pa.ChunkedArray) -> Floats:
    """Joined logs may mix units of Unix time. Any other count has one unit, which keeps its order."""
    sizes = np.abs(pc.fill_null(numbers, 0).to_numpy())
    ticks: Floats = 1000.0 ** np.searchsorted([1e11, 1e14, 1e17], sizes)
    unix = (sizes / ticks >= _UNIX_SECONDS[0]) & (sizes / ticks < _UNIX_SECONDS[1])
    other = ~unix & (sizes > 0)
    if not other.any():
        return ticks
    among_dates = unix.any() and looks_like_count_of_time(column.cells.filter(sizes > 0)).all()
    if among_dates or (unix.sum() > other.sum() and (ticks[unix] < ticks.max()).any()):
        column.refuse(other, "is not a Unix time like others in its column; write them all in one unit")
    return np.full_like(ticks, ticks.max())
