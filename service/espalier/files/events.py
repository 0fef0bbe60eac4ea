"""Event files: who took which item, and when."""

from collections.abc import Callable, Sequence
from pathlib import Path

import pyarrow as pa

from espalier.catalog.schema import Kind, shown
from espalier.errors import InvalidInput
from espalier.files.cells import as_kind
from espalier.files.event_order import (
    DAY,
    ORDER,
    TIME_NAMES,
    runs_newest_first,
    unusual_time_column,
    with_days,
)
from espalier.files.event_rows import (
    QUANTITY_NAMES,
    STATUS,
    TYPE,
    names_no_item,
    names_no_user,
    without_returns,
)
from espalier.files.ids import as_ids
from espalier.files.options import DEFAULTS, FileOptions
from espalier.files.sheet import Role, flags
from espalier.files.sources import read_sheet
from espalier.files.where import mentions, passing

_USER_NAMES = ("user_id", "user", "customer_id", "customer", "visitor_id", "client_id", "session_id")
_ITEM_NAMES = ("item_id", "item", "product_id", "sku", "product", "stock_code", "asin")


def read_events(path: Path, options: FileOptions = DEFAULTS) -> pa.Table:
    """`user`, `item` and, if the file has one, `time`, with no nulls.

    Of two rows with one time or with none, the earlier event comes first.
    """
    user = Role("--user-column", options.user_column, _USER_NAMES)
    item = Role("--item-column", options.item_column, _ITEM_NAMES)
    time = _optional_role("--time-column", options.time_column, TIME_NAMES)
    quantity = _optional_role("--quantity-column", options.quantity_column, QUANTITY_NAMES)
    roles = (user, item, time, quantity, DAY, ORDER, TYPE, STATUS)
    sheet = read_sheet(path, options, [user, item], _wanted(roles, time, options))
    known = {sheet.required(role).header: Kind.TEXT for role in (user, item)}
    if len(known) == 1:
        raise sheet.error(f"column {shown(*known)} cannot be both the user and the item")
    timing = sheet.optional(time)
    if timing is None and options.time_column is None:
        timing = unusual_time_column(sheet, user, item)
    if timing is not None:
        sheet = with_days(timing)
        known[timing.header] = Kind.TIME
    if options.where is not None and len(sheet.rows):
        sheet = sheet.skip(~passing(sheet, options.where, known), "outside --where")
    sheet = without_returns(sheet, sheet.optional(quantity))
    sheet = sheet.skip(names_no_user(sheet.required(user)), "with no user")
    sheet = sheet.skip(names_no_item(sheet.required(item)), "with no item")
    times = {}
    if timing is not None:
        values = as_kind(sheet.column(timing.header), Kind.TIME)
        sheet = sheet.skip(flags(values.is_null()), "with no time")
        times["time"] = values.drop_null()
    if not len(sheet.rows):
        raise InvalidInput(f"{path} holds no events" + (" that pass --where" if options.where else ""))
    events = pa.table({"user": as_ids(sheet.required(user)), "item": as_ids(sheet.required(item)), **times})
    if not runs_newest_first(events, sheet):
        return events
    if not times:
        sheet.notice("read from the last row to the first, since its order numbers fall")
    return events[::-1]


def _optional_role(flag: str, given: str | None, usual: Sequence[str]) -> Role:
    """An empty flag says that no column has this role."""
    return Role(flag, given or None, usual if given is None else ())


def _wanted(roles: Sequence[Role], time: Role, options: FileOptions) -> Callable[[str], bool]:
    """Which columns to read. Until a header names the time column, any column may turn out to be it."""
    settled = options.time_column is not None

    def wanted(header: str) -> bool:
        nonlocal settled
        settled = settled or time.find([header]) is not None
        return not settled or any(role.find([header]) for role in roles) or mentions(options.where, header)

    return wanted
