"""IDs, which are text byte for byte, and the rows of a table that has one row for each item."""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from espalier.arrays import Bools
from espalier.catalog.schema import shown
from espalier.errors import InvalidInput
from espalier.files.cells import as_text, unwrapped
from espalier.files.numbers import looks_like_number
from espalier.files.options import FileOptions
from espalier.files.sheet import Origin, Role, Sheet, SheetColumn, blank, flags, matches
from espalier.files.sources import read_sheet

_ID_NAMES = ("id", "item_id", "sku", "product_id", "asin", "movie_id")
_TOTAL = re.compile(r"(grand )?totals?:?|sum|summe|gesamt", re.IGNORECASE)
_DAMAGE = {
    "has a space at one end": r"(?s)\s.*|.*\s",
    "looks like a number that a spreadsheet has rewritten": r"\d[.,]\d+e\+\d\d|\d+\.0",
    "looks like a word for no value": r"null|\\N|nan|none",
}


def id_role(options: FileOptions) -> Role:
    return Role("--id-column", options.id_column, _ID_NAMES)


def read_item_rows(path: Path, options: FileOptions) -> SheetColumn:
    key = id_role(options)
    return item_rows(read_sheet(path, options, [key]), key)


def item_rows(sheet: Sheet, key: Role) -> SheetColumn:
    """The ID column of a file's items, each once. Its sheet holds their other cells."""
    if sheet.headers:
        sheet = sheet.skip(blank(as_text(sheet.required(key))), "with no ID")
    if not len(sheet.rows):
        raise InvalidInput(f"{sheet.path} holds no items")
    sheet = sheet.skip(total_row(sheet), "of totals")
    return sheet.skip(repeated_rows(sheet.required(key)), "like an earlier one").required(key)


def as_ids(column: SheetColumn) -> pa.ChunkedArray:
    """IDs are never repaired, but one that will hardly match its other uses is pointed out."""
    ids = as_text(column)
    if column.sheet.origin in (Origin.DELIMITED, Origin.SEMICOLONS):
        ids = unwrapped(ids, ids)
    if matches(ids, "|".join(_DAMAGE.values())).any():
        for problem, pattern in _DAMAGE.items():
            column.point_out(matches(ids, pattern), f"{problem}; IDs are kept exactly as they are written")
    return ids


def total_row(sheet: Sheet) -> Bools:
    """A spreadsheet's last row, when it holds the word `Total` and nothing else but numbers."""
    totals = np.zeros(len(sheet.rows), np.bool_)
    last = [column[-1].as_py() for column in sheet.cells.columns] if len(totals) > 1 else []
    cells = [cell.strip() for cell in last if isinstance(cell, str) and cell.strip()]
    if len(cells) > 1 and _TOTAL.fullmatch(cells[0]):
        totals[-1] = looks_like_number(pa.chunked_array([cells[1:]])).all()
    return totals


def repeated_rows(column: SheetColumn) -> Bools:
    """Rows that copy an earlier one. Two different rows for one ID are refused: either could be right."""
    sheet, ids = column.sheet, as_text(column)
    first = pc.index_in(ids, ids).to_numpy()
    repeated: Bools = first != np.arange(len(ids))
    later = np.flatnonzero(repeated)
    for header in sheet.headers if len(later) else ():
        cells = sheet.cells[header]
        these, those = (
            pc.fill_null(as_text(SheetColumn(sheet, header, cells.take(rows))), "")
            for rows in (later, first[later])
        )
        if (differs := flags(pc.not_equal(these, those))).any():
            index = int(later[differs.argmax()])
            raise InvalidInput(
                f"{column.place(index)}: {shown(ids[index].as_py())} is also in row"
                f" {sheet.rows[first[index]]}, with another {shown(header)}; an item needs one row"
            )
    return repeated
