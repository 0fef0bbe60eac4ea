"""Item files: a catalog, or a file of changes to one."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from espalier.arrays import Bools
from espalier.catalog.schema import BUILT_IN, Kind, Schema, shown, suggestion
from espalier.catalog.stock import quantity_behind
from espalier.files.availability import (
    NO_COLUMN,
    find_stock,
    is_attribute_too,
    read_availability,
    refuse_unread_stock,
)
from espalier.files.cells import as_kind, as_text
from espalier.files.ids import as_ids, read_item_rows
from espalier.files.kinds import typed
from espalier.files.options import DEFAULTS, FileOptions
from espalier.files.sheet import Origin, Sheet, SheetColumn, blank, flags, letters, snake_case
from espalier.files.sids import codes_in

_CONTROLS = {"_delete": Kind.BOOLEAN, "_as_of": Kind.TIME, "_sid": None, "_sid_map": Kind.TEXT}


def read_items(
    path: Path, options: FileOptions = DEFAULTS, schema: Schema | None = None, *, silence: bool | None = True
) -> pa.Table:
    """A catalog: `id`, `available`, then the attributes. Those that `schema` has are read as its kinds.

    `silence` is the availability of an item whose stock the file does not give.
    """
    key, known = read_item_rows(path, options), schema or Schema()
    sheet = key.sheet
    if controls := [header for header in sheet.headers if header in _CONTROLS]:
        raise sheet.error(f"column {controls[0]!r} belongs in a file of changes, not in a whole catalog")
    stock = find_stock(sheet, known)
    table, headers = _item_table(key, stock, known)
    if stock is None and options.available_column is None:
        refuse_unread_stock(sheet, headers)
    if stock is not None and stock.header not in headers.values():
        quantity = known.stock or quantity_behind(table, headers.keys() - known.keys())
        table = _with_stock(table, quantity)
    if silence is None:
        return table
    return table.set_column(1, "available", pc.fill_null(table["available"], silence))


def read_changes(
    path: Path, options: FileOptions = DEFAULTS, schema: Schema | None = None
) -> tuple[pa.Table, dict[str, Bools]]:
    """A table like `read_items`, and for each column but `id` the rows that set it.

    A blank cell sets nothing, nor does a key that a JSON row lacks. `NULL`, or JSON's null, clears a value.
    """
    key, known = read_item_rows(path, options), schema or Schema()
    sheet = key.sheet
    table, headers = _item_table(key, find_stock(sheet, known), known)
    if (stock := Schema.of(table).stock) in known and stock != known.stock and not options.available_column:
        raise sheet.error(
            f"the catalog's availability does not follow {shown(stock)}; --available-column {stock} makes it "
            f"do so from now on, and --available-column {NO_COLUMN} sends it as an attribute like any other"
        )
    for name, kind in _CONTROLS.items():
        if name in sheet.headers:
            column = sheet.column(name)
            table = table.append_column(name, as_kind(column, kind) if kind else codes_in(column))
    named = {name: flags(table[name].is_valid()) for name in table.column_names[1:]}
    for name, header in headers.items():
        if header in sheet.omitted:
            named[name] = ~np.isin(sheet.rows, sheet.omitted[header])
        else:
            named[name] = ~blank(as_text(sheet.column(header)))
    return table, named


def _item_table(
    key: SheetColumn, stock: SheetColumn | None, known: Schema
) -> tuple[pa.Table, dict[str, str]]:
    """The typed columns, with `available` null where the file is silent, and each attribute's header."""
    sheet = key.sheet
    spent = {key.header, *_CONTROLS}
    if stock is not None and not is_attribute_too(stock, known):
        spent.add(stock.header)
    headers = _attribute_names(sheet, [header for header in sheet.headers if header not in spent], known)
    _check_types(sheet, headers)
    columns = {"id": as_ids(key), "available": read_availability(sheet, stock, headers)}
    if _is_our_json(sheet, known):
        sheet = replace(sheet, origin=Origin.EXPORTED)
    columns |= {name: typed(sheet.column(header), name, known) for name, header in headers.items()}
    by_header = {header: name for name, header in headers.items()}
    return _with_stock(pa.table(columns), by_header.get(stock.header) if stock else None), headers


def _is_our_json(sheet: Sheet, known: Schema) -> bool:
    """Whether every row has the keys of an export of this catalog, in which empty text is not a blank."""
    exported = list(sheet.headers) == [*BUILT_IN, *list(known)[: len(sheet.headers) - len(BUILT_IN)]]
    return exported and bool(sheet.omitted) and not any(map(len, sheet.omitted.values()))


def _with_stock(table: pa.Table, name: str | None) -> pa.Table:
    schema = Schema.of(table)
    usable = name is not None and name in schema and schema[name].can_give_stock
    return table.replace_schema_metadata(Schema(schema, name).metadata) if usable else table


def _attribute_names(sheet: Sheet, headers: list[str], known: Schema) -> dict[str, str]:
    """Each attribute's name, with its header. A name of the catalog's wins over another spelling of it."""
    spellings = {letters(name): name for name in known}
    names: dict[str, str] = {}
    for header in headers:
        name = snake_case(header) or f"column_{sheet.headers.index(header) + 1}"
        name = header if header in known else name if name in known else spellings.get(letters(name), name)
        if name in BUILT_IN:
            name = f"file_{name}"
        if name in names:
            raise sheet.error(f"columns {shown(names[name])} and {shown(header)} would both be named {name}")
        names[name] = header
    return names


def _check_types(sheet: Sheet, headers: Mapping[str, str]) -> None:
    """A mistyped --types is refused, unless it may be meant for the event file's --where."""
    present = {letters(name) for name in [*headers, *sheet.headers]}
    for name in sheet.options.types:
        if letters(name) not in present and letters(name) not in letters(sheet.options.where or ""):
            raise sheet.error(
                f"--types names {shown(name)}, which is not a column{suggestion(name, headers)}"
            )
