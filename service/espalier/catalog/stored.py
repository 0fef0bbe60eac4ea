"""The catalog as a file, laid out as it is in memory.

It is mapped copy-on-write, so processes on one host share every page that no change has touched.
"""

import json
import mmap
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from espalier.catalog.columns import COLUMNS, Column, ListColumn, TextColumn, read_column
from espalier.catalog.given_sids import SPELLING
from espalier.catalog.schema import Kind, Schema
from espalier.catalog.stock import QUANTITY_NAMES, quantity_behind
from espalier.catalog.stored_words import load_words, save_words
from espalier.catalog.strings import StringPool
from espalier.catalog.table import DELETE, SIDS, Catalog
from espalier.catalog.variants import Variants
from espalier.errors import Damaged

FILE, FORMAT = "items.arrow", 2

_CLOCK = "_clock:"
_POOL_ARRAYS = ("data", "offsets", "slots", "state")
# What arrives before the next version goes into spare room. Past that, an array is copied.
_ROOM_SHARE, _LEAST_ROOM = 32, 256


def save_catalog(catalog: Catalog, folder: Path) -> None:
    """Write an Arrow file of one row, in which each column's one cell is a whole array. Then the words."""
    size = len(catalog)
    arrays: dict[str, NDArray[Any]] = {
        "cells:available": catalog.available,
        f"cells:{DELETE}": catalog.deleted,
    }
    arrays |= {f"cells:{name}": column.cells[:size] for name, column in catalog.columns.items()}
    if catalog.variants:
        arrays |= {
            "variants:parents": catalog.variants.parents[:size],
            "variants:split": catalog.variants.split[:size],
        }
    arrays |= {f"clock:{field}": clock[:size] for field, clock in catalog.clocks.items()}
    for name, column in {"id": catalog.id_column, **catalog.columns}.items():
        if isinstance(column, TextColumn):
            arrays |= {f"{part}:{name}": array for part, array in column.pool.arrays().items()}
    cells = {}
    for name, array in arrays.items():
        room = 0 if name.startswith(("slots:", "state:")) else len(array) // _ROOM_SHARE + _LEAST_ROOM
        values = np.pad(array.view(np.uint8) if array.dtype == np.bool_ else array, (0, room))
        cells[name] = pa.LargeListArray.from_arrays([0, len(values)], values)
    schema = {"attributes": catalog.schema.to_json(), "stock": catalog.schema.stock}
    table = pa.table(cells, metadata={"format": str(FORMAT), "schema": json.dumps(schema)})
    with pa.OSFile(str(folder / FILE), "wb") as file, pa.ipc.new_file(file, table.schema) as writer:
        writer.write_table(table)
    save_words(catalog, folder)


def load_catalog(folder: Path) -> Catalog:
    """The folder's manifest has the checksum. This checks all that kernels rely on."""
    try:
        with (folder / FILE).open("rb") as file:
            mapped = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8)
        table = pa.ipc.open_file(pa.py_buffer(mapped)).read_all()
        table.validate(full=True)
        if (found := int((table.schema.metadata or {}).get(b"format", 0))) not in (1, FORMAT):
            raise ValueError(f"its format is {found}, and this release reads up to {FORMAT}")
        catalog = _from_format_1(table) if found == 1 else _from_arrays(table, mapped)
        if SIDS in catalog.columns:
            spelled = pc.list_flatten(
                catalog.columns[SIDS].to_arrow(catalog.columns[SIDS].cells[: len(catalog)])
            )
            if not pc.all(pc.match_substring_regex(spelled, SPELLING), min_count=0).as_py():
                raise ValueError("a SID is not a list of codes")
    except (OSError, ValueError, LookupError, TypeError, AttributeError, pa.ArrowException) as error:
        cause = " ".join(str(error).split())
        raise Damaged(f"{folder / FILE} is not a sound catalog: {cause}") from None
    load_words(catalog, folder)
    return catalog


def _from_arrays(table: pa.Table, mapped: NDArray[np.uint8]) -> Catalog:
    def array(name: str) -> NDArray[Any]:
        # Arrow's own view is read-only, so the same bytes are taken from the mapping.
        view = table[name].chunk(0).values.to_numpy()
        start = view.ctypes.data - mapped.ctypes.data
        if not (0 <= start <= len(mapped) - view.nbytes and view.flags.aligned):
            raise ValueError(f"{name} is not a plain array")
        return np.frombuffer(mapped.data, view.dtype, len(view), start)

    def pool(name: str) -> StringPool:
        return StringPool.from_arrays(*(array(f"{part}:{name}") for part in _POOL_ARRAYS))

    def column(name: str, kind: Kind) -> Column:
        make, cells = COLUMNS[kind], array(f"cells:{name}")
        made = make(cells, pool(name)) if issubclass(make, TextColumn) else make(cells)
        made.check(len(ids))
        return made

    stored, ids = json.loads(table.schema.metadata[b"schema"]), pool("id")
    ids.to_arrow().view(pa.large_string()).validate(full=True)
    schema = Schema(stored["attributes"], stored["stock"])
    kinds = {**schema, SIDS: Kind.LIST} if f"cells:{SIDS}" in table.column_names else schema
    available, deleted = array("cells:available"), array(f"cells:{DELETE}")
    clocks = {name[6:]: array(name) for name in table.column_names if name.startswith("clock:")}
    if any(flags.dtype != np.uint8 or len(flags) < len(ids) for flags in (available, deleted)):
        raise ValueError("the flags have the wrong type or length")
    if (available[: len(ids)].astype(np.int16) + deleted[: len(ids)]).max(initial=0) > 1:
        raise ValueError("an item is both deleted and available")
    if any(clock.dtype != np.int64 or len(clock) < len(ids) for clock in clocks.values()):
        raise ValueError("a clock has the wrong type or length")
    columns = {name: column(name, kind) for name, kind in kinds.items()}
    has_variants = "variants:parents" in table.column_names
    variants = (
        _variants(array("variants:parents"), array("variants:split"), len(ids)) if has_variants else None
    )
    return Catalog(
        ids, available.view(np.bool_), deleted.view(np.bool_), columns, clocks, schema.stock, variants
    )


def _variants(parents: NDArray[Any], split: NDArray[Any], size: int) -> Variants:
    if parents.dtype != np.int32 or split.dtype != np.uint8 or not size <= len(parents) == len(split):
        raise ValueError("the variants' arrays have the wrong type or length")
    if ((parents[:size] < -1) | (parents[:size] >= size) | (split[:size] > 1)).any():
        raise ValueError("a variant's product is not in the catalog")
    return Variants(parents, split.view(np.bool_), size)


def _from_format_1(table: pa.Table) -> Catalog:
    """A plain table of items, with hidden columns for deletions, clocks, and one given SID each."""
    hidden = [name for name in table.column_names if name.startswith((_CLOCK, DELETE, SIDS))]
    plain = Catalog.from_arrow(table.drop_columns(hidden))
    deleted = table[DELETE].cast(pa.bool_()).fill_null(False).to_numpy()
    clocks = {
        name.removeprefix(_CLOCK): table[name].cast(pa.int64()).fill_null(0).to_numpy()
        for name in hidden
        if name.startswith(_CLOCK)
    }
    if SIDS in hidden:
        given = read_column(table, SIDS, Kind.TEXT)
        times = clocks.get(SIDS, np.zeros(len(table), np.int64)).tolist()
        lists = [
            text and [f"{time} {' '.join(reversed(text.rsplit(' ', 1)))}"]
            for text, time in zip(given.to_json(given.cells), times, strict=True)
        ]
        plain.columns[SIDS] = ListColumn.from_arrow(pa.array(lists, Kind.LIST.arrow))
    # The stock attribute was not recorded, but the rows whose stock never changed still show it.
    quantities = [name for name in QUANTITY_NAMES if name in plain.schema]
    unchanged = ~deleted
    for field in clocks.keys() & {"available", *quantities}:
        unchanged &= clocks[field] == 0
    stock = quantity_behind(plain.to_arrow(np.flatnonzero(unchanged), quantities), quantities)
    return Catalog(plain.id_column.pool, plain.available & ~deleted, deleted, plain.columns, clocks, stock)
