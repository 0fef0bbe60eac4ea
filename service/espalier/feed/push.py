"""What a file sends to the feed: its changes, or its differences from a catalog."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from espalier.arrays import Bools
from espalier.catalog.changes import describes, parse_change
from espalier.catalog.schema import Schema
from espalier.catalog.values import format_time, now_micros

CALL_BYTES = 1 << 20  # Well within the default limit on a body.

Record = dict[str, Any]


@dataclass(frozen=True)
class Effects:
    """What replacing a catalog of `size` items would do to them."""

    size: int
    removed: int
    added: Bools  # These three mark rows of the file.
    restocked: Bools
    sold_out: Bools
    cleared: int  # Items that lose some value,
    cleared_by_attribute: Mapping[str, int]  # and how many lose each.
    dropped: list[str]  # Attributes that have values, and no column in the file.

    def excess(self, share: float) -> str | None:
        """What would be taken from more than `share` of the items, which suggests a broken export."""
        names = ", ".join(self.cleared_by_attribute)
        losses = {
            "remove": self.removed,
            "sell out": int(self.sold_out.sum()),
            f"clear values ({names}) of": self.cleared,
        }
        for verb, count in losses.items():
            if not count <= share * self.size:
                return f"{verb} {count:,} of {self.size:,} items"
        if self.dropped and share < 1:
            return f"clear every {self.dropped[0]}, since it has no such column"
        return None


@dataclass(frozen=True)
class Push:
    table: pa.Table
    named: Mapping[str, Bools]  # For each column but `id`, the rows that set it.
    schema: Schema  # The catalog's, once this file's attributes are declared.
    removed: list[str] = field(default_factory=list)
    added: Bools | None = None  # The rows that are new to the catalog, if the file is a whole one.
    as_of: int | None = None  # When the file was true.

    @property
    def rows(self) -> Bools:
        """The rows that set anything."""
        return np.asarray(np.logical_or.reduce(list(self.named.values())))

    def __len__(self) -> int:
        return int(self.rows.sum()) + len(self.removed)

    def rows_of(self, ids: list[str]) -> Bools:
        return _flags(pc.is_in(self.table["id"], pa.array(ids, pa.string())))

    def only(self, rows: Bools) -> Self:
        return replace(self, named={name: named & rows for name, named in self.named.items()})

    def records(self) -> Iterator[Record]:
        """Deletions come last, so that a push which breaks off has removed nothing too early."""
        rows = np.flatnonzero(self.rows)
        for start in range(0, len(rows), 10_000):
            chunk = rows[start : start + 10_000]
            records = [{"id": id} for id in self.table["id"].take(chunk).to_pylist()]
            for name, named in self.named.items():
                places = np.flatnonzero(named[chunk])
                values = self.table[name].take(chunk[places]).to_pylist()
                for place, value in zip(places.tolist(), values, strict=True):
                    records[place][name] = value
            for row, record in zip(chunk.tolist(), records, strict=True):
                yield from self._dated(row, record)
        yield from ({"id": id, "_delete": True} | self._date for id in self.removed)

    def undated_deletions(self, lost: Iterable[str]) -> Self:
        """The deletions among `lost`, undated. An item that a whole catalog lacks goes, however new it is.

        They are first sent with the file's time, so that a newer file can add the item again.
        """
        removed = sorted(set(lost) & set(self.removed))
        return replace(self.only(np.zeros(len(self.table), np.bool_)), removed=removed, as_of=None)

    @property
    def _date(self) -> Record:
        return {} if self.as_of is None else {"_as_of": format_time(self.as_of)}

    def _dated(self, row: int, record: Record) -> Iterator[Record]:
        """In a whole catalog only stock and new items take the file's time, so that they lose to later news.

        Attributes take the time of the push, or an earlier export could not undo a bad feed.
        """
        date = self._date
        if self.added is None:
            yield date | record
            return
        stock = {name: record[name] for name in ("available", self.schema.stock) if name and name in record}
        attributes = {name: value for name, value in record.items() if name not in stock}
        if self.added[row]:
            # Stock alone would not bring a deleted item back, so one with no values says that it has none.
            described = any(describes(name, self.schema) for name in record)
            blank = {} if described else {"_delete": False, **dict.fromkeys(self.schema)}
            yield blank | record | date
            return
        if len(attributes) > 1:
            yield attributes
        if stock:
            yield {"id": record["id"], **stock, **date}

    def check(self) -> None:
        """Refuse now what the service would refuse halfway through."""
        now = now_micros()
        for record in self.records():
            parse_change(record, self.schema, now)

    def calls(self, most: int) -> Iterator[list[Record]]:
        call: list[Record] = []
        used = 0
        for record in self.records():
            size = len(msgspec.json.encode(record))
            if call and (len(call) == most or used + size > CALL_BYTES):
                yield call
                call, used = [], 0
            call.append(record)
            used += size
        if call:
            yield call


def saved_at(file: Path) -> int:
    return min(file.stat().st_mtime_ns // 1000, now_micros())


def schema_after(known: Schema, wanted: pa.Table) -> Schema:
    """The schema of a catalog that a file replaces. The file says which of its columns gives the stock."""
    own = Schema.of(wanted)
    merged = known.extended(own)
    return Schema(merged, own.stock or (None if merged.stock in own else merged.stock))


def differences(
    current: pa.Table,
    wanted: pa.Table,
    schema: Schema,
    as_of: int,
    *,
    keep_availability: bool = False,
    everything: bool = False,
) -> tuple[Push, Effects]:
    """The changes that turn one catalog into another. A null in `available` means that the file is silent.

    `everything` also sends what seems unchanged, for when workers may disagree on what they have.
    """
    at = pc.index_in(wanted["id"], current["id"])
    new = _flags(at.is_null())
    gives_stock = new | (_flags(wanted["available"].is_valid()) & (not keep_availability))
    wanted = wanted.set_column(1, "available", wanted["available"].fill_null(True))
    absent = [column for column in current.schema if column.name not in wanted.column_names]
    for column in absent:
        wanted = wanted.append_column(column, pa.nulls(len(wanted), column.type))

    named, cleared = {}, {}
    for name in wanted.column_names[1:]:
        values = wanted[name]
        old = current[name].take(at) if name in current.column_names else pa.nulls(len(wanted), values.type)
        # A retyped attribute starts out null.
        changed = _differ(old, values) if old.type == values.type else _flags(values.is_valid())
        sent = gives_stock if name in ("available", schema.stock) else np.ones(len(wanted), np.bool_)
        named[name] = sent & (changed | everything)
        if (lost := sent & _filled(old) & ~_filled(values)).any():
            cleared[name] = lost
    if schema.stock in named:  # Alone, it would set `available` by itself, perhaps against the file.
        named["available"] |= named[schema.stock]

    removed = current["id"].filter(pc.invert(pc.is_in(current["id"], wanted["id"]))).to_pylist()
    flipped = gives_stock & ~new & _differ(current["available"].take(at).fill_null(True), wanted["available"])
    effects = Effects(
        size=len(current),
        added=new,
        removed=len(removed),
        restocked=flipped & _flags(wanted["available"]),
        sold_out=flipped & ~_flags(wanted["available"]),
        cleared=int(np.logical_or.reduce(list(cleared.values())).sum()),
        cleared_by_attribute={name: int(lost.sum()) for name, lost in cleared.items()},
        dropped=[column.name for column in absent if column.name in cleared],
    )
    return Push(wanted, named, schema, removed, new, as_of), effects


def _differ(old: pa.ChunkedArray, new: pa.ChunkedArray) -> Bools:
    if not pa.types.is_list(new.type):
        return _flags(pc.coalesce(pc.not_equal(old, new), pc.xor(old.is_null(), new.is_null())))
    differ = _differ(pc.list_value_length(old), pc.list_value_length(new))
    alike = np.flatnonzero(~differ)
    old, new = old.take(alike), new.take(alike)
    owners = np.repeat(alike, pc.list_value_length(new).fill_null(0).to_numpy())
    differ[owners[_differ(pc.list_flatten(old), pc.list_flatten(new))]] = True
    return differ


def _filled(values: pa.ChunkedArray) -> Bools:
    """A blank cell is null, or in a list column the empty list."""
    if pa.types.is_list(values.type):
        return _flags(pc.greater(pc.list_value_length(values), 0).fill_null(False))
    return _flags(values.is_valid())


def _flags(values: pa.ChunkedArray) -> Bools:
    return np.array(values, np.bool_)
