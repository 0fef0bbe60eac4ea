"""CSV and its relatives. DuckDB sniffs the dialect from a sample; the standard library's parser reads it.

DuckDB sees only a temporary copy of the sample, so a user's path is never taken for a pattern or a URL.
"""

import csv
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import numpy as np
import pyarrow as pa

from espalier.arrays import Ints
from espalier.catalog.files.options import FileOptions
from espalier.catalog.files.sheet import Layout, Role, Sheet, counted, letters, log, not_text
from espalier.catalog.schema import shown
from espalier.errors import InvalidInput

_MAX_CELL_CHARACTERS = 1 << 24
_MAX_COLUMNS = 10_000
_MAX_TITLE_ROWS = 50
_SNIFFED_CHARACTERS = 1 << 16  # Of any one line.
_BATCH_ROWS = 1 << 13
_SNIFF = "SELECT Delimiter, Quote, Escape, SkipRows FROM sniff_csv(?, all_varchar = true, comment = '')"


class _Sniffed(NamedTuple):
    delimiter: str = ","
    quote: str = '"'
    escape: str = '"'
    title_rows: int = 0


def read_delimited(
    path: Path,
    options: FileOptions,
    sample: list[str],
    lines: Iterable[str],
    keys: Sequence[Role],
    wanted: Callable[[str], bool],
) -> Sheet:
    """`lines` is the whole file, and `sample` its start."""
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARACTERS))
    above = _find_header(sample, keys)
    dialect = _dialect(sample[above:])
    records = _records(path, islice(lines, above, None), dialect, above)
    header = next(records, [])
    if "\0" in "".join(header):  # Valid UTF-8, but no header of a text file.
        raise not_text(path, options.encoding)
    if len(header) > _MAX_COLUMNS:
        raise InvalidInput(f"{path} has {len(header):,} columns; the limit is {_MAX_COLUMNS:,}")
    headers = _distinct(path, header)
    layout = Layout.SEMICOLONS if dialect["delimiter"] == ";" else Layout.DELIMITED
    if not all(key.find(headers) for key in keys):  # The caller says which is missing.
        records = iter(())
    cells, rows = _read_body(
        path, records, header, above + 2, [name for name in headers if wanted(name)], headers
    )
    return Sheet(path, options, layout, headers, cells, rows)


def _find_header(sample: list[str], keys: Sequence[Role]) -> int:
    """The number of lines above the header, which is the first full row that names the key columns.

    A spreadsheet pads its title rows with separators, so their shape does not give them away to DuckDB.
    """
    names = [letters(name) for key in keys for name in ([key.given] if key.given else key.usual)]
    for above, line in enumerate(sample[:_MAX_TITLE_ROWS]):
        spelled = letters(line[:_SNIFFED_CHARACTERS])
        if any(name in spelled for name in names):
            with suppress(csv.Error):
                rows = csv.reader(sample[above:], delimiter=_sniff([line]).delimiter, skipinitialspace=True)
                header, *below = ([cell for cell in row if cell.strip()] for row in islice(rows, 6))
                full = len(header) > 2 or all(len(row) <= 2 * len(header) for row in below)
                if full and all(key.find(header) for key in keys):
                    return above
    above = _sniff(sample[:_MAX_TITLE_ROWS]).title_rows  # For the message that lists the columns.
    return next((row for row, line in enumerate(sample) if row >= above and line.strip()), 0)


def _dialect(sample: list[str]) -> dict[str, Any]:
    """The header gives the separator, since cells hold `|` and `;` too. Quoting is standard if that fits."""
    delimiter = _sniff(sample[:1]).delimiter
    spaced = 0 < sample[0].count(delimiter) == sample[0].count(f"{delimiter} ")
    dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": spaced, "strict": True}
    try:
        deque(csv.reader(sample, **dialect), maxlen=0)
    except csv.Error as error:
        if "end of data" not in str(error):  # The sample may end inside a cell.
            _, quote, escape, _ = _sniff(sample)
            if escape == "\\":
                dialect["escapechar"] = escape
            elif delimiter == "\t" and quote != '"':
                dialect["quoting"] = csv.QUOTE_NONE
    return dialect


def _sniff(lines: list[str]) -> _Sniffed:
    with tempfile.TemporaryDirectory() as folder, _database().cursor() as database:
        copy = Path(folder, "sample.csv")
        text = "".join(line.rstrip("\r\n")[:_SNIFFED_CHARACTERS] + "\n" for line in lines)
        copy.write_text(text, "utf-8")
        with suppress(duckdb.Error):  # Then the parser names the row that is at fault.
            return _Sniffed(*database.execute(_SNIFF, [str(copy)]).fetchall()[0])
    return _Sniffed()


@cache
def _database() -> duckdb.DuckDBPyConnection:
    return duckdb.connect(config={"threads": 1})  # Opening one costs ten times as much as a sniff.


def _records(path: Path, lines: Iterable[str], dialect: dict[str, Any], row: int) -> Iterator[list[str]]:
    try:
        for record in csv.reader(lines, **dialect):
            row += 1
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
