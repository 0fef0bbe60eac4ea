"""The catalog in memory: flat columns addressed by row number, with no Python object per item."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from espalier.arrays import Bools, Ints
from espalier.catalog.columns import COLUMNS, Column, IdColumn, TextColumn, contiguous, read_column
from espalier.catalog.journal import Journal
from espalier.catalog.schema import Kind, Schema
from espalier.catalog.stock import QUANTITY_NAMES, quantity_behind
from espalier.catalog.strings import StringPool, pack, with_room
from espalier.catalog.values import DAY, Value
from espalier.errors import Damaged, InvalidInput

TOMBSTONE_LIFE = 30 * DAY
DELETE = "_delete"  # The field whose clock dates a tombstone.
RENEWED = "_renewed"  # A clock with no field: when a restock last named a deleted item.
SID = "_sid"  # A hidden text column, "SID_MAP 1,2,3", that exists once a change has given a SID.

FILE, FORMAT = "items.arrow", 2
_CLOCK = "_clock:"
_CHUNK_ROWS = 1 << 18  # Keeps each Arrow chunk's text within 32-bit offsets.


class ItemTable:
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
    ) -> None:
        size = len(ids)
        self._ids = ids
        self._available = with_room(available, size)
        self._deleted = with_room(deleted, size)
        self._columns = columns
        # When each field of each row last changed, or 0. A field has no array until its first change.
        self._clocks = {field: with_room(clock, size) for field, clock in clocks.items()}
        self.schema = Schema({name: column.kind for name, column in columns.items() if name != SID}, stock)
        self.journal = Journal()

    @classmethod
    def from_arrow(cls, table: pa.Table) -> Self:
        """Items from a text column `id`, attributes, and perhaps `available`, where a null is true."""
        schema = Schema.of(table)
        columns = {name: read_column(table, name, kind) for name, kind in schema.items()}
        available = np.ones(len(table), np.bool_)
        if "available" in table.column_names:
            available = _flags(table, "available", null=True)
        return cls(_read_ids(table), available, np.zeros(len(table), np.bool_), columns, {}, schema.stock)

    def to_arrow(self, rows: Ints | None = None, attributes: Iterable[str] | None = None) -> pa.Table:
        """`rows` with `attributes`, by default all of each. A deleted item is there too, unavailable."""
        rows = np.arange(len(self)) if rows is None else rows
        shown = self.schema.only(attributes)
        schema, batches = shown.arrow, []
        for start in range(0, len(rows), _CHUNK_ROWS):
            chunk = rows[start : start + _CHUNK_ROWS]
            ids, *values = (column.to_arrow(column.at(chunk)) for column in map(self.column, ["id", *shown]))
            batches.append(pa.record_batch([ids, self._available[chunk], *values], schema=schema))
        return pa.Table.from_batches(batches, schema)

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
    def nbytes(self) -> int:
        size = len(self)
        columns = sum(column.nbytes(size) for column in list(self._columns.values()))
        return self._ids.nbytes + columns + size * (2 + 8 * len(self._clocks))

    def column(self, name: str) -> Column:
        return IdColumn(self._ids) if name == "id" else self._columns[name]

    def rows(self, ids: Sequence[str]) -> Ints:
        """The int64 row of each ID, or -1. A deleted item still has its row."""
        return self._ids.find(pack(ids))

    def ids(self, rows: Ints) -> list[str]:
        return list(map(bytes.decode, self._ids.get(np.asarray(rows))))

    def values(self, rows: Ints, names: Sequence[str]) -> list[dict[str, Any]]:
        """The named attributes of each row, ready for JSON."""
        records: list[dict[str, Any]] = [{} for _ in range(len(rows))]
        for name in names:
            column = self._attribute(name)
            for record, value in zip(records, column.to_json(column.at(rows)), strict=True):
                record[name] = value
        return records

    def groups(self, name: str, rows: Ints) -> Ints:
        """An int64 per row, equal where the attribute is, and -1 for null. Numbers hold within one call."""
        column = self._attribute(name)
        cells = column.at(rows)
        if column.kind in (Kind.NUMBER, Kind.TIME):
            return np.where(column.present(cells), np.unique(cells, return_inverse=True)[1], -1)
        return cells.astype(np.int64)

    def id_rank(self) -> Ints:
        """Each row's int32 place in the order of ID bytes."""
        order = pc.sort_indices(self._ids.to_arrow()).to_numpy().view(np.int64)
        rank = np.empty(len(order), np.int32)
        rank[order] = np.arange(len(order), dtype=np.int32)
        return rank

    def given_sids(self, rows: Ints, sid_map: str, depth: int) -> Ints:
        """int32 [rows, depth], padded with -1: the SIDs that changes gave for `sid_map`, where they fit."""
        sids = np.full((len(rows), depth), -1, np.int32)
        if (column := self._columns.get(SID)) is not None:
            cells = column.at(rows)
            given = np.flatnonzero(column.present(cells))
            for place, text in zip(given, column.to_json(cells[given]), strict=True):
                name, _, spelled = text.rpartition(" ")
                codes = spelled.split(",")
                if name == sid_map and len(codes) <= depth:
                    sids[place, : len(codes)] = codes
        return sids

    def expired(self, now: int) -> Bools:
        """The tombstones that have outlived their 30 days."""
        expired = self.deleted.copy()
        for field in self._clocks.keys() & {DELETE, RENEWED, "available"}:
            expired &= self._clocks[field][: len(self)] < now - TOMBSTONE_LIFE
        return expired

    def take(self, rows: Ints) -> Self:
        """A table of distinct `rows`, in that order, with their clocks and tombstones."""
        return type(self)(
            StringPool(self._ids.to_arrow().take(pa.array(rows, pa.int64()))),
            self._available[rows],
            self._deleted[rows],
            {name: column.take(rows) for name, column in self._columns.items()},
            {field: clock[rows] for field, clock in self._clocks.items()},
            self.schema.stock,
        )

    def declare(self, schema: Schema) -> None:
        """Add the attributes that are new. One whose kind differs starts again, null and with no clocks."""
        declared = Schema({**self.schema, **schema}, schema.stock)
        for name, kind in declared.items():
            if self.schema.get(name) is not kind:
                self._columns[name] = COLUMNS[kind].blank(len(self))
                self._clocks.pop(name, None)
        if declared != self.schema:
            self.schema = declared  # Last, so that a reader who sees the new schema sees its columns.

    def append(self, id: str) -> int:
        """Add a row for an unknown ID. It counts as deleted until a change makes it an item."""
        row = len(self)
        if row == len(self._available):
            self._available, self._deleted = with_room(self._available, row), with_room(self._deleted, row)
        for field, clock in self._clocks.items():
            if row == len(clock):
                self._clocks[field] = with_room(clock, row)
        for column in self._columns.values():
            if row == len(column.cells):
                column.cells = with_room(column.cells, row)
            column.set(row, None)
        self._deleted[row] = True
        return self._ids.intern(id.encode())  # Last, because this is what shows the row to other threads.

    def clock(self, row: int, field: str) -> int:
        """When a change last set this field, or 0."""
        clock = self._clocks.get(field)
        return 0 if clock is None else clock.item(row)

    def write(self, row: int, field: str, value: Value, time: int | None) -> None:
        """Set an attribute, `available`, DELETE or SID, and its clock unless `time` is None."""
        if field == "available":
            self._available[row] = value
        elif field == DELETE:
            self._deleted[row] = value
        elif field in self._columns:
            self._columns[field].set(row, value)
        elif field == SID and value is not None:
            self._columns[SID] = TextColumn.blank(len(self))
            self._columns[SID].set(row, value)
        if time is not None:
            self.date(row, field, time)

    def date(self, row: int, field: str, time: int) -> None:
        if field not in self._clocks:
            self._clocks[field] = with_room(np.zeros(0, np.int64), len(self))
        self._clocks[field][row] = time

    def save(self, folder: Path) -> None:
        """Write one Arrow IPC file into an existing folder."""
        size = len(self)
        arrays = {
            "id": self._ids.to_arrow().view(pa.large_string()),
            "available": self.available,
            DELETE: self.deleted,
            **{name: column.to_stored(column.cells[:size]) for name, column in self._columns.items()},
            **{_CLOCK + field: clock[:size] for field, clock in self._clocks.items()},
        }
        table = pa.table(arrays, metadata={b"format": str(FORMAT), **self.schema.metadata})
        with pa.OSFile(str(folder / FILE), "wb") as file, pa.ipc.new_file(file, table.schema) as writer:
            writer.write_table(table)

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read what `save` wrote. Checksums are the folder's affair; this checks all that kernels rely on."""
        try:
            with pa.memory_map(str(folder / FILE)) as file:
                table = pa.ipc.open_file(file).read_all()
                table.validate(full=True)
                return cls._from_stored(table)
        except (OSError, ValueError, KeyError, pa.ArrowException) as error:
            cause = " ".join(str(error).split())
            raise Damaged(f"{folder / FILE} is not a sound item table: {cause}") from None

    @classmethod
    def _from_stored(cls, table: pa.Table) -> Self:
        if (found := int((table.schema.metadata or {}).get(b"format", 0))) not in range(1, FORMAT + 1):
            raise InvalidInput(f"its format is {found}, and this release reads up to {FORMAT}")
        clocked = [name for name in table.column_names if name.startswith(_CLOCK)]
        if any(table[name].type != pa.int64() or table[name].null_count for name in clocked):
            raise InvalidInput("a clock is not a whole number")
        hidden = [name for name in (DELETE, SID) if name in table.column_names]
        schema = Schema.of(table.drop_columns(clocked + hidden))
        kinds = dict(schema)
        if SID in hidden:
            kinds[SID] = Kind.TEXT
            spelled = pc.match_substring_regex(table[SID].cast(pa.large_string()), r" \d{1,9}(,\d{1,9})*$")
            if not pc.all(spelled, min_count=0).as_py():
                raise InvalidInput("a SID is not a list of codes")
        deleted = _flags(table, DELETE, null=False)
        return cls(
            _read_ids(table),
            _flags(table, "available", null=False) & ~deleted,
            deleted,
            {name: read_column(table, name, kind) for name, kind in kinds.items()},
            {name.removeprefix(_CLOCK): table[name].to_numpy() for name in clocked},
            schema.stock if found > 1 else _stock_of_format_1(table, schema),
        )

    def _attribute(self, name: str) -> Column:
        self.schema.kind(name)
        return self._columns[name]


def _stock_of_format_1(table: pa.Table, schema: Schema) -> str | None:
    """Format 1 did not record the stock attribute, but the rows whose stock never changed still show it."""
    unchanged = ~_flags(table, DELETE, null=False)
    for name in {_CLOCK + field for field in ("available", *QUANTITY_NAMES)} & {*table.column_names}:
        unchanged &= table[name].to_numpy() == 0
    quantities = [name for name in QUANTITY_NAMES if name in schema]
    return quantity_behind(table.select(["available", *quantities]).filter(unchanged), quantities)


def _read_ids(table: pa.Table) -> StringPool:
    if "id" not in table.column_names or Kind.of(table["id"].type) is not Kind.TEXT:
        raise InvalidInput("items need a text column named 'id'")
    ids = contiguous(table["id"]).cast(pa.large_binary())
    if ids.null_count or pc.min(pc.binary_length(ids)).as_py() == 0:
        raise InvalidInput("an item has no ID")
    try:
        return StringPool(ids)
    except InvalidInput as error:
        raise InvalidInput(f"the ID {error}") from None


def _flags(table: pa.Table, name: str, null: bool) -> Bools:
    if table[name].type != pa.bool_():
        raise InvalidInput(f"column {name!r} must hold true or false")
    return np.asarray(table[name].fill_null(null).to_numpy())
