"""Item files: a catalog, or a file of changes to one."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from espalier.arrays import Bools
from espalier.catalog.files.cells import as_kind
from espalier.catalog.files.ids import as_ids, read_item_rows
from espalier.catalog.files.kinds import typed
from espalier.catalog.files.options import DEFAULTS, FileOptions
from espalier.catalog.files.sheet import Column, Role, Sheet, flags, letters, snake_case
from espalier.catalog.files.sids import codes_in
from espalier.catalog.schema import BUILT_IN, Kind, Schema, shown, suggestion
from espalier.errors import InvalidInput

_STATUS_NAMES = ("available", "availability", "is_available", "in_stock", "is_in_stock", "stock_status")
_QUANTITY_NAMES = ("stock", "stock_quantity", "inventory", "inventory_quantity", "quantity", "qty")
_CONTROLS = {"_delete": Kind.BOOLEAN, "_as_of": Kind.TIME, "_sid": None, "_sid_map": Kind.TEXT}


def read_items(path: Path, options: FileOptions = DEFAULTS, schema: Schema | None = None) -> pa.Table:
    """A catalog: `id`, `available`, then the attributes. Those that `schema` has are read as its kinds."""
    key = read_item_rows(path, options)
    sheet = key.sheet
    if controls := [header for header in sheet.headers if header in _CONTROLS]:
        raise sheet.error(f"column {controls[0]!r} belongs in a file of changes, not in a whole catalog")
    columns, _ = _item_columns(key, schema)
    columns["available"] = pc.fill_null(columns["available"], True)
    return pa.table(columns)


def read_changes(
    path: Path, options: FileOptions = DEFAULTS, schema: Schema | None = None
) -> tuple[pa.Table, dict[str, Bools]]:
    """A table like `read_items`, and for each column but `id` the rows that set it.

    A row does not set `available` or a `_` field that it leaves blank, nor a key that its JSON lacks.
    """
    key = read_item_rows(path, options)
    sheet = key.sheet
    columns, headers = _item_columns(key, schema)
    for name, kind in _CONTROLS.items():
        if name in sheet.headers:
            columns[name] = as_kind(sheet.column(name), kind) if kind else codes_in(sheet.column(name))
    named = {name: flags(values.is_valid()) for name, values in columns.items() if name != "id"}
    named |= {name: ~np.isin(sheet.rows, sheet.omitted.get(header, [])) for name, header in headers.items()}
    return pa.table(columns), named


def _item_columns(key: Column, schema: Schema | None) -> tuple[dict[str, pa.ChunkedArray], dict[str, str]]:
    """The typed columns, with `available` null where the file is silent, and each attribute's header."""
    sheet, known = key.sheet, schema or Schema()
    stock = sheet.optional(
        Role("--available-column", sheet.options.available_column, _STATUS_NAMES + _QUANTITY_NAMES)
    )
    spent = {key.header, *_CONTROLS}
    if stock is not None and not _is_attribute_too(stock, known):
        spent.add(stock.header)
    headers = _attribute_names(sheet, [header for header in sheet.headers if header not in spent], known)
    _check_types(sheet, headers)
    columns = {"id": as_ids(key), "available": _availability(sheet, stock)}
    columns |= {name: typed(sheet.column(header), name, known) for name, header in headers.items()}
    return columns, headers


def _is_attribute_too(stock: Column, known: Schema) -> bool:
    """A quantity says more than yes or no, so filters get it as well."""
    return stock.name in known or letters(stock.header) not in map(letters, _STATUS_NAMES)


def _availability(sheet: Sheet, stock: Column | None) -> pa.ChunkedArray:
    if stock is None:
        return pa.chunked_array([pa.nulls(len(sheet.rows), pa.bool_())])
    try:
        available = as_kind(stock, Kind.BOOLEAN)
    except InvalidInput as error:
        raise InvalidInput(f"{error} (--available-column names the column that gives availability)") from None
    if sheet.options.available_column is None and letters(stock.header) in map(letters, _QUANTITY_NAMES):
        sold_out = flags(pc.invert(available)).sum()
        stock.notice(f"taken for stock, which leaves {sold_out:,} of the items unavailable")
    return available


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
