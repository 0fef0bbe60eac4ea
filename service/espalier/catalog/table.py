"""The catalog in memory: flat columns addressed by row number, with no Python object per item."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from espalier.arrays import Bools, Ints
from espalier.catalog.columns import (
    COLUMNS,
    Column,
    IdColumn,
    ListColumn,
    Rows,
    TextColumn,
    VariantIdColumn,
    contiguous,
    read_column,
)
from espalier.catalog.journal import Journal
from espalier.catalog.schema import PARENT, VARIANT_ID, Kind, Schema, shown
from espalier.catalog.strings import StringPool, pack, with_room, writable
from espalier.catalog.values import DAY, Value
from espalier.catalog.variants import Variants
from espalier.catalog.word_index import WordIndex
from espalier.errors import InvalidInput

TOMBSTONE_LIFE = 30 * DAY
DELETE = "_delete"  # The field whose clock dates a tombstone.
RENEWED = "_renewed"  # A clock with no field: when a restock last named a deleted item.
SIDS = "_sid"  # A hidden column, which exists once a change has given a SID.

_CHUNK_ROWS = 1 << 18  # Keeps each Arrow chunk's text within 32-bit offsets.


class Catalog:
    """New IDs append rows, and no row moves or vanishes.

    One thread writes, through `apply_changes` and `declare`. Others may read meanwhile, and see each cell
    either before or after a change.
    """

    def __init__(
        self,
        ids: StringPool,
        available: Bools,
        deleted: Bools,
        columns: dict[str, Column],
        clocks: Mapping[str, Ints],
        stock: str | None,
        variants: Variants | None = None,
    ) -> None:
        """The arrays are kept as they are, and may have room to spare."""
        self._ids = ids
        self._available, self._deleted = writable(available), writable(deleted)
        self.columns = columns
        # When each field of each row last changed, or 0. A field has no array until its first change.
        self.clocks = {field: writable(clock) for field, clock in clocks.items()}
        self.schema = Schema({name: column.kind for name, column in columns.items() if name != SIDS}, stock)
        self.variants = variants  # None until there is a variant.
        self.journal = Journal()
        self.words: dict[str, WordIndex] = {}  # By attribute. They come from a version or `index_words`.
        self._indexing = threading.Lock()

    @classmethod
    def from_arrow(cls, table: pa.Table) -> Self:
        """From a text column `id`, attributes, and perhaps `_parent` and `available`, where null is true."""
        schema = Schema.of(table)
        columns = {name: read_column(table, name, kind) for name, kind in schema.items()}
        available = np.ones(len(table), np.bool_)
        if "available" in table.column_names:
            available = _flags(table, "available", null=True)
        catalog = cls(_read_ids(table), available, np.zeros(len(table), np.bool_), columns, {}, schema.stock)
        if PARENT in table.column_names and table[PARENT].null_count < len(table):
            catalog._read_parents(table[PARENT])
        return catalog

    def to_arrow(self, rows: Ints | None = None, attributes: Iterable[str] | None = None) -> pa.Table:
        """`rows` with `attributes`, by default all of each. A deleted item is there too, unavailable.

        A variant has only its own values. If the catalog has variants, the last column is `_parent`.
        """
        rows = np.arange(len(self)) if rows is None else rows
        shown = self.schema.only(attributes)
        schema, batches = shown.arrow, []
        for start in range(0, len(rows), _CHUNK_ROWS):
            chunk = rows[start : start + _CHUNK_ROWS]
            ids, *values = (column.to_arrow(column.at(chunk)) for column in map(self.column, ["id", *shown]))
            batches.append(pa.record_batch([ids, self._available[chunk], *values], schema=schema))
        table = pa.Table.from_batches(batches, schema)
        if self.variants is None:
            return table
        return table.append_column(PARENT, self.id_column.to_arrow(self.variants.parents[rows]))

    def export(self) -> pa.Table:
        """The items in order of ID, such that a catalog made from them would offer the same."""
        rows = np.argsort(self.id_rank())
        deleted = self._deleted[: len(rows)]
        table = self.to_arrow(rows := rows[~deleted[rows]])
        if self.variants is None:
            return table
        # A table cannot say that a product has had variants, so one that has lost them all is unavailable.
        sold = self.variants.any_offer(~deleted)[rows] | ~self.is_product(rows)
        return table.set_column(1, table.field(1), pc.and_(table["available"], pa.array(sold)))

    def __len__(self) -> int:
        return len(self._ids)

    @property
    def available(self) -> Bools:
        """False for every deleted item."""
        return self._available[: len(self._ids)]

    @property
    def deleted(self) -> Bools:
        return self._deleted[: len(self._ids)]

    @property
    def live_products(self) -> Bools:
        """For each row, whether it is a product that is not deleted."""
        present = ~self.deleted
        return present & self.is_product(slice(0, len(present)))

    @property
    def nbytes(self) -> int:
        size = len(self)
        columns = sum(column.nbytes(size) for column in list(self.columns.values()))
        return (
            self._ids.nbytes
            + columns
            + sum(index.nbytes for index in list(self.words.values()))
            + (self.variants.nbytes if self.variants else 0)
            + size * (2 + 8 * len(self.clocks))
        )

    @property
    def id_column(self) -> IdColumn:
        return IdColumn(self._ids)

    def column(self, name: str) -> Column:
        if name == VARIANT_ID:
            return VariantIdColumn(self._ids)
        return self.id_column if name == "id" else self.columns[name]

    def is_product(self, rows: Rows) -> Bools:
        return self.variants.parents[rows] < 0 if self.variants else np.ones_like(self._deleted[rows])

    def products(self, rows: Ints) -> Ints:
        """The product of each row, which for a product is itself."""
        return self.variants.products(rows) if self.variants else rows

    def offers(self, rows: Ints, among: Ints | None = None) -> tuple[Ints, Ints]:
        """As `Variants.offers`. Without variants, each row is its own offer, and `among` is not read."""
        return self.variants.offers(rows, among) if self.variants else (rows, np.arange(len(rows)))

    def rows(self, ids: Sequence[str]) -> Ints:
        """The int64 row of each ID, or -1. A deleted item still has its row."""
        return self._ids.find(pack(ids))

    def ids(self, rows: Ints) -> list[str]:
        return list(map(bytes.decode, self._ids.get(np.asarray(rows))))

    def values(self, rows: Ints, names: Sequence[str]) -> list[dict[str, Any]]:
        """The named attributes of each row, ready for JSON. A variant's are filled in from its product."""
        products = self.variants.products(rows) if self.variants else None
        records: list[dict[str, Any]] = [{} for _ in range(len(rows))]
        for name in names:
            column = self._attribute(name)
            for record, value in zip(records, column.to_json(column.filled(rows, products)), strict=True):
                record[name] = value
        return records

    def groups(self, name: str, rows: Ints) -> list[float | None]:
        """A number for each row, equal where the attribute is, or None for null."""
        column = self._attribute(name)
        cells = column.at(rows)
        return [
            cell if there else None for cell, there in zip(cells.tolist(), column.present(cells), strict=True)
        ]

    def set_by_variants(self, name: str) -> bool:
        """Whether a variant that is not deleted has its own value of this attribute."""
        column, rows = self._attribute(name), slice(0, len(self))
        return bool((column.present(column.at(rows)) & ~self.is_product(rows) & ~self._deleted[rows]).any())

    def id_rank(self) -> Ints:
        """Each row's int32 place in the order of ID bytes."""
        order = pc.sort_indices(self._ids.to_arrow()).to_numpy().view(np.int64)
        rank = np.empty(len(order), np.int32)
        rank[order] = np.arange(len(order), dtype=np.int32)
        return rank

    def expired(self, now: int) -> Bools:
        """The tombstones that have outlived their 30 days."""
        expired = self.deleted.copy()
        for field in self.clocks.keys() & {DELETE, RENEWED, "available"}:
            expired &= self.clocks[field][: len(self)] < now - TOMBSTONE_LIFE
        if self.variants:  # A product's row lasts for as long as a variant names it.
            parents = self.variants.parents[: len(self)]
            expired[parents[parents >= 0]] = False
        return expired

    def take(self, rows: Ints) -> Self:
        """A table of distinct `rows`, in that order, with their clocks, tombstones and indexes of words."""
        taken = type(self)(
            StringPool.of(self._ids.to_arrow().take(pa.array(rows, pa.int64()))),
            self._available[rows],
            self._deleted[rows],
            {name: column.take(rows) for name, column in self.columns.items()},
            {field: clock[rows] for field, clock in self.clocks.items()},
            self.schema.stock,
            self.variants.take(rows) if self.variants else None,
        )
        for name, column in taken.text_columns().items():
            if index := self.word_index(name):
                taken.words[name] = index.take(rows, len(self), column)
        return taken

    def text_columns(self, attributes: Iterable[str] | None = None) -> dict[str, TextColumn]:
        """The text and list attributes among `attributes`, by default among all."""
        names = self.schema if attributes is None else attributes
        return {name: column for name in names if isinstance(column := self.columns.get(name), TextColumn)}

    def word_index(self, name: str) -> WordIndex | None:
        """None if the attribute has had none since it got its kind."""
        index = self.words.get(name)
        return index if index and index.column is self.columns[name] else None

    def index_words(self, attributes: Iterable[str] | None = None) -> None:
        """Make the indexes that are missing, and bring the others up to date. Safe on any thread."""
        with self._indexing:
            for name, column in self.text_columns(attributes).items():
                index = self.word_index(name)
                if index is None or self.journal.touched([name], index.made_at):
                    # The revision comes before the cells are read, so that changes meanwhile are followed.
                    revision = self.journal.revision
                    self.words[name] = (index or WordIndex.empty(column)).updated(revision, len(self))

    def declare(self, schema: Schema) -> None:
        """Add the attributes that are new. One whose kind differs starts again, null and with no clocks."""
        declared = Schema({**self.schema, **schema}, schema.stock)
        for name, kind in declared.items():
            if self.schema.get(name) is not kind:
                self.columns[name] = COLUMNS[kind].blank(len(self))
                self.clocks.pop(name, None)
        if declared != self.schema:
            self.schema = declared  # Last, so that a reader who sees the new schema sees its columns.

    def row_for(self, id: str) -> int:
        """The ID's row. An unknown ID gets one, which counts as deleted until a change makes it an item."""
        if (row := int(self.rows([id])[0])) >= 0:
            return row
        row = len(self)
        if row == len(self._available):
            self._available = with_room(self._available, row)
        if row == len(self._deleted):
            self._deleted = with_room(self._deleted, row)
        for field, clock in self.clocks.items():
            if row == len(clock):
                self.clocks[field] = with_room(clock, row)
        for column in self.columns.values():
            if row == len(column.cells):
                column.cells = with_room(column.cells, row)
            column.set(row, None)
        if self.variants:
            self.variants.append(row)
        self._deleted[row] = True
        return self._ids.intern(id.encode())  # Last, because this is what shows the row to other threads.

    def clock(self, row: int, field: str) -> int:
        """When a change last set this field, or 0."""
        clock = self.clocks.get(field)
        return 0 if clock is None else clock.item(row)

    def write(self, row: int, field: str, value: Value, time: int | None) -> None:
        """Set an attribute, `available`, PARENT, DELETE or SIDS, and its clock unless `time` is None."""
        if field == "available":
            self._available[row] = value
        elif field == DELETE:
            self._deleted[row] = value
        elif field == PARENT and (self.variants or value is not None):
            parent = self.row_for(value) if isinstance(value, str) else -1
            self.variants = self.variants or Variants.of(np.full(len(self), -1))
            self.variants.move(row, parent)
        elif field in self.columns:
            self.columns[field].set(row, value)
        elif field == SIDS and value is not None:
            self.columns[SIDS] = ListColumn.blank(len(self))
            self.columns[SIDS].set(row, value)
        if time is not None:
            self.date(row, field, time)

    def date(self, row: int, field: str, time: int) -> None:
        if field not in self.clocks:
            self.clocks[field] = with_room(np.zeros(0, np.int64), len(self))
        self.clocks[field][row] = time

    def date_sell_outs(self, time: int) -> None:
        """Date those that came with the table, so that an older restock loses to them."""
        if len(rows := np.flatnonzero(~self.available & ~self.deleted)):
            clock = self.clocks.setdefault("available", with_room(np.zeros(0, np.int64), len(self)))
            clock[rows[clock[rows] == 0]] = time

    def _read_parents(self, parents: pa.ChunkedArray) -> None:
        if Kind.of(parents.type) is not Kind.TEXT:
            raise InvalidInput(f"column {PARENT!r} must hold the IDs of products, as text")
        named = contiguous(parents).cast(pa.large_binary())
        missing = named.filter(pc.invert(pc.is_in(named, self._ids.to_arrow()))).drop_null().unique()
        for id in missing.to_pylist():
            if not id:
                raise InvalidInput(f"column {PARENT!r} has an empty ID; a product has null there")
            self.row_for(id.decode())
        rows = pc.index_in(named, self._ids.to_arrow()).fill_null(-1).to_numpy()
        self.variants = Variants.of(np.append(rows, np.full(len(missing), -1)))
        if len(nested := np.flatnonzero(self.variants.split & (self.variants.parents >= 0))):
            raise InvalidInput(f"{shown(self.ids(nested)[0])} is a variant, so it cannot have variants")

    def _attribute(self, name: str) -> Column:
        self.schema.kind(name)
        return self.columns[name]


def _read_ids(table: pa.Table) -> StringPool:
    if "id" not in table.column_names or Kind.of(table["id"].type) is not Kind.TEXT:
        raise InvalidInput("items need a text column named 'id'")
    ids = contiguous(table["id"]).cast(pa.large_binary())
    if ids.null_count or pc.min(pc.binary_length(ids)).as_py() == 0:
        raise InvalidInput("an item has no ID")
    try:
        return StringPool.of(ids)
    except InvalidInput as error:
        raise InvalidInput(f"the ID {error}") from None


def _flags(table: pa.Table, name: str, null: bool) -> Bools:
    if table[name].type != pa.bool_():
        raise InvalidInput(f"column {name!r} must hold true or false")
    return np.asarray(table[name].fill_null(null).to_numpy())
