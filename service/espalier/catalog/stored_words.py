"""The indexes of a catalog's words as a file, which processes on one host map and share."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from espalier.catalog import bits
from espalier.catalog.columns import TextColumn
from espalier.catalog.postings import Lists, Postings
from espalier.catalog.table import Catalog
from espalier.catalog.word_index import WordIndex
from espalier.catalog.words import RULES
from espalier.errors import Damaged

FILE, FORMAT = "words.arrow", 1

_ARRAYS = {
    "cells": pa.int32(),
    "words": pa.large_binary(),
    "starts": pa.int64(),
    "rows": pa.int32(),
    "spans": pa.int64(),
    "bits": pa.uint8(),
}
_SCHEMA = pa.schema({"attribute": pa.string()} | {name: pa.large_list(of) for name, of in _ARRAYS.items()})


def save_words(catalog: Catalog, folder: Path) -> None:
    """Write a batch of one row for each text or list attribute, in which each cell is a whole array."""
    catalog.index_words([name for name in catalog.schema if not catalog.word_index(name)])
    schema, size = _SCHEMA.with_metadata({"format": str(FORMAT), "rules": RULES}), len(catalog)
    with pa.OSFile(str(folder / FILE), "wb") as file, pa.ipc.new_file(file, schema) as writer:
        for name, column in catalog.text_columns().items():
            postings = catalog.words[name].whole(size)
            spans = np.array(list(postings.common), np.int64).ravel()
            common = np.array(list(postings.common.values()), np.uint8).ravel()
            arrays = column.cells[:size], *postings.lists, spans, common
            cells = [pa.LargeListArray.from_arrays([0, len(array)], array) for array in arrays]
            writer.write_batch(pa.record_batch([pa.array([name]), *cells], schema=schema))


def load_words(catalog: Catalog, folder: Path) -> None:
    """The file only saves work, so one that is absent, or was made under other rules, is passed over."""
    if not (path := folder / FILE).exists():
        return
    try:
        with pa.memory_map(str(path)) as file:
            table = pa.ipc.open_file(file).read_all()
        if table.schema.metadata != {b"format": str(FORMAT).encode(), b"rules": RULES.encode()}:
            return
        if not table.schema.equals(_SCHEMA):
            raise ValueError("it has the wrong columns")
        table.validate(full=True)
        columns = catalog.text_columns()
        for number, name in enumerate(table["attribute"].to_pylist()):
            arrays = [table[part][number].values for part in _ARRAYS]
            catalog.words[name] = _checked(columns[name], len(catalog), *arrays)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, pa.ArrowException) as error:
        raise Damaged(f"{path} is not a sound index of words: {' '.join(str(error).split())}") from None


def _checked(
    column: TextColumn, size: int, known: pa.Array, words: pa.Array, *numbers: pa.Array
) -> WordIndex:
    cells, starts, rows, spans, common = (array.to_numpy() for array in (known, *numbers))
    if not np.array_equal(cells, column.cells[:size]):
        raise ValueError("it was made for another catalog")
    if words.null_count or not pc.all(pc.less(words[:-1], words[1:]), min_count=0).as_py():
        raise ValueError("its words are out of order")
    if (
        len(starts) != len(words) + 1
        or starts[0]
        or starts[-1] != len(rows)
        or (starts[1:] < starts[:-1]).any()
    ):
        raise ValueError("its words do not fit its rows")
    if len(rows) and rows.view(np.uint32).max() >= size:
        raise ValueError("a row is not in the catalog")
    spans = spans.reshape(-1, 2)
    common = common.reshape(len(spans), bits.width(size))
    if bits.members(np.bitwise_or.reduce(common[:, size // 8 :], axis=0)).max(initial=-1) >= size % 8:
        raise ValueError("a row is not in the catalog")
    by_span = {(first, stop): each for (first, stop), each in zip(spans.tolist(), common, strict=True)}
    return WordIndex(column, cells, 0, Postings(Lists(words, starts, rows), by_span))
