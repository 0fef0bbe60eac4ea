"""What tells the order of an event file's rows: a time column of any name, its orders, and its direction."""

import re
import shlex
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from espalier.arrays import Bools
from espalier.catalog.schema import shown
from espalier.catalog.values import SECOND
from espalier.files.cells import MISSING, as_text, is_textual, trimmed
from espalier.files.kinds import TIME_NAME
from espalier.files.sheet import Role, Sheet, SheetColumn, blank, flags, listed, matches, places_in
from espalier.files.times import looks_like_count_of_time, looks_like_time, looks_like_time_of_day

DATE = Role("", None, ("date", "order_date", "invoice_date", "purchase_date", "event_date"))
TIME_NAMES = (
    *("timestamp", "datetime", "time", "event_time", "event_timestamp", "ts", "created_at"),
    *DATE.usual,
)
ORDER_NAMES = (
    *("order_id", "order_number", "order_no", "invoice_no", "invoice_number", "invoice_id", "invoice"),
    *("transaction_id", "basket_id", "receipt_id"),
)

_SAMPLE = 1000  # Cells of a column, from all along it.
_OF_TIME = re.compile(
    r".*(date|time|stamp|epoch|unix|placed|datum|zeit|fecha).*|(.*_)?(t|ts|dt|day|when)(_.*)?"
)
_OF_USER_OR_ITEM = re.compile(r".*(birth|sign_?up|regist|joined|since|release|launch|publish|expir).*|dob")
_OF_CODE = re.compile(r"(.*_)?(id|no|number|code|sku|ean|upc|gtin|phone|session)")
_UNIX_TIME = r"1[2-9]\d{8}(?:\d{3}){0,3}(?:\.\d+)?"
_MOST_BLANK = 0.1  # A column with more blanks tells of something else, such as a cancellation.
_LEAST_FALLING = 0.9  # Of the steps within users' rows, in a file that runs newest first.
_LEAST_ORDER_STEPS = 5  # Order numbers may be random, and fewer steps could all fall by chance.
_LONGEST_PAUSE = 600 * SECOND  # Between two lines of an order. After a longer one, a number was used again.


def unusual_time_column(sheet: Sheet, user: Role, item: Role) -> SheetColumn | None:
    """The column that holds the events' times, told by its cells. Any doubt is for the user to settle."""
    who, what = sheet.required(user), sheet.required(item)
    filled = sheet.keep(~blank(as_text(who)) & ~blank(as_text(what)))  # Not totals, nor a row of units.
    others = (
        filled.column(name) for name in sheet.cells.column_names if name not in (who.header, what.header)
    )
    timely = [column for column in others if _may_be_time(column)]
    if not timely:
        return None
    if len(timely) == 1 and _is_plainly_time(timely[0], filled.required(item)):
        timely[0].notice("taken for the time of each event")
        return sheet.column(timely[0].header)
    raise sheet.error(
        f"the time of each event may be in {listed((shown(column.header) for column in timely), 5)}; pass "
        f"--time-column {shlex.quote(timely[0].header)} or the like, or --time-column '' if the rows run "
        "oldest first"
    )


def with_days(time: SheetColumn) -> Sheet:
    """Tills write the date and the time of day in two columns. Here the time column gets both."""
    sheet, day = time.sheet, time.sheet.optional(DATE)
    if day is None or not looks_like_time_of_day(trimmed(time.holding(time.cells[:100])).cells).any():
        return sheet
    joined = pc.binary_join_element_wise(trimmed(day).cells, pc.fill_null(trimmed(time).cells, ""), " ")
    place = sheet.cells.column_names.index(time.header)
    return replace(sheet, cells=sheet.cells.set_column(place, time.header, joined))


def with_order_times(events: pa.Table, browsing: Bools) -> pa.Table:
    """A till stamps each line as it is rung up. Here the lines of one order all get the time of its first."""
    rows = np.flatnonzero(flags(events["order"].is_valid()) & ~browsing)
    if not len(rows):
        return events
    columns = (events[name].take(rows) for name in ("user", "order", "type") if name in events.column_names)
    keys = np.array([places_in(column, column) for column in columns])
    times = events["time"].cast(pa.int64()).to_numpy().copy()
    by_order = np.lexsort((times[rows], *keys))
    rows = rows[by_order]
    begins = np.append(True, np.diff(keys[:, by_order]).any(0) | (np.diff(times[rows]) > _LONGEST_PAUSE))
    times[rows] = times[rows[begins]][begins.cumsum() - 1]
    return events.set_column(events.column_names.index("time"), "time", pa.array(times, events["time"].type))


def runs_newest_first(events: pa.Table, sheet: Sheet) -> bool:
    """Whether users' rows go back in time or, in a file with no times, down in order number."""
    if "time" in events.column_names:
        moments, least_steps = events["time"].cast(pa.int64()), 1
    elif sheet.options.time_column is None and "order" in events.column_names:
        digits = pc.extract_regex(events["order"], r"^\D*(?P<digits>\d{1,18})$")
        moments, least_steps = pc.struct_field(digits, "digits").cast(pa.int64()), _LEAST_ORDER_STEPS
    else:
        return False
    users = places_in(events["user"], events["user"])
    rows = np.flatnonzero(flags(moments.is_valid()) & (users >= 0))
    rows = rows[np.argsort(users[rows], kind="stable")]
    steps = np.diff(moments.take(rows).to_numpy())[np.diff(users[rows]) == 0]
    return bool((steps < 0).sum() >= max(least_steps, _LEAST_FALLING * np.count_nonzero(steps)))


def _may_be_time(column: SheetColumn) -> bool:
    if _OF_USER_OR_ITEM.fullmatch(column.name) or not len(text := _filled_sample(column)):
        return False
    if _is_named_for_time(column):
        has_year = matches(text, r".*\d.*\D(?:19|20)\d\d(?:\D.*)?|(?:19|20)\d\d[^\d.].*")
        return bool((looks_like_time(text) | looks_like_count_of_time(text) | has_year).mean() > 0.5)
    if _OF_CODE.fullmatch(column.name):
        return False
    return bool((looks_like_time(text) | matches(text, _UNIX_TIME)).mean() > 0.5)


def _is_plainly_time(column: SheetColumn, item: SheetColumn) -> bool:
    text = _filled_sample(column)
    if len(text) < (1 - _MOST_BLANK) * min(len(column.cells), _SAMPLE):
        return False
    if not (_is_named_for_time(column) or looks_like_time(text).any()):
        return False
    pairs = pa.table({"item": as_text(item), "time": as_text(column)})
    items = pc.count_distinct(pairs["item"], "all").as_py()
    one_for_each_item = len(pairs.group_by(["item", "time"]).aggregate([])) == items
    return not (one_for_each_item and 2 * items <= len(pairs))


def _is_named_for_time(column: SheetColumn) -> bool:
    return bool(TIME_NAME.fullmatch(column.name) or _OF_TIME.fullmatch(column.name))


def _filled_sample(column: SheetColumn) -> pa.ChunkedArray:
    cells = column.cells
    if not is_textual(cells):
        return pa.chunked_array([], pa.string())
    rows = np.linspace(0, len(cells) - 1, min(len(cells), _SAMPLE)).astype(np.int64)
    text = trimmed(column.holding(cells.take(rows))).cells.drop_null()
    return text.filter(~matches(text, MISSING))
