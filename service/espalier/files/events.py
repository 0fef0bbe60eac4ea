"""Event files: who took which item, and when."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from espalier.arrays import Bools
from espalier.catalog.schema import Kind, shown
from espalier.errors import InvalidInput
from espalier.files.cells import as_kind, as_text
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
    TYPE_NAMES,
    event_types,
    is_negative_type,
    names_no_item,
    names_no_user,
    without_returns,
)
from espalier.files.ids import as_ids
from espalier.files.layouts import detect
from espalier.files.options import DEFAULTS, FileOptions
from espalier.files.sheet import Role, Sheet, SheetColumn, counted, flags, matches
from espalier.files.sources import read_sheet
from espalier.files.where import mentions, passing

_USER_NAMES = ("user_id", "user", "customer_id", "customer", "visitor_id", "client_id", "session_id")
_ITEM_NAMES = ("item_id", "item", "product_id", "sku", "product", "stock_code", "asin", "movie_id")


@dataclass(frozen=True)
class EventFile:
    """A file's events of every type, and how it was understood."""

    events: pa.Table
    negative: Bools  # The events whose type is such as `return`.
    layout: str
    sheet: Sheet  # Its rows are those of `events`.
    chosen: Mapping[str, str | None]  # By role, the header that has it.

    def positive(self) -> pa.Table:
        """The events that say that someone took an item."""
        if not self.negative.any():
            return self.events
        if self.negative.all():
            raise self.sheet.error("it holds no events but returns and cancellations")
        rows = np.sort(self.sheet.rows[self.negative])
        self.sheet.notice(f"skipped {counted(rows, 'of returns or cancellations')}")
        return self.events.filter(~self.negative)


def read_events(path: Path, options: FileOptions = DEFAULTS) -> pa.Table:
    """`user`, `item` and, if the file has them, `time` and `type`. Only a type may be null.

    Of two rows with one time or with none, the earlier event comes first. Returns are left out.
    """
    return read_event_file(path, options).positive()


def read_event_file(path: Path, options: FileOptions = DEFAULTS, also: Sequence[str] = ()) -> EventFile:
    """`also` names further columns to keep in the sheet."""
    user, item, time, quantity, type = roles = _roles(options)
    keys = [
        replace(user, usual=[*user.usual, *detect.USER_NAMES]),
        replace(item, usual=[*item.usual, *detect.ITEM_NAMES]),
    ]
    others = Role("", None, [*detect.EVENT_COLUMNS, *also])
    sheet = read_sheet(path, options, keys, _wanted([*roles, others, DAY, ORDER, STATUS], time, options))
    if (layout := detect.event_layout(sheet)) != detect.PLAIN:
        if layout != options.layout:
            sheet.notice(f"read as --layout {layout}")
        sheet = detect.EVENT_ROWS[layout](sheet)
        options = sheet.options
        user, item, time, quantity, type = _roles(options)
    known = {sheet.required(role).header: Kind.TEXT for role in (user, item)}
    if len(known) == 1:
        raise sheet.error(f"column {shown(*known)} cannot be both the user and the item")
    _refuse_lists(sheet.required(item))
    timing = sheet.optional(time)
    if timing is None and options.time_column is None:
        timing = unusual_time_column(sheet, user, item)
    if timing is not None:
        sheet = with_days(timing)
        known[timing.header] = Kind.TIME
    if options.where is not None and len(sheet.rows):
        sheet = sheet.skip(~passing(sheet, options.where, known), "outside --where")
    if (kind := sheet.optional(type)) is not None and kind.header not in known:
        sheet = sheet.having({kind.header: event_types(kind)})
    else:
        type = Role("", None, ())
    sheet = without_returns(sheet, sheet.optional(quantity), sheet.optional(type))
    sheet = sheet.skip(names_no_user(sheet.required(user)), "with no user")
    sheet = sheet.skip(names_no_item(sheet.required(item)), "with no item")
    times = {}
    if timing is not None:
        values = as_kind(sheet.column(timing.header), Kind.TIME)
        sheet = sheet.skip(flags(values.is_null()), "with no time")
        times["time"] = values.drop_null()
    if not len(sheet.rows):
        raise InvalidInput(f"{path} holds no events" + (" that pass --where" if options.where else ""))
    columns = {"user": as_ids(sheet.required(user)), "item": as_ids(sheet.required(item)), **times}
    negative, kind = np.zeros(len(sheet.rows), np.bool_), sheet.optional(type)
    if kind is not None:
        columns["type"], negative = kind.cells, is_negative_type(kind)
    events = pa.table(columns)
    if runs_newest_first(events, sheet):
        if not times:
            sheet.notice("read from the last row to the first, since its order numbers fall")
        events, negative, sheet = events[::-1], negative[::-1], sheet.take(np.arange(len(events))[::-1])
    chosen = {
        name: role.find(sheet.headers)
        for name, role in {"user": user, "item": item, "type": type, "quantity": quantity}.items()
    }
    return EventFile(events, negative, layout, sheet, chosen | {"time": timing.header if timing else None})


def _roles(options: FileOptions) -> tuple[Role, Role, Role, Role, Role]:
    return (
        Role("--user-column", options.user_column, _USER_NAMES),
        Role("--item-column", options.item_column, _ITEM_NAMES),
        _optional_role("--time-column", options.time_column, TIME_NAMES),
        _optional_role("--quantity-column", options.quantity_column, QUANTITY_NAMES),
        _optional_role("--type-column", options.type_column, TYPE_NAMES),
    )


def _refuse_lists(item: SheetColumn) -> None:
    sample = item.holding(as_text(item.holding(item.cells[:1000])))
    sample.refuse(
        matches(sample.cells, r"(?s)\s*\[\s*[{\"'].*\]\s*"), "is a list; an event needs one item a row"
    )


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
