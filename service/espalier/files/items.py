"""Item files: a catalog, or a file of changes to one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from espalier.arrays import Bools
from espalier.catalog.schema import BUILT_IN, PARENT, Kind, Schema, shown
from espalier.catalog.stock import SOLD_WITHOUT_STOCK, WITHHELD, means_sold_out, quantity_behind
from espalier.files.attributes import attribute_names, check_types, export_attributes, inheriting
from espalier.files.availability import (
    NO_COLUMN,
    find_stock,
    in_stock,
    is_attribute_too,
    read_availability,
    refuse_unread_stock,
)
from espalier.files.cells import MISSING, NULL, as_kind, as_text, is_structured, trimmed
from espalier.files.ids import as_ids, id_role, item_rows
from espalier.files.kinds import typed
from espalier.files.layouts import shopify
from espalier.files.layouts.detect import PLAIN, PRODUCTS, item_layout, read_item_sheet, shown_by_header
from espalier.files.layouts.product_export import Stock, status_columns, text_of, unpublished
from espalier.files.numbers import looks_like_number
from espalier.files.options import DEFAULTS, FileOptions
from espalier.files.sheet import (
    Origin,
    Role,
    Sheet,
    SheetColumn,
    flags,
    matches,
    only_where,
    places_in,
    snake_case,
    taken,
)
from espalier.files.sids import codes_in
from espalier.files.variants import (
    has_variants,
    is_variant,
    lacks_product,
    read_parents,
    with_missing_products,
)

_CONTROLS = {"_delete": Kind.BOOLEAN, "_as_of": Kind.TIME, "_sid": None, "_sid_map": Kind.TEXT}


@dataclass(frozen=True)
class ItemFile:
    """A table of items, with `available` null where the file is silent, and how it was understood."""

    table: pa.Table
    layout: str
    sheet: Sheet
    chosen: Mapping[str, str | None]  # By role, the header that has it.
    hidden: Mapping[str, pa.ChunkedArray]  # By the reason, the IDs that are unavailable whatever their stock.


def read_items(
    path: Path, options: FileOptions = DEFAULTS, schema: Schema | None = None, *, silence: bool | None = True
) -> pa.Table:
    """A catalog: `id`, `available`, the attributes and, if it has variants, `_parent`.

    Attributes that `schema` has are read as its kinds. `silence` is the availability of an item whose stock
    the file does not give.
    """
    table = read_item_file(path, options, schema).table
    if silence is None:
        return table
    return table.set_column(1, "available", pc.fill_null(table["available"], silence))


def read_item_file(path: Path, options: FileOptions = DEFAULTS, schema: Schema | None = None) -> ItemFile:
    sheet, known = read_item_sheet(path, options), schema or Schema()
    if controls := [header for header in sheet.headers if header in _CONTROLS]:
        raise sheet.error(f"column {controls[0]!r} belongs in a file of changes, not in a whole catalog")
    layout = _layout(sheet)
    file = _plain_catalog(sheet, known) if layout == PLAIN else _from_export(sheet, layout, known)
    table = file.table
    if options.parent_column is not None:
        table = with_missing_products(table, Schema.of(table).stock)
    elif (orphans := lacks_product(table)).any():
        sheet.notice(
            f"{orphans.sum():,} variants have no row for their product, and are never recommended; "
            f"--parent-column {PARENT} makes those products"
        )
    if PARENT in table.column_names and not is_variant(table).any():
        table = table.drop_columns(PARENT)
    return replace(file, table=table)


def read_changes(
    path: Path, options: FileOptions = DEFAULTS, schema: Schema | None = None
) -> tuple[pa.Table, dict[str, Bools]]:
    """A table like `read_items`, and for each column but `id` the rows that set it.

    `NULL`, or JSON's null, clears a value. Any other cell with no value, such as a blank or `#N/A`, sets
    nothing, nor does a key that a JSON row lacks.
    """
    sheet, known = read_item_sheet(path, options), schema or Schema()
    if (layout := _layout(sheet)) != PLAIN:
        return _changes_from_export(_from_export(sheet, layout, known), known)
    key = item_rows(sheet, id_role(options))
    sheet = key.sheet
    file, headers = _plain_items(key, columns := find_stock(sheet, known), known, whole=False)
    table = file.table
    stock = Schema.of(table).stock
    if file.chosen["stock"] is None:
        stock = next((name for name in headers if name in map(snake_case, shopify.QUANTITY)), None)
    if stock in known and stock != known.stock and not options.available_column:
        raise sheet.error(
            f"the catalog's availability does not follow {shown(stock)}; --available-column {stock} makes it "
            f"do so from now on, and --available-column {NO_COLUMN} sends it as an attribute like any other"
        )
    _refuse_unread_stock(file, headers, columns, known, whole=False)
    for name, kind in _CONTROLS.items():
        if name in sheet.headers:
            column = sheet.column(name)
            table = table.append_column(name, as_kind(column, kind) if kind else codes_in(column))
    named = {name: flags(table[name].is_valid()) for name in table.column_names[1:]}
    for name, header in (headers | ({PARENT: parent} if (parent := file.chosen["parent"]) else {})).items():
        column = trimmed(sheet.column(header))
        if header in sheet.omitted:
            named[name] = ~np.isin(sheet.rows, sheet.omitted[header])
        else:
            named[name] = flags(column.cells.is_valid())
        if name != PARENT:
            null = flags(pc.is_in(column.cells, pa.array(NULL)))
            unknown = matches(column.cells, MISSING) & flags(table[name].is_null()) & ~null
            named[name] = named[name] & ~unknown
            if not is_structured(column):
                place = table.column_names.index(name)
                table = table.set_column(place, table.field(place), only_where(~null, table[name]))
    exemptions = known.keys() & {SOLD_WITHOUT_STOCK, WITHHELD}
    if exemptions and stock is not None and stock == known.stock and len(columns) == 1:
        # Only the catalog knows which items are exempt, so it draws the conclusion, as for any other change.
        implied = flags(pc.equal(table["available"], in_stock(columns[0])))
        named["available"] = named["available"] & ~implied
    return table, named


def _layout(sheet: Sheet) -> str:
    layout, options = item_layout(sheet), sheet.options
    if layout in ("shopify", "magento") and options.parent_column is not None:
        raise sheet.error(f"a {layout} export names its own variants; --parent-column needs --layout plain")
    if layout != PLAIN and layout != options.layout:
        sheet.notice(f"read as --layout {layout}")
    elif layout == PLAIN != options.layout and (seeming := shown_by_header(sheet)) != PLAIN:
        sheet.notice(
            f"read as --layout plain because of --id-column, though it looks like {seeming}: "
            "drafts, hidden items and variants are not told apart"
        )
    return layout


def _plain_catalog(sheet: Sheet, known: Schema) -> ItemFile:
    key = item_rows(sheet, id_role(sheet.options))
    stock = find_stock(key.sheet, known)
    if stock and (parent := _parent_column(key.sheet)) is not None:
        stock = [_counted_by_variants(column, key, parent) for column in stock]
        key = stock[0].sheet.column(key.header)
    file, headers = _plain_items(key, stock, known, whole=True)
    _refuse_unread_stock(file, headers, stock, known, whole=True)
    if not stock or any(map(len, file.hidden.values())):
        return file
    if stock[0].header not in headers.values():
        quantity = known.stock or quantity_behind(file.table, headers.keys() - known.keys())
    elif len(stock) > 1 and means_sold_out(stock[0].name) and known.stock is None:
        quantity = quantity_behind(file.table, headers.keys() - known.keys())
    else:
        return file
    return replace(file, table=_with_stock(file.table, quantity))


def _refuse_unread_stock(
    file: ItemFile, headers: Mapping[str, str], stock: Sequence[SheetColumn], known: Schema, *, whole: bool
) -> None:
    if file.sheet.options.available_column is None and not _is_our_export(file.sheet, known):
        unread = {name: header for name, header in headers.items() if header != file.chosen["status"]}
        refuse_unread_stock(file.sheet, unread, stock, file.table["available"], known, whole=whole)


def _parent_column(sheet: Sheet) -> SheetColumn | None:
    if sheet.options.parent_column is None:
        return sheet.column(PARENT) if PARENT in sheet.headers else None
    return sheet.required(Role("--parent-column", sheet.options.parent_column, ()))


def _counted_by_variants(stock: SheetColumn, key: SheetColumn, parent: SheetColumn) -> SheetColumn:
    """A product's own count says nothing of its variants' counts, but stands in for one that is blank."""
    text = trimmed(stock).cells
    if (
        not is_attribute_too(stock, Schema())
        or means_sold_out(stock.name)
        or not looks_like_number(text).any()
    ):
        return stock
    ids, parents = as_text(key), as_text(parent)
    parents = only_where(flags(pc.not_equal(parents, ids)), parents)
    counts = pc.coalesce(text, taken(text, places_in(parents, ids)))
    counts = only_where(~has_variants(ids, parents), counts)
    return stock.sheet.having({stock.header: counts}).column(stock.header)


def _plain_items(
    key: SheetColumn, stocks: Sequence[SheetColumn], known: Schema, *, whole: bool
) -> tuple[ItemFile, dict[str, str]]:
    """The typed columns, and each attribute's header."""
    sheet, ids, parent = key.sheet, as_ids(key), _parent_column(key.sheet)
    if parent is not None and parent.header == key.header:
        raise sheet.error(
            f"column {shown(key.header)} cannot be both the ID and the parent; pass --id-column"
        )
    parents = text_of(None, sheet) if parent is None else read_parents(parent, ids)
    variants = flags(parents.is_valid())
    spent = {key.header, *_CONTROLS, parent and parent.header}
    stock = next(iter(stocks), None)
    # A second status stays an attribute, unless it has the built-in name.
    statuses = [column for column in stocks if not is_attribute_too(column, known)]
    spent |= {
        column.header for place, column in enumerate(statuses) if not place or (column.name == "available")
    }
    left = [header for header in sheet.headers if header not in spent]
    headers = attribute_names(sheet, left, known, bool(variants.any()))
    check_types(sheet, headers)
    status = status_columns(sheet)
    hidden = unpublished(sheet, status, np.zeros(len(ids), np.bool_))
    available = read_availability(sheet, stocks, headers, exported=_is_our_export(sheet, known), whole=whole)
    columns = {"id": ids, "available": pc.if_else(hidden, False, available)}
    if _is_our_json(sheet, known):
        sheet = replace(sheet, origin=Origin.EXPORTED)
    for name, header in headers.items():
        columns[name] = inheriting(sheet.column(header), typed(sheet.column(header), name, known), variants)
    by_header = {header: name for name, header in headers.items()}
    table = pa.table(columns if parent is None else columns | {PARENT: parents})
    if stock is not None and not (hidden & ~has_variants(ids, parents)).any():
        table = _with_stock(table, by_header.get(stock.header))
    roles = {"ID": key, "parent": parent, "stock": stock, "status": next(iter(status), None)}
    chosen = {role: column.header if column else None for role, column in roles.items()}
    return ItemFile(table, PLAIN, sheet, chosen, {"not published": ids.filter(hidden)}), headers


def _from_export(sheet: Sheet, layout: str, known: Schema) -> ItemFile:
    export = PRODUCTS[layout](sheet)
    ids, parents, stock = export.key.cells, export.parents, export.stock
    varied, hidden = has_variants(ids, parents), np.logical_or.reduce(list(export.hidden.values()))
    # A product with variants has only its status. With no column for that, the file is silent on it.
    published = pa.scalar(True if export.status else None, pa.bool_())
    available = pc.if_else(hidden, False, pc.if_else(varied, published, stock.in_stock))
    attributes, quantity = export_attributes(export, known, varied)
    exempt = _exemptions(stock, quantity, attributes[quantity], hidden, varied) if quantity else {}
    table = pa.table({"id": ids, "available": available, **attributes, **exempt})
    if parents.null_count < len(parents):
        table = table.append_column(PARENT, parents)
    table = _with_stock(table, quantity)
    decides = stock.status or stock.quantity
    status = ", ".join(column.header for column in export.status)
    chosen = {"ID": export.key.header, "stock": decides.header if decides else None, "status": status}
    reasons = {reason: ids.filter(rows) for reason, rows in export.hidden.items()}
    return ItemFile(table, layout, export.key.sheet, chosen, reasons)


def _exemptions(
    stock: Stock, name: str, quantity: pa.ChunkedArray, hidden: Bools, varied: Bools
) -> dict[str, Bools]:
    """The rows that a new quantity must not sell out, and those that it must not restock.

    The quantity of a product with variants does neither.
    """
    counts = quantity.type == pa.float64() and not means_sold_out(name)
    off_sale = counts and flags(pc.and_(pc.greater(quantity, 0), pc.invert(stock.in_stock)))
    return {
        SOLD_WITHOUT_STOCK: varied if stock.uncounted is None else varied | stock.uncounted,
        WITHHELD: varied | hidden | off_sale,
    }


def _changes_from_export(file: ItemFile, known: Schema) -> tuple[pa.Table, dict[str, Bools]]:
    """An export of some products cannot show that a quantity is right for the whole catalog."""
    table = file.table.replace_schema_metadata(None)
    named = {name: flags(table[name].is_valid()) for name in table.column_names[1:]}
    for name, kind in Schema.of(table).items():
        if kind is Kind.LIST:
            named[name] = flags(pc.greater(pc.list_value_length(table[name]), 0))
    unused = [name for name in Schema.of(table) if name not in known and not named[name].any()]
    return table.drop_columns(unused), {name: rows for name, rows in named.items() if name not in unused}


def _is_our_export(sheet: Sheet, known: Schema) -> bool:
    """Whether the file is marked as an export, or is just what one of this catalog would be."""
    if sheet.origin is Origin.EXPORTED and not sheet.omitted:
        return True
    if not _has_our_headers(sheet, known):
        return False
    return bool(matches(as_text(sheet.column("available")), "true|false").all())


def _has_our_headers(sheet: Sheet, known: Schema) -> bool:
    headers = [header for header in sheet.headers if header != PARENT]
    return headers == [*BUILT_IN, *list(known)[: len(headers) - len(BUILT_IN)]]


def _is_our_json(sheet: Sheet, known: Schema) -> bool:
    """Whether every row has the keys of an export of this catalog, in which empty text is not a blank."""
    lacking = (rows for header, rows in sheet.omitted.items() if header != PARENT)
    return _has_our_headers(sheet, known) and bool(sheet.omitted) and not any(map(len, lacking))


def _with_stock(table: pa.Table, name: str | None) -> pa.Table:
    schema = Schema.of(table)
    usable = name is not None and name in schema and schema[name].can_give_stock
    return table.replace_schema_metadata(Schema(schema, name).metadata) if usable else table
