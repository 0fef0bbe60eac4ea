"""Google Analytics 4's export to BigQuery: an event a row with its `items` nested, or an item a row."""

import json
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from espalier.errors import InvalidInput
from espalier.files.cells import as_text
from espalier.files.event_rows import names_no_user
from espalier.files.layouts.product_export import text_of
from espalier.files.sheet import Role, Sheet, SheetColumn, flags, matches, only_where, places_in, taken
from espalier.files.sources import as_cell
from espalier.files.where import mentions

USER_NAMES, ITEM_NAMES = ("user_pseudo_id",), ("item_id", "items.item_id", "items")
_ORDER_NAMES = ("transaction_id", "ecommerce.transaction_id")
COLUMNS = (*USER_NAMES, *ITEM_NAMES, *_ORDER_NAMES, "ecommerce", "user_id", "event_name", "event_timestamp")

_OF_ITEM = ("item_id", "item_name", "price", "quantity", "item_revenue")


def recognises(sheet: Sheet) -> bool:
    marks = (("event_name",), ("user_pseudo_id", "items", "items.item_id"))
    return all(Role("", None, names).find(sheet.headers) for names in marks)


def event_rows(sheet: Sheet) -> Sheet:
    options = sheet.options
    if options.user_column is None:
        user = _users(sheet)
        sheet, options = sheet.having({user.header: user.cells}), replace(options, user_column=user.header)
    shown = matches(text_of(sheet.named("event_name"), sheet), "view_item_list|view_promotion")
    sheet = sheet.skip(shown, "of lists that were only shown")
    if options.order_column is None and (order := sheet.named(*_ORDER_NAMES) or _nested_transactions(sheet)):
        sheet, options = (
            sheet.having({order.header: order.cells}),
            replace(options, order_column=order.header),
        )
    if items := sheet.named("items"):
        if options.item_column == items.header:
            options = replace(options, item_column=None)
        sheet = _one_row_an_item(replace(sheet, options=options), items)
    item = sheet.required(Role("--item-column", options.item_column, ITEM_NAMES))
    options = replace(options, item_column=item.header)
    if options.time_column is None and (time := sheet.named("event_timestamp")):
        options = replace(options, time_column=time.header)
    return replace(sheet, options=options)


def _users(sheet: Sheet) -> SheetColumn:
    """A browser's events are a user's, before and after they sign in, if nobody else signed in on it."""
    column = sheet.required(Role("--user-column", None, ("user_id", *USER_NAMES)))
    users, browsers = (
        only_where(~names_no_user(each), as_text(each))
        for each in (column, sheet.named(*USER_NAMES) or column)
    )
    signed_in = flags(users.is_valid())
    owners = taken(users.filter(signed_in), places_in(browsers, browsers.filter(signed_in)))
    shared = places_in(browsers, browsers.filter(pc.not_equal(users, owners))) >= 0
    return column.holding(pc.coalesce(users, only_where(~shared, owners), browsers))


def _nested_transactions(sheet: Sheet) -> SheetColumn | None:
    """The `transaction_id` inside `ecommerce`, which is a struct in Parquet and JSON text elsewhere."""
    if (nested := sheet.named("ecommerce")) is None:
        return None
    if pa.types.is_struct(nested.cells.type) and "transaction_id" in nested.cells.type.names:
        cells = pc.struct_field(nested.cells, "transaction_id")
    else:
        found = pc.extract_regex(as_text(nested), r'"transaction_id":\s*(?P<id>"[^"]*"|\d+)')
        cells = pc.utf8_trim(pc.struct_field(found, "id"), '"')
    return SheetColumn(sheet, f"{nested.header}.transaction_id", cells)


def _one_row_an_item(sheet: Sheet, items: SheetColumn) -> Sheet:
    """An event with no items keeps one row, so that it is counted among those skipped."""
    wanted = {*_OF_ITEM, sheet.options.item_column, sheet.options.value_column}
    if pa.types.is_list(items.cells.type) and pa.types.is_struct(items.cells.type.value_type):
        lengths, flat = (
            pc.list_value_length(items.cells).fill_null(0).to_numpy(),
            pc.list_flatten(items.cells),
        )
        names = [name for name in flat.type.names if name in wanted or mentions(sheet.options.where, name)]
        columns = {name: pc.struct_field(flat, name) for name in names}
    else:
        lists = [_parse(items, place, cell) for place, cell in enumerate(text_of(items, sheet).to_pylist())]
        lengths = np.fromiter(map(len, lists), np.int64, len(lists))
        records = [record for each in lists for record in each]
        found = dict.fromkeys(["item_id", *(name for record in records for name in record)])
        columns = {
            name: pa.chunked_array([[as_cell(record.get(name)) for record in records]], pa.string())
            for name in found
            if name in wanted or mentions(sheet.options.where, name)
        }
    events = np.repeat(np.arange(len(lengths)), np.maximum(lengths, 1))
    places = np.where(lengths[events] > 0, np.cumsum(lengths[events] > 0) - 1, -1)
    headers = [header for header in sheet.headers if header != items.header]
    sheet = replace(sheet, headers=headers, cells=sheet.cells.drop_columns(items.header)).take(events)
    return sheet.having({name: taken(cells, places) for name, cells in columns.items()})


def _parse(items: SheetColumn, place: int, cell: str | None) -> list[dict[str, object]]:
    try:
        records = json.loads(cell or "[]")
    except (ValueError, RecursionError):
        records = None
    if isinstance(records, dict):  # BigQuery's CSV wraps a nested cell in its column's name.
        records = records.get("items")
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise InvalidInput(f"{items.place(place)}: this is not a JSON list of items")
    return records
