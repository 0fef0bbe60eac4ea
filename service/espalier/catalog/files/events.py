"""Event files: who took which item, and when."""

from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from espalier.catalog.files.cells import as_kind, as_text, trimmed
from espalier.catalog.files.ids import as_ids
from espalier.catalog.files.kinds import TIME_NAME
from espalier.catalog.files.options import DEFAULTS, FileOptions
from espalier.catalog.files.sheet import Column, Role, Sheet, blank, flags, snake_case
from espalier.catalog.files.sources import read_sheet
from espalier.catalog.files.times import looks_like_time_of_day
from espalier.catalog.files.where import mentions, passing
from espalier.catalog.schema import Kind, shown
from espalier.errors import InvalidInput

_USER_NAMES = ("user_id", "user", "customer_id", "customer", "visitor_id", "client_id", "session_id")
_ITEM_NAMES = ("item_id", "item", "product_id", "sku", "product", "stock_code", "asin")
_DAY = Role("", None, ("date", "order_date", "invoice_date", "purchase_date", "event_date"))
_TIME_NAMES = ("timestamp", "datetime", "time", "event_time", "ts", "created_at", *_DAY.usual)


def read_events(path: Path, options: FileOptions = DEFAULTS) -> pa.Table:
    """`user`, `item` and, if the file has one, `time`, in the file's order and with no nulls."""
    user = Role("--user-column", options.user_column, _USER_NAMES)
    item = Role("--item-column", options.item_column, _ITEM_NAMES)
    time = Role("--time-column", options.time_column, _TIME_NAMES)

    def wanted(header: str) -> bool:
        has_role = any(role.find([header]) for role in (user, item, time, _DAY))
        return has_role or mentions(options.where, header)

    sheet = read_sheet(path, options, [user, item], wanted)
    known = {sheet.required(role).header: Kind.TEXT for role in (user, item)}
    if len(known) == 1:
        raise sheet.error(f"column {shown(*known)} cannot be both the user and the item")
    if (column := sheet.optional(time)) is not None:
        sheet = _with_days(column)
        known[column.header] = Kind.TIME
    elif likely := [header for header in sheet.headers if TIME_NAME.fullmatch(snake_case(header))]:
        sheet.notice(f"file order is taken as time order; to use {shown(likely[0])}, pass --time-column")
    if options.where is not None and len(sheet.rows):
        sheet = sheet.skip(~passing(sheet, options.where, known), "outside --where")
    sheet = sheet.skip(blank(as_text(sheet.required(user))), "with no user")
    sheet = sheet.skip(blank(as_text(sheet.required(item))), "with no item")
    times = {}
    if (column := sheet.optional(time)) is not None:
        values = as_kind(column, Kind.TIME)
        sheet = sheet.skip(flags(values.is_null()), "with no time")
        times["time"] = values.drop_null()
    if not len(sheet.rows):
        raise InvalidInput(f"{path} holds no events" + (" that pass --where" if options.where else ""))
    return pa.table({"user": as_ids(sheet.required(user)), "item": as_ids(sheet.required(item)), **times})


def _with_days(time: Column) -> Sheet:
    """Tills write the date and the time of day in two columns. Here the time column gets both."""
    sheet, day = time.sheet, time.sheet.optional(_DAY)
    if day is None or not looks_like_time_of_day(trimmed(time.holding(time.cells[:100])).cells).any():
        return sheet
    joined = pc.binary_join_element_wise(trimmed(day).cells, pc.fill_null(trimmed(time).cells, ""), " ")
    place = sheet.cells.column_names.index(time.header)
    return replace(sheet, cells=sheet.cells.set_column(place, time.header, joined))
