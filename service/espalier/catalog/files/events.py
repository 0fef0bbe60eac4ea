"""Event files: who took which item, and when."""

from pathlib import Path

import pyarrow as pa

from espalier.catalog.files.cells import as_kind, as_text
from espalier.catalog.files.options import DEFAULTS, FileOptions
from espalier.catalog.files.sheet import Role, blank, flags
from espalier.catalog.files.sources import read_sheet
from espalier.catalog.files.where import mentions, passing
from espalier.catalog.schema import Kind
from espalier.errors import InvalidInput

_USER_NAMES = ("user_id", "user", "customer_id", "customer", "visitor_id", "client_id", "session_id")
_ITEM_NAMES = ("item_id", "item", "product_id", "sku", "product", "stock_code", "asin")
_TIME_NAMES = (
    *("time", "timestamp", "event_time", "datetime", "date", "ts"),
    *("created_at", "order_date", "invoice_date", "purchase_date", "event_date"),
)


def read_events(path: Path, options: FileOptions = DEFAULTS) -> pa.Table:
    """`user`, `item` and, if the file has one, `time`, in the file's order and with no nulls."""
    user = Role("--user-column", options.user_column, _USER_NAMES)
    item = Role("--item-column", options.item_column, _ITEM_NAMES)
    time = Role("--time-column", options.time_column, _TIME_NAMES)

    def wanted(header: str) -> bool:
        return any(role.find([header]) for role in (user, item, time)) or mentions(options.where, header)

    sheet = read_sheet(path, options, [user, item], wanted)
    known = {sheet.required(role).header: Kind.TEXT for role in (user, item)}
    if (column := sheet.optional(time)) is not None:
        known[column.header] = Kind.TIME
    if options.where is not None:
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
    return pa.table({"user": as_text(sheet.required(user)), "item": as_text(sheet.required(item)), **times})
