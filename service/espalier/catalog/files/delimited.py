"""CSV and its relatives. DuckDB sniffs the dialect from a sample; the standard library's parser reads it.

DuckDB sees only a temporary copy of the sample, so a user's path is never taken for a pattern or a URL.
"""

import csv
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from espalier.arrays import Ints
from espalier.catalog.files.options import FileOptions
from espalier.catalog.files.sheet import Layout, Role, Sheet, counted, letters, log
from espalier.catalog.schema import shown
from espalier.errors import InvalidInput

_MAX_CELL_CHARACTERS = 1 << 24
_MAX_COLUMNS = 10_000
_MAX_TITLE_ROWS = 50
_BATCH_ROWS = 1 << 13
_SNIFF = """SELECT Delimiter, Quote, Escape
    FROM sniff_csv(?, all_varchar = true, ignore_errors = true, comment = '', max_line_size = 33554432)"""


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
    dialect, above = _find_header(sample, keys)
    records = _records(path, lines, dialect)
    header = next(islice(records, above, None), [])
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


def _find_header(sample: list[str], keys: Sequence[Role]) -> tuple[dict[str, Any], int]:
    """The dialect, and the number of rows above the header: the first row that names the key columns.

    Titles mislead the sniffer, so it is shown the file from each possible header on.
    """
    names = [name for key in keys for name in ([key.given] if key.given else key.usual)]
    for above, line in enumerate(sample[:_MAX_TITLE_ROWS]):
        if any(letters(name) in letters(line[:100_000]) for name in names):
            dialect = _sniff(sample[above:])
            with suppress(csv.Error):
                header = next(csv.reader(sample[above:], **dialect))
                if all(key.find(header) for key in keys):
                    return dialect, above
    return _sniff(sample), next(above for above, line in enumerate(sample) if line.strip())


def _sniff(sample: list[str]) -> dict[str, Any]:
    text = "".join(line.rstrip("\r\n") + "\n" for line in sample)
    found = None
    with tempfile.TemporaryDirectory() as folder, duckdb.connect(config={"threads": 1}) as database:
        copy = Path(folder, "sample.csv")
        copy.write_text(text, "utf-8")
        with suppress(duckdb.Error):  # Then the parser names the row that is at fault.
            found = database.execute(_SNIFF, [str(copy)]).fetchone()
    delimiter, quote, escape = found or (",", '"', '"')
    return {
        "delimiter": delimiter,
        "skipinitialspace": f"{delimiter} " in sample[0],
        "escapechar": "\\" if escape == "\\" else None,
        "quoting": csv.QUOTE_NONE
        if delimiter == "\t" and quote != '"' and '"' in text
        else csv.QUOTE_MINIMAL,
        "strict": True,
    }


def _records(path: Path, lines: Iterable[str], dialect: dict[str, Any]) -> Iterator[list[str]]:
    number = 0
    try:
        for number, record in enumerate(csv.reader(lines, **dialect), 1):  # noqa: B007
            yield record
    except csv.Error as error:
        problem = f"a quote is not closed, or is not doubled inside a quoted cell ({error})"
        raise InvalidInput(f"{path}, row {number + 1}: {problem}") from None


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
                [_is_data(path, *pair, header, width) for pair in zip(rows, batch, strict=True)]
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
