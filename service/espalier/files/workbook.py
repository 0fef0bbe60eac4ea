"""Excel workbooks, read by openpyxl. It parses their XML with defusedxml, which refuses entities."""

import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from datetime import date, time
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

from espalier.catalog.schema import shown
from espalier.errors import InvalidInput
from espalier.files.delimited import MAX_TITLE_ROWS, read_rows
from espalier.files.options import FileOptions
from espalier.files.sheet import Origin, Role, Sheet, listed

_MAX_UNPACKED_BYTES = 1 << 30
_MAX_PACKING = 200  # A real workbook unpacks to some tens of times its size.
_SMALL_BYTES = 1 << 24  # Below this, how tightly a workbook is packed does no harm.
_MAX_ROWS = 1 << 20  # Excel's own limit.
_MAX_CELLS = 50_000_000  # Blank ones count, since a few bytes can name a far column.


def read_workbook(
    path: Path, options: FileOptions, file: BinaryIO, keys: Sequence[Role], wanted: Callable[[str], bool]
) -> Sheet:
    """The first visible worksheet that has the columns `keys`."""
    import openpyxl  # It is slow to import, and few files need it.

    try:
        _check_size(path, file)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # Of styles that it drops.
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
            tabs = [tab for tab in book.worksheets if tab.sheet_state == "visible"]
            found = [(tab, above) for tab in tabs if (above := _rows_above(path, tab, keys)) is not None]
            tab, above = found[0] if found else (tabs[0], 0)
            sheet = read_rows(path, options, Origin.DELIMITED, _table(path, tab, above), above, keys, wanted)
    except InvalidInput:
        raise
    except Exception as error:  # openpyxl passes on whatever a damaged part makes its parsers raise.
        raise InvalidInput(
            f"{path} is not an xlsx workbook that can be read ({shown(str(error))}); save the table as CSV"
        ) from None
    if len(found) > 1:
        others = listed((shown(other.title) for other, _ in found[1:]), 3)
        sheet.notice(f"read the worksheet {shown(tab.title)}, and not {others}")
    return sheet


def _check_size(path: Path, file: BinaryIO) -> None:
    """zipfile never unpacks more of a part than the directory declares, so the directory is enough."""
    with zipfile.ZipFile(file) as archive:
        unpacked = sum(part.file_size for part in archive.infolist())
    most = min(_MAX_UNPACKED_BYTES, max(_SMALL_BYTES, _MAX_PACKING * file.seek(0, 2)))
    if unpacked > most:
        raise InvalidInput(
            f"{path} unpacks to {unpacked:,} bytes, and the limit for its size is {most:,}; save it as CSV"
        )


def _rows_above(path: Path, tab: Any, keys: Sequence[Role]) -> int | None:
    """The number of title rows over the header, which is the first row that names the keys."""
    rows = [[cell for cell in row if cell.strip()] for row in islice(_rows(path, tab), MAX_TITLE_ROWS)]
    least = min(2, max(map(len, rows), default=0))
    headers = (at for at, row in enumerate(rows) if len(row) >= least and all(key.find(row) for key in keys))
    return next(headers, None)


def _table(path: Path, tab: Any, above: int) -> Iterator[list[str]]:
    """The header and the rows under it. A workbook does not store the blank cells that end a row."""
    rows = islice(_rows(path, tab), above, None)
    header, cells = next(rows, []), 0
    for row in chain([header], rows):
        if (cells := cells + max(len(row), len(header))) > _MAX_CELLS:
            raise InvalidInput(f"{path} has over {_MAX_CELLS:,} cells; save it as CSV")
        yield row + [""] * (len(header) - len(row))


def _rows(path: Path, tab: Any) -> Iterator[list[str]]:
    tab.reset_dimensions()  # Some programs declare one cell, and others the whole grid.
    for number, row in enumerate(tab.iter_rows(), 1):
        if number > _MAX_ROWS:
            raise InvalidInput(f"{path} has over {_MAX_ROWS:,} rows, which no workbook can")
        yield ["" if cell.value is None else _text(cell) for cell in row]


def _text(cell: Any) -> str:
    match value := cell.value:
        case bool():
            return str(value).upper()
        case int():  # A format such as 00000 is how a spreadsheet keeps the zeros that start a code.
            digits = cell.number_format
            return str(value).zfill(0 if digits.strip("0") else len(digits))
        case float():  # A spreadsheet shows 15 digits. The rest is the noise of its arithmetic.
            return repr(float(f"{value:.15g}")).removesuffix(".0")
        case date() | time():
            return value.isoformat()
    return str(value)
