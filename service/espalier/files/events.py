"""Event files: who took which item, and when."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from espalier.arrays import Bools
from espalier.catalog.schema import Kind, shown
from espalier.errors import InvalidInput
from espalier.files.cells import as_kind, as_text
from espalier.files.event_amounts import QUANTITY_NAMES, VALUE_NAMES, quantities, values
from espalier.files.event_order import (
    DATE,
    ORDER_NAMES,
    TIME_NAMES,
    runs_newest_first,
    unusual_time_column,
    with_days,
    with_order_times,
)
from espalier.files.event_rows import (
    STATUS,
    TYPE_NAMES,
    event_types,
    is_browsing,
    is_negative,
    names_no_item,
    names_no_user,
    order_numbers,
    with_returns,
    without_void_rows,
)
from espalier.files.ids import as_ids
from espalier.files.layouts import detect
from espalier.files.options import DEFAULTS, FileOptions
from espalier.files.sheet import Role, Sheet, SheetColumn, counted, flags, matches, only_where
from espalier.files.sources import read_sheet
from espalier.files.where import mentions, passing

_USER_NAMES = ("user_id", "user", "customer_id", "customer", "visitor_id", "client_id", "session_id")
_ITEM_NAMES = ("item_id", "item", "product_id", "sku", "product", "stock_code", "asin", "movie_id")


@dataclass(frozen=True)
class EventFile:
    """A file's events of every type, and how it was understood."""

    # `user` and `item`, and then those that the file gives of `time`, `type`, `value`, `quantity` and
    # `order`, the order's number. A guest's order has a null user. Only `item` and `time` are never null.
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


class _Roles(NamedTuple):
    user: Role
    item: Role
    time: Role
    type: Role
    quantity: Role
    value: Role
    order: Role

    @classmethod
    def of(cls, options: FileOptions) -> Self:
        return cls(
            Role("--user-column", options.user_column, _USER_NAMES),
            Role("--item-column", options.item_column, _ITEM_NAMES),
            _optional_role("--time-column", options.time_column, TIME_NAMES),
            _optional_role("--type-column", options.type_column, TYPE_NAMES),
            _optional_role("--quantity-column", options.quantity_column, QUANTITY_NAMES),
            _optional_role("--value-column", options.value_column, VALUE_NAMES),
            _optional_role("--order-column", options.order_column, ORDER_NAMES),
        )


def read_events(path: Path, options: FileOptions = DEFAULTS) -> pa.Table:
    """`user`, `item` and, if the file has them, `time` and `type`. Only a type may be null.

    Of two rows with one time or with none, the earlier event comes first. Returns and guests' orders are
    left out. `read_event_file` keeps them, and gives values, quantities and order numbers too.
    """
    file = read_event_file(path, options, guests=False)
    return file.positive().select([name for name in ("user", "item", "time", "type") if file.chosen[name]])


def read_event_file(
    path: Path, options: FileOptions = DEFAULTS, also: Sequence[str] = (), *, guests: bool = True
) -> EventFile:
    """`also` names further columns to keep in the sheet. Without `guests`, their orders are skipped."""
    roles = _Roles.of(options)
    keys = [
        replace(roles.user, usual=[*roles.user.usual, *detect.USER_NAMES]),
        replace(roles.item, usual=[*roles.item.usual, *detect.ITEM_NAMES]),
    ]
    others = Role("", None, [*detect.EVENT_COLUMNS, *also])
    sheet = read_sheet(path, options, keys, _wanted([*roles, others, DATE, STATUS], roles.time, options))
    if (layout := detect.event_layout(sheet)) != detect.PLAIN:
        if layout != options.layout:
            sheet.notice(f"read as --layout {layout}")
        sheet = detect.EVENT_ROWS[layout](sheet)
    chosen = _choose_columns(sheet)
    known = {chosen["user"]: Kind.TEXT, chosen["item"]: Kind.TEXT}
    if "time" in chosen:
        sheet = with_days(sheet.column(chosen["time"]))
        known[chosen["time"]] = Kind.TIME
    if options.where is not None and len(sheet.rows):
        sheet = sheet.skip(~passing(sheet, options.where, known), "outside --where")
    events, sheet = _events(sheet, chosen, guests)
    if runs_newest_first(events, sheet):
        if "time" not in chosen:
            sheet.notice("read from the last row to the first, since its order numbers fall")
        events, sheet = events[::-1], sheet.take(np.arange(len(events))[::-1])
    if "value" not in events.column_names:
        chosen.pop("value", None)
    negative = is_negative(events["type"]) if "type" in events.column_names else np.zeros(len(events), bool)
    return EventFile(events, negative, layout, sheet, {role: chosen.get(role) for role in _Roles._fields})


def _choose_columns(sheet: Sheet) -> dict[str, str]:
    """By role, the header that has it."""
    roles = _Roles.of(sheet.options)
    user, item = sheet.required(roles.user), sheet.required(roles.item)
    if user.header == item.header:
        raise sheet.error(f"column {shown(user.header)} cannot be both the user and the item")
    _refuse_lists(item)
    time = sheet.optional(roles.time)
    if time is None and sheet.options.time_column is None:
        time = unusual_time_column(sheet, roles.user, roles.item)
    chosen = {"user": user.header, "item": item.header} | ({"time": time.header} if time else {})
    keys = set(chosen.values())
    for name in ("type", "quantity", "value", "order"):
        # These keep their role. With `--user-column order_id`, rows are a history and not one order.
        if (column := sheet.optional(getattr(roles, name))) and column.header not in keys:
            chosen[name] = column.header
    return chosen


def _events(sheet: Sheet, chosen: Mapping[str, str], guests: bool) -> tuple[pa.Table, Sheet]:
    """The events, and the sheet without the rows that are none."""

    def column(role: str) -> SheetColumn | None:
        return sheet.column(chosen[role]) if role in chosen else None

    if type := column("type"):
        sheet = sheet.having({type.header: event_types(type)})
    if order := column("order"):
        sheet = sheet.having({order.header: order_numbers(order)})
    sheet = without_void_rows(sheet, column("quantity"), column("type"))
    user = sheet.column(chosen["user"])
    nobody = names_no_user(user)
    sheet = sheet.having({user.header: only_where(~nobody, user.cells)})
    if guests and (order := column("order")):
        # A guest's order still shows what goes together. Their return shows nothing.
        types = _types(sheet, column("type"), column("quantity"))
        nobody = nobody & (flags(order.cells.is_null()) | is_negative(types))
    sheet = sheet.skip(nobody, "with no user")
    sheet = sheet.skip(names_no_item(sheet.column(chosen["item"])), "with no item")
    columns = {}
    if time := column("time"):
        times = as_kind(time, Kind.TIME)
        sheet, columns["time"] = sheet.skip(flags(times.is_null()), "with no time"), times.drop_null()
    if not len(sheet.rows):
        raise InvalidInput(
            f"{sheet.path} holds no events" + (" that pass --where" if sheet.options.where else "")
        )

    types = _types(sheet, column("type"), column("quantity"))
    if "type" in chosen or types.null_count < len(types):
        columns["type"] = types
    for role, read in {"value": values, "quantity": quantities, "order": as_text}.items():
        if (cells := column(role)) and (found := read(cells)) is not None:
            columns[role] = found
    events = pa.table({role: as_ids(sheet.column(chosen[role])) for role in ("user", "item")} | columns)
    if "time" in chosen and "order" in chosen:
        type = column("type")
        events = with_order_times(events, is_browsing(type) if type else np.zeros(len(events), bool))
    return events, sheet


def _types(sheet: Sheet, type: SheetColumn | None, quantity: SheetColumn | None) -> pa.ChunkedArray:
    types = type.cells if type else pa.chunked_array([pa.nulls(len(sheet.rows), pa.string())])
    return with_returns(types, quantity) if quantity else types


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
