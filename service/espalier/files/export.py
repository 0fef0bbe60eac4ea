"""Writes a catalog so that reading it back, against its schema, gives the same table."""

import csv
import gzip
import io
import json
import re
import secrets
import sys
import unicodedata
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from espalier.catalog.schema import PARENT
from espalier.errors import InvalidInput
from espalier.files.cells import ERROR, NO_BREAK, NULL, split_list
from espalier.files.sources import EXPORT_MARK, as_cell

_FORMATS = (".csv", ".tsv", ".jsonl", ".parquet")
_BATCH_ROWS = 1 << 13
_ERROR = re.compile(ERROR, re.IGNORECASE)
_FORMULA = re.compile(r"[-=+@]")


def write_items(table: pa.Table, path: Path | None = None) -> None:
    """Write in the format that `path` ends in, whole or not at all. With no path, JSON Lines go to stdout."""
    if path is None:
        _write(table, ".jsonl", sys.stdout.buffer)
        return
    name = path.name.lower()
    format = Path(name.removesuffix(".gz")).suffix
    if format not in _FORMATS:
        raise InvalidInput(f"{path} must end in {', '.join(_FORMATS)}, or one of those and .gz")
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with gzip.open(draft, "wb", 6) if name.endswith(".gz") else draft.open("wb") as file:
            _write(table, format, file)
        draft.replace(path)
    except OSError as error:
        raise InvalidInput(f"{path}: {error.strerror or error}") from None
    finally:
        draft.unlink(missing_ok=True)


def _write(table: pa.Table, format: str, file: Any) -> None:
    if format == ".parquet":
        pq.write_table(table.replace_schema_metadata(EXPORT_MARK), file)
        return
    text = io.TextIOWrapper(file, "utf-8", newline="")
    if format == ".jsonl":
        encode = json.JSONEncoder(ensure_ascii=False, default=_iso).encode
        text.writelines(encode(item) + "\n" for item in _items(table))
    else:
        writer = csv.writer(text, delimiter="," if format == ".csv" else "\t")
        writer.writerow(map(_inert, table.column_names))
        writer.writerows([_cell(item, name, table) for name in item] for item in _items(table))
    text.detach()


def _items(table: pa.Table) -> Iterator[dict[str, Any]]:
    for batch in table.to_batches(_BATCH_ROWS):
        yield from batch.to_pylist()


def _iso(time: datetime) -> str:
    return time.isoformat().replace("+00:00", "Z")


def _cell(item: dict[str, Any], name: str, table: pa.Table) -> str | None:
    match value := item[name]:
        case str() if name in ("id", PARENT):
            return _inert(value)
        case [] if item.get(PARENT) is not None:  # A variant's blank cell stands for its product's list.
            return "[]"
        case None:
            return "null" if pa.types.is_list(table.schema.field(name).type) else None
        case str():
            return value if value and _is_plain(value) else _wrapped(value)
        case list():
            joined = "|".join(value)
            plain = _is_plain(joined) and split_list(joined) == value
            return joined if plain else as_cell(value)
        case datetime():
            return _iso(value)
    return as_cell(value)


def _inert(name: str) -> str:
    """An ID or a header, which is read byte for byte, in a form that a spreadsheet does not run."""
    return _wrapped(name) if _FORMULA.match(name.lstrip()) else name


def _wrapped(text: str) -> str:
    return '="' + text.replace('"', '""') + '"'


def _is_plain(text: str) -> bool:
    """Whether our reader keeps `text` as it is, and a spreadsheet would not run it as a formula."""
    kept = text == text.strip() and unicodedata.is_normalized("NFC", text) and NO_BREAK not in text
    return kept and text not in NULL and not _ERROR.fullmatch(text) and not _FORMULA.match(text)
