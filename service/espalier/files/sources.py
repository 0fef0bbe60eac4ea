"""Opens a file, whatever its format, as a sheet of cells."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from espalier.catalog.schema import shown
from espalier.errors import InvalidInput
from espalier.files.delimited import read_delimited
from espalier.files.merchant_xml import XML_START, feed_items
from espalier.files.options import FileOptions
from espalier.files.sheet import Origin, Role, Sheet, not_text
from espalier.files.workbook import read_workbook

EXPORT_MARK = {b"espalier.items": b"1"}  # Parquet metadata: the version of our own export.

_SAMPLE_CHARACTERS = 1 << 17
_BATCH_ROWS = 1 << 14
_encode = json.JSONEncoder(ensure_ascii=False, default=str).encode


def read_sheet(
    path: Path,
    options: FileOptions,
    keys: Sequence[Role],
    wanted: Callable[[str], bool] = lambda header: True,
    fewest_cells: Callable[[Sequence[str]], int] = len,
) -> Sheet:
    """The `wanted` columns of a table that has the columns `keys`. The format is told from the content.

    `fewest_cells` says how short a row of CSV may be under a given header.
    """
    with _open_bytes(path) as file:
        if file.peek(4).startswith(b"PAR1"):
            return _read_parquet(path, options, file, wanted)
        if file.peek(4).startswith(b"PK\x03\x04"):
            return read_workbook(path, options, io.BytesIO(file.read()), keys, wanted)
        if XML_START.match(file.peek(64)):
            return replace(_read_records(path, options, feed_items(path, file), wanted), origin=Origin.XML)
        with _decoded(path, file, options.encoding) as text:
            sample = text.readlines(_SAMPLE_CHARACTERS)
            lines = chain(sample, text)
            start = "".join(sample).lstrip()
            if not start:
                raise InvalidInput(f"{path} is empty")
            if start.startswith("{"):
                return _read_records(path, options, _json_lines(path, lines), wanted)
            if re.match(r"\[\s*[{\]]", start):
                return _read_records(path, options, enumerate(_parse(path, "".join(lines)), 1), wanted)
            return read_delimited(path, options, sample, lines, keys, wanted, fewest_cells)


def read_json_object(path: Path, encoding: str) -> tuple[tuple[str, Any], ...] | None:
    """The pairs of a file that is one JSON object, repeated keys included. None if it is rows of JSON."""
    with _open_bytes(path) as file, _decoded(path, file, encoding) as lines:
        text = lines.read().rstrip()
    decoder = json.JSONDecoder(object_pairs_hook=tuple)
    start = len(text) - len(text.lstrip())
    pairs, end = _parse(path, text, decode=lambda text: decoder.raw_decode(text, start))
    return pairs if isinstance(pairs, tuple) and end == len(text) else None


def as_cell(value: object) -> str | None:
    """A JSON or Parquet value as the text that a CSV file would hold."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, float):  # A data frame turns whole numbers into floats, and blanks into NaN.
        return None if value != value else repr(value).removesuffix(".0")
    return str(value) if type(value) is int else _encode(value)


@contextmanager
def _open_bytes(path: Path) -> Iterator[io.BufferedReader | gzip.GzipFile]:
    with ExitStack() as stack:
        try:
            file: io.BufferedReader | gzip.GzipFile = stack.enter_context(path.open("rb"))
        except OSError as error:
            raise InvalidInput(f"{path}: {error.strerror}") from None
        magic = file.peek(4)
        if magic.startswith(b"\xd0\xcf\x11\xe0"):
            raise InvalidInput(f"{path} is an old or encrypted workbook; save the table as CSV or xlsx")
        if magic.startswith(b"\x1f\x8b"):
            file = stack.enter_context(gzip.GzipFile(fileobj=file))
        try:
            yield file
        except (gzip.BadGzipFile, zlib.error, EOFError) as error:
            raise InvalidInput(f"{path} is a damaged or incomplete gzip file: {error}") from None


@contextmanager
def _decoded(path: Path, file: Any, encoding: str) -> Iterator[TextIO]:
    try:
        codec = codecs.lookup(encoding).name
        text = io.TextIOWrapper(file, "utf-8-sig" if codec == "utf-8" else codec, newline="")
    except (LookupError, ValueError):
        raise InvalidInput(f"--encoding {shown(encoding)} is not a known text encoding") from None
    try:
        yield text
    except UnicodeEncodeError:
        raise InvalidInput(f"{path} holds half of a Unicode surrogate pair, which is not text") from None
    except UnicodeError:
        raise not_text(path, encoding) from None


def _read_parquet(path: Path, options: FileOptions, file: Any, wanted: Callable[[str], bool]) -> Sheet:
    try:
        parquet = pq.ParquetFile(file)
        headers = [name for name in parquet.schema_arrow.names if not name.startswith("__index_level_")]
        cells = parquet.read([header for header in headers if wanted(header)])
        cells.validate(full=True)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InvalidInput(f"{path} is a damaged or incomplete Parquet file: {shown(str(error))}") from None
    if len(set(headers)) < len(headers):
        raise InvalidInput(f"{path}: two columns are named {shown(max(headers, key=headers.count))}")
    exported = EXPORT_MARK.items() <= (parquet.schema_arrow.metadata or {}).items()
    origin = Origin.EXPORTED if exported else Origin.STRUCTURED
    return Sheet(path, options, origin, headers, cells, np.arange(1, len(cells) + 1))


def _parse(path: Path, text: str, line: int = 1, decode: Callable[[str], Any] = json.loads) -> Any:
    try:
        return decode(text)
    except json.JSONDecodeError as error:
        place = f"{path}, line {line + error.lineno - 1}, character {error.colno}"
        raise InvalidInput(f"{place}: not valid JSON ({error.msg})") from None
    except (ValueError, RecursionError):
        raise InvalidInput(f"{path}, line {line}: the JSON is too deep, or a number in it too long") from None


def _json_lines(path: Path, lines: Iterable[str]) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(lines, 1):
        if (text := line.rstrip()) == "{":
            raise InvalidInput(f"{path}, line {number}: write one JSON object a line, or one list of them")
        if text:
            yield number, _parse(path, text, number)


def _read_records(
    path: Path, options: FileOptions, records: Iterator[tuple[int, Any]], wanted: Callable[[str], bool]
) -> Sheet:
    headers: dict[str, bool] = {}  # In order of first sight, and whether each is wanted.
    chunks: dict[str, list[pa.Array]] = {}
    named: dict[str, list[Any]] = {}
    rows = [np.empty(0, np.int64)]
    while batch := list(islice(records, _BATCH_ROWS)):
        numbers, objects = zip(*batch, strict=True)
        for number, record in batch:
            if not isinstance(record, dict):
                raise InvalidInput(f"{path}, row {number}: {shown(record)} is not a JSON object")
        for key in dict.fromkeys(chain.from_iterable(objects)):
            if key not in headers:
                headers[key] = wanted(key)
                if headers[key]:
                    before = sum(map(len, rows))
                    chunks[key], named[key] = [pa.nulls(before, pa.string())], [np.zeros(before, np.bool_)]
        for key, column in chunks.items():
            column.append(pa.array([as_cell(record.get(key)) for record in objects], pa.string()))
            named[key].append(np.array([key in record for record in objects]))
        rows.append(np.array(numbers))
    all_rows = np.concatenate(rows)
    cells = pa.table({key: pa.chunked_array(column) for key, column in chunks.items()})
    omitted = {key: all_rows[~np.concatenate(parts)] for key, parts in named.items()}
    return Sheet(path, options, Origin.STRUCTURED, list(headers), cells, all_rows, omitted)
