"""Which columns of an item file say whether an item can be bought, and what they say."""

import re
from collections.abc import Mapping, Sequence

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
    STOCK_WORD,
    VAGUE_NAMES,
    YES,
    means_sold_out,
)
from espalier.catalog.values import now_micros
from espalier.errors import InvalidInput
from espalier.files.cells import MISSING, as_kind, trimmed
from espalier.files.kinds import PROSE_NAME
from espalier.files.numbers import looks_like_number
from espalier.files.sheet import Role, Sheet, SheetColumn, flags, letters, matches, only_where
from espalier.files.times import looks_like_time

NO_COLUMN = "none"  # What --available-column and --status-column take for a file with no such column.

_STATUS_NAMES = ("available", "availability", "is_available", "in_stock", "is_in_stock", "stock_status")
_PUBLISHED = rf"{YES}|1(?:\.0+)?|publish(?:ed)?"
# WooCommerce writes -1 for a draft and 2 for a product under review, and Magento 2 for a disabled one.
_UNPUBLISHED = rf"{NO}|(?:0|-1|2)(?:\.0+)?|draft|archived|unlisted|unpublished|private|pending|future|hidden"
_CONTENTS = r".*\d ?(?:[mcd]?l|[mk]?g|(?:fl\.? ?)?oz|lbs?)\.?"
_PIECES = r"(?i)^(-?\d+) ?(?:pcs?|pieces?|units?|items?|ea|each|stk|stück|left|in stock)\.?$"
_ZERO = r"0+(?:[.,]0+)?(?: ?\pL.*)?"
_PLACEHOLDER = "unavailable|not.?available"  # Also written for a missing value of any kind.
_ABOUT_STOCK = re.compile(STOCK_WORD)
# The last word says what a column holds: `warehouse_stock` is stock, and `stock_photo` need not be.
_NAMES_STOCK = re.compile(rf"{STOCK_WORD}(_?(status|state|level|count))?$")
_NOT_A_LEVEL = re.compile(
    r"(^|_)(min|minimum|max|maximum|low|reorder|safety|manage|track|sold(?!_out)|ordered|shipped|returned"
    r"|code|id|pack|per|unit_(qty|quantity)|price|cost|days|sizes|colou?rs|gift|warranty)(_|$)"
)
_STATE_NAME = re.compile(r"(.*_)?(status|state)")


def find_stock(sheet: Sheet, known: Schema) -> list[SheetColumn]:
    """The user's choice, or the columns with a usual name, led by the first that is not empty.

    The order is statuses, the catalog's stock attribute, the opposites of a status, and counts.
    """
    given = sheet.options.available_column
    if given == NO_COLUMN and given not in sheet.headers:
        return []
    if given is not None:
        return [sheet.required(Role("--available-column", given, ()))]
    names = [*_STATUS_NAMES, *filter(None, [known.stock]), *SOLD_OUT_NAMES, *QUANTITY_NAMES]
    found = {column.header: column for name in names if (column := sheet.named(name)) is not None}
    columns = [
        column
        for place, column in enumerate(found.values())
        if not (place and pa.types.is_nested(column.cells.type))
        and (_is_followed(column, known) or not _gives_contents(column))
    ]
    return sorted(columns, key=lambda column: not _filled(column).any())


def is_attribute_too(stock: SheetColumn, known: Schema) -> bool:
    """A plain status becomes `available` and no more. Filters get any other stock column as well."""
    return stock.name in known or not _is_status(stock)


def read_availability(
    sheet: Sheet, stock: Sequence[SheetColumn], headers: Mapping[str, str], *, exported: bool, whole: bool
) -> pa.ChunkedArray:
    """True, false, or null where the file is silent. `headers` gives each attribute's column.

    In an export of ours, `available` is the outcome of the other columns, so they are not weighed again.
    """
    available = pa.chunked_array([pa.nulls(len(sheet.rows), pa.bool_())])
    guessed = sheet.options.available_column is None and not exported
    if stock:
        available = in_stock(stock[0]) if exported else _combined(stock, whole)
        if guessed and not _is_status(stock[0]):
            sold_out = flags(pc.invert(available)).sum()
            also = "".join(f", with {shown(column.header)}" for column in stock[1:])
            stock[0].notice(f"taken for stock{also}, which leaves {sold_out:,} of the items unavailable")
    for name in headers.keys() & DISCONTINUED_NAMES:
        ended = _is_discontinued(trimmed(sheet.column(headers[name])), guessed, exported)
        available = pc.if_else(ended, False, available)
    return available


def _combined(stock: Sequence[SheetColumn], whole: bool) -> pa.ChunkedArray:
    """Any column can sell an item out, but a count cannot overrule a status: that is a back order."""
    lead, *others = stock
    available = in_stock(lead)
    promised = flags(available) & _is_status(lead)
    for column in others:
        silent, said = flags(available.is_null()), _what_it_says(column)
        out = flags(pc.invert(said))
        if _is_status(column) or means_sold_out(column.name):
            column.refuse(
                out & promised,
                f"contradicts the row's other stock columns; pass --available-column {shown(column.header)} "
                f"or --available-column {shown(lead.header)} to say which decides",
            )
        if not _is_vague(column):
            # A cell that cannot be read is refused only where the row depends on it.
            in_stock(column.holding(only_where(silent & ~flags(said.is_valid()), column.cells)))
            promised |= silent & flags(said) & _is_status(column)
            # A file of changes cannot show that this column may bring back what the catalog holds back.
            if whole or _is_status(column):
                available = pc.coalesce(available, said)
        available = pc.if_else(out & ~promised, False, available)
    return available


def _is_discontinued(column: SheetColumn, strict: bool, exported: bool) -> Bools:
    """A yes, or a date that has come."""
    dated = looks_like_time(column.cells)
    words = column.holding(only_where(~dated, column.cells))
    ended = flags(pc.invert(in_stock(words) if strict else _what_it_says(words)))
    if exported:  # A shop's file can have the columns of an export, but seldom also its form of time.
        dated = dated & ~matches(column.cells, ".*Z")
    if not dated.any():
        return ended
    times = as_kind(column.holding(only_where(dated, column.cells)), Kind.TIME).cast(pa.int64())
    return ended | flags(pc.less_equal(times, now_micros()))


def refuse_unread_stock(
    sheet: Sheet,
    headers: Mapping[str, str],
    stock: Sequence[SheetColumn],
    available: pa.ChunkedArray,
    known: Schema,
    *,
    whole: bool,
) -> None:
    """To pass over a stock column with an unusual name would recommend what is sold out, now or later."""
    offered = flags(available.fill_null(True))
    unsettled = offered.copy()
    sure = [
        column
        for column in stock
        if _is_followed(column, known) or not (_is_vague(column) or means_sold_out(column.name))
    ]
    for column in sure:
        unsettled &= ~_filled(column)
    has_stock = any(_filled(column).any() for column in sure)
    read = {column.header for column in stock}
    for name, header in headers.items():
        column = sheet.column(header)
        if header in read or name in DISCONTINUED_NAMES or pa.types.is_nested(column.cells.type):
            continue
        suspect = _holds_sold_out(column, name, offered)
        if _ABOUT_STOCK.search(name) and not _NOT_A_LEVEL.search(name) and not _gives_contents(column):
            said = _what_it_says(column)
            out = flags(pc.invert(said))
            if means_sold_out(name):
                suspect |= bool((out & offered).any())
            else:
                suspect |= bool(((out | matches(trimmed(column).cells, _ZERO)) & unsettled).any())
            if not has_stock:  # Then it may be the only stock, though nothing has run out yet.
                named = _NAMES_STOCK.search(name) and (whole or _filled(column).any())
                suspect |= bool(named) or said.null_count < len(said)
        if suspect:
            other = (
                f"{shown(stock[0].header)} if that does" if stock else f"{NO_COLUMN} if the file has no stock"
            )
            raise sheet.error(
                f"column {shown(header)} may give the stock; pass --available-column {shown(header)} if it "
                f"does, or --available-column {other}"
            )


def _holds_sold_out(column: SheetColumn, name: str, rows: Bools) -> bool:
    """Whether one of these rows has words such as `sold out`, whatever the column's other cells are."""
    type = column.cells.type
    if not (pa.types.is_string(type) or pa.types.is_large_string(type) or pa.types.is_dictionary(type)):
        return False
    column = trimmed(column)
    out = matches(column.cells, OUT_OF_STOCK) & rows
    if not out.any():
        return False
    if _STATE_NAME.fullmatch(name) or _ABOUT_STOCK.search(name):
        return True
    if not PROSE_NAME.fullmatch(name) and (out & ~matches(column.cells, _PLACEHOLDER)).any():
        return True
    words = matches(column.cells, f"{YES}|{NO}|{IN_STOCK}|{OUT_OF_STOCK}")
    return bool(2 * (words | looks_like_number(column.cells)).sum() > _filled(column).sum())


def is_unpublished(status: SheetColumn) -> Bools:
    """The rows whose status keeps them out of the shop. A blank does not."""
    status = trimmed(status)
    no = matches(status.cells, _UNPUBLISHED)
    status.refuse(
        flags(status.cells.is_valid()) & ~no & ~matches(status.cells, _PUBLISHED),
        "is not a status such as active or draft (--status-column names the column that gives it)",
    )
    return no


def in_stock(column: SheetColumn) -> pa.ChunkedArray:
    if column.cells.type == pa.string():
        column = _without_pieces(column)
    try:
        values = as_kind(column, Kind.BOOLEAN)
    except InvalidInput as error:
        raise InvalidInput(f"{error} (--available-column names the column that gives availability)") from None
    if not means_sold_out(column.name):
        return values
    # `out of stock` means the same under any name. Only yes, no and numbers are turned round.
    spelled_out = matches(trimmed(column).cells, f"{IN_STOCK}|{OUT_OF_STOCK}")
    return pc.if_else(spelled_out, values, pc.invert(values))


def _what_it_says(column: SheetColumn) -> pa.ChunkedArray:
    """Like `in_stock`, with null for a cell that cannot be read."""
    text = _without_pieces(column).cells
    readable = matches(text, f"{YES}|{NO}|{IN_STOCK}|{OUT_OF_STOCK}") | looks_like_number(text)
    return in_stock(column.holding(only_where(readable, text)))


def _without_pieces(column: SheetColumn) -> SheetColumn:
    return column.holding(pc.replace_substring_regex(trimmed(column).cells, _PIECES, r"\1"))


def _filled(column: SheetColumn) -> Bools:
    text = trimmed(column).cells
    return flags(text.is_valid()) & ~matches(text, MISSING)


def _is_status(column: SheetColumn) -> bool:
    return letters(column.header) in map(letters, _STATUS_NAMES)


def _is_vague(column: SheetColumn) -> bool:
    return letters(column.header) in VAGUE_NAMES


def _is_followed(column: SheetColumn, known: Schema) -> bool:
    return known.stock is not None and letters(column.header) == letters(known.stock)


def _gives_contents(column: SheetColumn) -> bool:
    """Whether a `quantity` is what a pack holds, such as `500 ml`. No pack holds nothing."""
    if not _is_vague(column):
        return False
    text = trimmed(column).cells
    return bool(matches(text, _CONTENTS).any() and not matches(text, _ZERO).any())
