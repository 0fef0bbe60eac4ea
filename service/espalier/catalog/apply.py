"""The one way that changes reach an item table, for workers and the builder alike.

Each field keeps the value of its latest change by `_as_of`, and of two at one time the later in the log.
A deletion is a change to every field, so the outcome does not depend on the order in which changes arrive.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from espalier.catalog.changes import Change
from espalier.catalog.table import DELETE, SID, ItemTable


@dataclass(slots=True)
class Applied:
    rows: list[int] = field(default_factory=list)  # One for each change that had an effect.
    arrived: list[int] = field(
        default_factory=list
    )  # New, back from deletion or given a SID: a build is due.
    dropped: int = 0  # Changes that were older than all that they named.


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
            absent = new or bool(items.deleted[row])
            if time < items.clock(row, DELETE):
                fields = []
            elif change.delete:
                fields = _delete(items, row, time)
            else:
                fields = _update(items, row, change, time, sid_map)
            if fields or new:
                written.update(fields)
                applied.rows.append(row)
                if (absent or SID in fields) and not items.deleted[row]:
                    applied.arrived.append(row)
            elif change.delete or change.fields or change.sid:
                applied.dropped += 1
    finally:
        items.journal.record(applied.rows, written)
    return applied


def _update(items: ItemTable, row: int, change: Change, time: int, sid_map: str) -> list[str]:
    written = []
    if items.deleted[row]:
        written = _forget(items, row, items.clock(row, DELETE))
        items.write(row, DELETE, False, None)
    fields = change.fields
    if change.sid is not None:
        fields = fields | {SID: f"{change.sid_map or sid_map} {','.join(map(str, change.sid))}"}
    for name, value in fields.items():
        if time >= items.clock(row, name):
            items.write(row, name, value, time)
            written.append(name)
    return written


def _delete(items: ItemTable, row: int, time: int) -> list[str]:
    overtaken = any(items.clock(row, name) > time for name in _fields(items))
    items.write(row, DELETE, not overtaken, time)
    if overtaken:
        return _forget(items, row, time)
    # The attributes stay until the ID is used again: a key's filter and a new model still read them,
    # because a deleted item counts as history.
    items.write(row, "available", False, None)
    return ["available"]


def _forget(items: ItemTable, row: int, time: int) -> list[str]:
    """Clear what the item held up to `time`."""
    cleared = [name for name in _fields(items) if items.clock(row, name) <= time]
    for name in cleared:
        items.write(row, name, False if name == "available" else None, None)
    return [*cleared, DELETE]


def _fields(items: ItemTable) -> list[str]:
    return ["available", SID, *items.schema]
