"""CSV and its relatives, read by the standard library's parser.

It is the one that counts rows as a spreadsheet does, and refuses an unclosed quote. Arrow's reader takes the
rest of the file into that cell, and DuckDB's leaves blank rows out of its count.
"""

import csv
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from espalier.arrays import Ints
from espalier.catalog.schema import shown
from espalier.errors import InvalidInput
from espalier.files.options import FileOptions
from espalier.files.sheet import Origin, Role, Sheet, counted, log, not_text

MAX_COLUMNS = 10_000
MAX_TITLE_ROWS = 50

_SEPARATORS = ",;\t|"
_MAX_CELL_CHARACTERS = 1 << 24
_HEADER_CHARACTERS = 1 << 16  # Of a line that may be the header. The rest is not searched for the keys.
_BATCH_ROWS = 1 << 13


def read_delimited(
    path: Path,
    options: FileOptions,
    sample: list[str],
    lines: Iterable[str],
    keys: Sequence[Role],
    wanted: Callable[[str], bool],
    fewest_cells: Callable[[Sequence[str]], int],
) -> Sheet:
    """`lines` is the whole file, and `sample` its start."""
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARACTERS))
    above, separator = _find_header(sample, keys)
    dialect = _dialect(sample[above:], separator)
    records = _records(path, islice(lines, above, None), dialect, above, fewest_cells)
    origin = Origin.SEMICOLONS if separator == ";" else Origin.DELIMITED
    return read_rows(path, options, origin, records, above, keys, wanted)


def read_rows(
    path: Path,
    options: FileOptions,
    origin: Origin,
    records: Iterator[list[str]],
    above: int,
    keys: Sequence[Role],
    wanted: Callable[[str], bool],
) -> Sheet:
    """`records` starts at the header, which has `above` rows over it."""
    header = next(records, [])
    if "\0" in "".join(header):  # Valid UTF-8, but no header of a text file.
        raise not_text(path, options.encoding)
    if len(header) > MAX_COLUMNS:
        raise InvalidInput(f"{path} has {len(header):,} columns; the limit is {MAX_COLUMNS:,}")
    headers = _distinct(path, header)
    if not all(key.find(headers) for key in keys):  # The caller says which is missing.
        records = iter(())
    cells, rows = _read_body(
        path, records, header, above + 2, [name for name in headers if wanted(name)], headers
    )
    return Sheet(path, options, origin, headers, cells, rows)


def _find_header(sample: list[str], keys: Sequence[Role]) -> tuple[int, str]:
    """The lines above the header, and its separator. It is the first full row that names the keys."""
    rows = []
    for line in sample[: MAX_TITLE_ROWS + 5]:
        splits = {separator: _filled_cells(line, separator) for separator in _SEPARATORS}
        rows.append(sorted(splits.items(), key=lambda split: -len(split[1])))
    for above, splits_by_width in enumerate(rows[:MAX_TITLE_ROWS]):
        for separator, header in splits_by_width:
            below = [dict(row)[separator] for row in rows[above + 1 : above + 6]]
            full = len(header) > 2 or all(len(row) <= 2 * len(header) for row in below)
            if (
                full
                and len(header) >= min(2, len(splits_by_width[0][1]))
                and all(key.find(header) for key in keys)
            ):
                return above, separator
    # For the message that lists the columns, the first line that is not a title.
    above = next((above for above, row in enumerate(rows) if len(row[0][1]) > 1), 0)
    return above, rows[above][0][0]


def _filled_cells(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line[:_HEADER_CHARACTERS]], delimiter=separator, skipinitialspace=True))
    return [cell for cell in cells if cell.strip()]


def _dialect(sample: list[str], separator: str) -> dict[str, Any]:
    """Quoting is standard if the sample parses so. Otherwise quotes are escaped or, between tabs, plain."""
    spaced = 0 < sample[0].count(separator) == sample[0].count(f"{separator} ")
    standard: dict[str, Any] = {"delimiter": separator, "skipinitialspace": spaced, "strict": True}
    quotings: list[dict[str, Any]] = [{}, {"escapechar": "\\"}, {"quoting": csv.QUOTE_NONE}]
    for quoting in quotings if separator == "\t" else quotings[:2]:
        try:
            deque(csv.reader(sample, **standard | quoting), maxlen=0)
        except csv.Error as error:
            if "end of data" not in str(error):  # The sample may end inside a cell.
                continue
        return standard | quoting
    return standard  # The parser will name the row that is at fault.


def _records(
    path: Path,
    lines: Iterable[str],
    dialect: dict[str, Any],
    row: int,
    fewest_cells: Callable[[Sequence[str]], int],
) -> Iterator[list[str]]:
    """The header and the rows. A row of `fewest_cells` or more is filled up, unless the file ends in it."""
    line = ""
    reader = csv.reader((line := each for each in lines), **dialect)
    try:
        header = next(reader, [])
        row, width, fewest = row + 1, len(header), fewest_cells(header)
        yield header
        for record in reader:
            row += 1
            if fewest <= len(record) < width and line.endswith(("\n", "\r")):
                record += [""] * (width - len(record))
            yield record
    except csv.Error as error:
        problem = f"a quote is not closed, or is not doubled inside a quoted cell ({error})"
        raise InvalidInput(f"{path}, row {row + 1}: {problem}") from None


def _distinct(path: Path, header: list[str]) -> list[str]:
    """The header's names, less the blanks at its end. Other blanks are named after their place."""
    names = [name.strip() for name in header]
    while names and not names[-1]:
        names.pop()
    names = [name or f"column {place}" for place, name in enumerate(names, 1)]
    if len(set(names)) < len(names):
        raise InvalidInput(f"{path}: two columns are named {shown(max(names, key=names.count))}")
    return names


def _read_body(
    path: Path,
    records: Iterator[list[str]],
    header: list[str],
    row: int,
    wanted: list[str],
    headers: list[str],
) -> tuple[pa.Table, Ints]:
    width = len(headers)
    places = {name: headers.index(name) for name in wanted}
    chunks: dict[str, list[pa.Array]] = {name: [] for name in wanted}
    kept, skipped = [np.empty(0, np.int64)], []
    while batch := list(islice(records, _BATCH_ROWS)):
        rows = np.arange(row, row + len(batch))
        row += len(batch)
        if set(map(len, batch)) != {width} or header in batch:
            is_data = np.array(
                [_is_data(path, *pair, header, width) for pair in zip(rows.tolist(), batch, strict=True)]
            )
            batch = [record[:width] for record, data in zip(batch, is_data, strict=True) if data]
            skipped += rows[~is_data].tolist()
            rows = rows[is_data]
        flat = pa.array(batch, pa.list_(pa.string())).values
        for name, place in places.items():
            chunks[name].append(flat.take(np.arange(place, len(flat), width)))
        kept.append(rows)
    if skipped:
        log.warning("%s: skipped %s", path, counted(np.array(skipped), "with nothing, or the header again"))
    cells = pa.table({name: pa.chunked_array(column, pa.string()) for name, column in chunks.items()})
    return cells, np.concatenate(kept)


def _is_data(path: Path, row: int, record: list[str], header: list[str], width: int) -> bool:
    if record == header or not any(map(str.strip, record)):
        return False
    if len(record) < width or any(map(str.strip, record[width:])):
        cause = (
            "it may be cut short" if len(record) < width else "a cell that holds the separator needs quotes"
        )
        raise InvalidInput(
            f"{path}, row {row}: the header has {width} cells and this row {len(record)}; {cause}"
        )
    return True
