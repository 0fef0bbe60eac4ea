"""The one way that changes reach an item table, for workers and the builder alike.

Each field keeps the value of its latest change by `_as_of`, and of two at one time the later in the log.
A deletion applies whole, unless the item was described after it. Then it does not apply at all.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from espalier.catalog.changes import Change
from espalier.catalog.given_sids import give, given_at
from espalier.catalog.schema import Kind
from espalier.catalog.stock import DISCONTINUED_NAMES, is_discontinued
from espalier.catalog.table import DELETE, RENEWED, SIDS, ItemTable


@dataclass(slots=True)
class Applied:
    rows: list[int] = field(default_factory=list)  # One for each change that had an effect.
    dropped: int = 0  # Changes that lost to a newer one, wholly or in part.


def apply_changes(items: ItemTable, changes: Sequence[Change], logged_at: int, sid_map: str) -> Applied:
    """Apply `changes` in order. `logged_at` and `sid_map` stand in where a change names none of its own."""
    applied, written = Applied(), set[str]()
    added: dict[str, int] = {}
    try:
        for change, row in zip(changes, items.rows([change.id for change in changes]).tolist(), strict=True):
            time = logged_at if change.as_of is None else change.as_of
            if row < 0:
                row = added.get(change.id, -1)
            if new := row < 0:
                row = added[change.id] = items.append(change.id)
            lost = not new and is_superseded(items, row, change, time, sid_map)
            applied.dropped += lost
            if lost and (change.delete or time < items.clock(row, DELETE)):
                continue
            if change.delete:
                fields = _delete(items, row, time)
            elif items.deleted[row] and not _adds_item(items, row, change):
                fields = _note_stock(items, row, change, time)
            else:
                fields = _update(items, row, change, time, sid_map)
            if fields or new:
                written.update(fields)
                applied.rows.append(row)
    finally:
        items.journal.record(applied.rows, written)
    return applied


def is_superseded(items: ItemTable, row: int, change: Change, time: int, sid_map: str) -> bool:
    """Whether the table holds something newer than `time` that keeps `change`, or a part of it, out."""
    if change.delete:
        if items.deleted[row]:
            return False
        rivals = [SIDS, *(name for name in items.schema if name != items.schema.stock)]
    elif change.sid and given_at(items, row, change.sid_map or sid_map) > time:
        return True
    else:
        rivals = list(change.fields)
    return any(items.clock(row, name) > time for name in (DELETE, *rivals))


def _adds_item(items: ItemTable, row: int, change: Change) -> bool:
    """Stock alone adds an ID that was never an item if it is in stock, and never undoes a deletion."""
    if change.describes_item(items.schema) or change.delete is False:
        return True
    return not items.clock(row, DELETE) and change.fields.get("available") is True


def _note_stock(items: ItemTable, row: int, change: Change, time: int) -> list[str]:
    """The item stays absent. A sell-out is dated, so that an older change cannot add it as in stock.

    A restock renews the deletion, which so lasts for as long as a stock system goes on naming the item.
    """
    if (available := change.fields.get("available")) is not None:
        name = RENEWED if available else "available"
        items.date(row, name, max(time, items.clock(row, name)))
    return []


def _update(items: ItemTable, row: int, change: Change, time: int, sid_map: str) -> list[str]:
    written = []
    if items.deleted[row]:
        if change.describes_item(items.schema):
            written = _forget(items, row)
        items.write(row, DELETE, False, None)
        written.append(DELETE)
    if change.sid and time >= given_at(items, row, change.sid_map or sid_map):
        give(items, row, change.sid_map or sid_map, change.sid, time)
        written.append(SIDS)
    for name, value in change.fields.items():
        if time >= items.clock(row, name):
            items.write(row, name, value, time)
            written.append(name)
    if items.available[row] and _discontinued(items, row):
        items.write(row, "available", False, None)
        written.append("available")
    return written


def _discontinued(items: ItemTable, row: int) -> bool:
    return any(
        is_discontinued(name, items.values(np.array([row]), [name])[0][name])
        for name in DISCONTINUED_NAMES
        if items.schema.get(name, Kind.TIME).can_give_stock
    )


def _delete(items: ItemTable, row: int, time: int) -> list[str]:
    # The attributes stay until the ID is used again: a key's filter and a new model still read them,
    # because a deleted item counts as history.
    items.write(row, DELETE, True, max(time, items.clock(row, DELETE)))
    items.write(row, "available", False, None)
    return ["available"]


def _forget(items: ItemTable, row: int) -> list[str]:
    """Clear what a deleted item held, since its ID may now name another."""
    cleared = [SIDS, *items.schema]
    for name in cleared:
        items.write(row, name, None, None)
    return cleared
