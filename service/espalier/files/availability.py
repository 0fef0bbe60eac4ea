"""Which columns of an item file say whether an item can be bought, and what they say."""

import re
from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

from espalier.arrays import Bools
from espalier.catalog.schema import Kind, Schema, shown
from espalier.catalog.stock import (
    DISCONTINUED_NAMES,
    IN_STOCK,
    NO,
    OUT_OF_STOCK,
    QUANTITY_NAMES,
    SOLD_OUT_NAMES,
    YES,
    is_negative,
)
from espalier.errors import InvalidInput
from espalier.files.cells import MISSING, as_kind, trimmed
from espalier.files.numbers import looks_like_number
from espalier.files.sheet import Role, Sheet, SheetColumn, flags, letters, matches
from espalier.files.times import looks_like_time

NO_COLUMN = "none"  # What --available-column and --status-column take for a file with no such column.

_STATUS_NAMES = ("available", "availability", "is_available", "in_stock", "is_in_stock", "stock_status")
_PUBLISHED = rf"{YES}|1(?:\.0+)?|publish(?:ed)?"
# WooCommerce writes -1 for a draft and 2 for a product under review, and Magento 2 for a disabled one.
_UNPUBLISHED = rf"{NO}|(?:0|-1|2)(?:\.0+)?|draft|archived|unlisted|unpublished|private|pending|future|hidden"
_ABOUT_STOCK = re.compile(
    r"stock(?!ing)|inventor|on_?hand|sold_?out|avail|remaining|(^|_)(qty|quantity|oos|qoh|soh)(_|$)"
    r"|bestand|lager|vorr[aä]t|verf[uü]gbar|ausverkauft|voorraad|disponib|existencia|estoque|giacenz|magazyn"
)
_NOT_A_LEVEL = re.compile(
    r"(^|_)(min|minimum|max|maximum|low|reorder|safety|manage|track|sold(?!_out)|code|id|pack|unit)(_|$)"
)


def find_stock(sheet: Sheet, known: Schema) -> SheetColumn | None:
    """The column that gives stock: the user's choice, a status, the catalog's stock attribute or a count."""
    given = sheet.options.available_column
    if given == NO_COLUMN and given not in sheet.headers:
        return None
    own = [known.stock] if known.stock else []
    return sheet.optional(
        Role("--available-column", given, [*_STATUS_NAMES, *own, *SOLD_OUT_NAMES, *QUANTITY_NAMES])
    )


def is_attribute_too(stock: SheetColumn, known: Schema) -> bool:
    """A plain status becomes `available` and no more. Filters get any other stock column as well."""
    return stock.name in known or letters(stock.header) not in map(letters, _STATUS_NAMES)


def read_availability(sheet: Sheet, stock: SheetColumn | None, headers: Mapping[str, str]) -> pa.ChunkedArray:
    """True, false, or null where the file is silent. `headers` gives each attribute's column."""
    available = pa.chunked_array([pa.nulls(len(sheet.rows), pa.bool_())])
    if stock is not None:
        available = in_stock(stock)
        if sheet.options.available_column is None and letters(stock.header) not in map(
            letters, _STATUS_NAMES
        ):
            sold_out = flags(pc.invert(available)).sum()
            stock.notice(f"taken for stock, which leaves {sold_out:,} of the items unavailable")
    for name in headers.keys() & DISCONTINUED_NAMES:
        column = sheet.column(headers[name])
        dated = looks_like_time(trimmed(column).cells).any()
        if not dated and (sheet.options.available_column is None or _reads_as_stock(column)):
            available = pc.if_else(flags(pc.invert(in_stock(column))), False, available)
    return available


def refuse_unread_stock(sheet: Sheet, headers: Mapping[str, str]) -> None:
    """To pass over a stock column with an unusual name would recommend what is sold out."""
    for name, header in headers.items():
        column = sheet.column(header)
        if name in DISCONTINUED_NAMES or pa.types.is_nested(column.cells.type):
            continue
        if _ABOUT_STOCK.search(name) and not _NOT_A_LEVEL.search(name):
            suspect = _reads_as_stock(column) and bool(flags(pc.invert(in_stock(column))).any())
        else:
            sample = trimmed(column.holding(column.cells[:10_000]))
            suspect = bool(matches(sample.cells, OUT_OF_STOCK).any()) and _reads_as_stock(sample)
        if suspect:
            raise sheet.error(
                f"column {shown(header)} may give the stock; pass --available-column {shown(header)} if it "
                f"does, or --available-column {NO_COLUMN} if the file has no stock"
            )


def is_unpublished(status: SheetColumn) -> Bools:
    """The rows whose status keeps them out of the shop. A blank does not."""
    status = trimmed(status)
    no = matches(status.cells, _UNPUBLISHED)
    status.refuse(
        flags(status.cells.is_valid()) & ~no & ~matches(status.cells, _PUBLISHED),
        "is not a status such as active or draft (--status-column names the column that gives it)",
    )
    return no


def _reads_as_stock(column: SheetColumn) -> bool:
    text = trimmed(column).cells.drop_null()
    words = matches(text, f"{YES}|{NO}|{IN_STOCK}|{OUT_OF_STOCK}|{MISSING}")
    return bool((words | looks_like_number(text)).all())


def in_stock(column: SheetColumn) -> pa.ChunkedArray:
    try:
        values = as_kind(column, Kind.BOOLEAN)
    except InvalidInput as error:
        raise InvalidInput(f"{error} (--available-column names the column that gives availability)") from None
    if not is_negative(column.name):
        return values
    # `out of stock` means the same under any name. Only yes, no and numbers are turned round.
    spelled_out = matches(trimmed(column).cells, f"{IN_STOCK}|{OUT_OF_STOCK}")
    return pc.if_else(spelled_out, values, pc.invert(values))
