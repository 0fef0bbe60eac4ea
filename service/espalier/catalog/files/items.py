"""Item files: a catalog, or a file of changes to one."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from espalier.arrays import Bools
from espalier.catalog.files.cells import as_kind, as_text
from espalier.catalog.files.kinds import typed
from espalier.catalog.files.numbers import looks_like_number
from espalier.catalog.files.options import DEFAULTS, FileOptions
from espalier.catalog.files.sheet import Column, Role, Sheet, blank, flags, letters, snake_case
from espalier.catalog.files.sids import codes_in, id_role
from espalier.catalog.files.sources import read_sheet
from espalier.catalog.schema import BUILT_IN, Kind, Schema, shown, suggestion
from espalier.errors import InvalidInput

_STATUS_NAMES = ("available", "availability", "is_available", "in_stock", "is_in_stock", "stock_status")
_QUANTITY_NAMES = ("stock", "stock_quantity", "inventory", "inventory_quantity", "quantity", "qty")
_CONTROLS = {"_delete": Kind.BOOLEAN, "_as_of": Kind.TIME, "_sid": None, "_sid_map": Kind.TEXT}
_TOTAL = re.compile(r"(grand )?totals?:?|sum|summe|gesamt", re.IGNORECASE)


def read_items(path: Path, options: FileOptions = DEFAULTS, schema: Schema | None = None) -> pa.Table:
    """A catalog: `id`, `available`, then the attributes. Those that `schema` has are read as its kinds."""
    sheet = _item_rows(path, options)
    if controls := [header for header in sheet.headers if header in _CONTROLS]:
        raise sheet.error(f"column {controls[0]!r} belongs in a file of changes, not in a whole catalog")
    columns, _ = _item_columns(sheet, schema)
    columns["available"] = pc.fill_null(columns["available"], True)
    return pa.table(columns)


def read_changes(
    path: Path, options: FileOptions = DEFAULTS, schema: Schema | None = None
) -> tuple[pa.Table, dict[str, Bools]]:
    """A table like `read_items`, and for each column but `id` the rows that set it.

    A row does not set `available` or a `_` field that it leaves blank, nor a key that its JSON lacks.
    """
    sheet = _item_rows(path, options)
    columns, headers = _item_columns(sheet, schema)
    for name, kind in _CONTROLS.items():
        if name in sheet.headers:
            columns[name] = as_kind(sheet.column(name), kind) if kind else codes_in(sheet.column(name))
    named = {name: flags(values.is_valid()) for name, values in columns.items() if name != "id"}
    named |= {name: ~np.isin(sheet.rows, sheet.omitted.get(header, [])) for name, header in headers.items()}
    return pa.table(columns), named


def _item_rows(path: Path, options: FileOptions) -> Sheet:
    """The file's rows that are items, each ID once."""
    key = id_role(options)
    sheet = read_sheet(path, options, [key])
    sheet = sheet.skip(blank(as_text(sheet.required(key))), "with no ID")
    sheet = sheet.skip(_total_row(sheet), "of totals")
    sheet = sheet.skip(_repeated_rows(sheet.required(key)), "that an earlier row says already")
    if not len(sheet.rows):
        raise InvalidInput(f"{path} holds no items")
    return sheet


def _total_row(sheet: Sheet) -> Bools:
    """A spreadsheet's last row, when it holds the word `Total` and nothing else but numbers."""
    totals = np.zeros(len(sheet.rows), np.bool_)
    last = [column[-1].as_py() for column in sheet.cells.columns] if len(totals) > 1 else []
    cells = [cell.strip() for cell in last if isinstance(cell, str) and cell.strip()]
    if len(cells) > 1 and _TOTAL.fullmatch(cells[0]):
        totals[-1] = looks_like_number(pa.chunked_array([cells[1:]])).all()
    return totals


def _repeated_rows(column: Column) -> Bools:
    """Rows that copy an earlier one. Two different rows for one ID are refused: either could be right."""
    sheet, ids = column.sheet, as_text(column)
    first = pc.index_in(ids, ids).to_numpy()
    repeated: Bools = first != np.arange(len(ids))
    later = np.flatnonzero(repeated)
    for header in sheet.headers if len(later) else ():
        cells = sheet.cells[header]
        these, those = (
            pc.fill_null(as_text(Column(sheet, header, cells.take(rows))), "")
            for rows in (later, first[later])
        )
        if (differs := flags(pc.not_equal(these, those))).any():
            index = int(later[differs.argmax()])
            raise InvalidInput(
                f"{column.place(index)}: {shown(ids[index].as_py())} is also in row {sheet.rows[first[index]]},"
                f" with another {shown(header)}; an item needs one row"
            )
    return repeated


def _item_columns(sheet: Sheet, schema: Schema | None) -> tuple[dict[str, pa.ChunkedArray], dict[str, str]]:
    """The typed columns, with `available` null where the file is silent, and each attribute's header."""
    options, known = sheet.options, schema or Schema()
    key = sheet.required(id_role(options))
    stock = sheet.optional(
        Role("--available-column", options.available_column, _STATUS_NAMES + _QUANTITY_NAMES)
    )
    spent = {key.header, *_CONTROLS}
    if stock is not None and not _is_attribute_too(stock, known):
        spent.add(stock.header)
    headers = _attribute_names(sheet, [header for header in sheet.headers if header not in spent], known)
    _check_types(sheet, headers)
    columns = {"id": as_text(key), "available": _availability(sheet, stock)}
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
        stock.notice(
            f"taken for stock, which leaves {flags(pc.invert(available)).sum():,} of the items unavailable"
        )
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
