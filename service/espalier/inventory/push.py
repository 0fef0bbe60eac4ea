"""What `feed push` sends: a file's changes, or the differences between a file and the catalog."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from espalier.arrays import Bools
from espalier.catalog.changes import parse_change
from espalier.catalog.schema import Schema
from espalier.catalog.values import now_micros

CALL_BYTES = 1 << 20  # Well within the default limit on a body.

Record = dict[str, Any]


@dataclass(frozen=True)
class Push:
    table: pa.Table
    named: Mapping[str, Bools]  # For each column but `id`, the rows that set it.
    removed: list[str] = field(default_factory=list)
    added: int = 0

    @property
    def rows(self) -> Bools:
        """The rows that set anything."""
        return np.asarray(np.logical_or.reduce(list(self.named.values())))

    def __len__(self) -> int:
        return int(self.rows.sum()) + len(self.removed)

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
            yield from records
        yield from ({"id": id, "_delete": True} for id in self.removed)

    def check(self, schema: Schema) -> None:
        """Refuse now what the service would refuse halfway through."""
        now = now_micros()
        for record in self.records():
            parse_change(record, schema, now)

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


def differences(
    current: pa.Table, wanted: pa.Table, *, keep_availability: bool = False, everything: bool = False
) -> Push:
    """The changes that turn one catalog into another, once `wanted`'s attributes have been declared.

    `everything` also sends what seems unchanged, for when workers may disagree on what they have.
    """
    at = pc.index_in(wanted["id"], current["id"])
    new = _flags(at.is_null())
    for column in current.schema:
        if column.name not in wanted.column_names:
            wanted = wanted.append_column(column, pa.nulls(len(wanted), column.type))
    named = {}
    for column in list(wanted.schema)[1:]:
        values = wanted[column.name]
        if everything:
            named[column.name] = np.ones(len(wanted), np.bool_)
        elif column.name in current.column_names and current[column.name].type == column.type:
            named[column.name] = _differ(current[column.name].take(at), values)
        else:  # A new or retyped attribute starts out null.
            named[column.name] = _flags(values.is_valid())
    if keep_availability:
        named["available"] = new  # The catalog has no availability to keep for an item that it lacks.
    removed = current["id"].filter(pc.invert(pc.is_in(current["id"], wanted["id"])))
    return Push(wanted, named, removed.to_pylist(), int(new.sum()))


def _differ(old: pa.ChunkedArray, new: pa.ChunkedArray) -> Bools:
    if not pa.types.is_list(new.type):
        return _flags(pc.coalesce(pc.not_equal(old, new), pc.xor(old.is_null(), new.is_null())))
    differ = _differ(pc.list_value_length(old), pc.list_value_length(new))
    alike = np.flatnonzero(~differ)
    old, new = old.take(alike), new.take(alike)
    owners = np.repeat(alike, pc.list_value_length(new).fill_null(0).to_numpy())
    differ[owners[_differ(pc.list_flatten(old), pc.list_flatten(new))]] = True
    return differ


def _flags(values: pa.ChunkedArray) -> Bools:
    return np.array(values, np.bool_)
