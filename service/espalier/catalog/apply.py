"""The one way that changes reach an item table, for workers and the builder alike.

Each field keeps the value of its latest change by `_as_of`, and of two at one time the later in the log.
A deletion applies whole, unless the item was described after it. Then it does not apply at all.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from espalier.catalog.changes import Change, describes
from espalier.catalog.given_sids import give, given_at
from espalier.catalog.schema import PARENT, Kind, shown
from espalier.catalog.stock import DISCONTINUED_NAMES, SOLD_WITHOUT_STOCK, WITHHELD, says_no
from espalier.catalog.table import DELETE, RENEWED, SIDS, Catalog
from espalier.catalog.values import from_text
from espalier.errors import InvalidInput


@dataclass(slots=True)
class Applied:
    rows: list[int] = field(default_factory=list)  # Those on which the changes had an effect.
    dropped: int = 0  # Changes that lost to a newer one, wholly or in part.


def apply_changes(catalog: Catalog, changes: Sequence[Change], logged_at: int, sid_map: str) -> Applied:
    """Apply `changes` in order. `logged_at` and `sid_map` stand in where a change names none of its own."""
    applied, written = Applied(), set[str]()
    try:
        for change, row in zip(
            changes, catalog.rows([change.id for change in changes]).tolist(), strict=True
        ):
            time = logged_at if change.as_of is None else change.as_of
            if new := row < 0:
                row = catalog.row_for(change.id)
            if PARENT in change.fields and not catalog.is_product(np.array([row]))[0]:
                applied.rows += catalog.products(np.array([row])).tolist()  # The product that it may leave.
            lost = is_superseded(catalog, row, change, time, sid_map)
            applied.dropped += lost
            if lost and (change.delete or time < catalog.clock(row, DELETE)):
                continue
            if change.delete:
                fields = _delete(catalog, row, time)
            elif catalog.deleted[row] and not _adds_item(catalog, row, change):
                fields = _note_stock(catalog, row, change, time)
            else:
                fields = _update(catalog, row, change, time, sid_map)
            if fields or new:
                written.update(fields)
                applied.rows.append(row)
    finally:
        catalog.journal.record(applied.rows, written)
    return applied


def is_superseded(catalog: Catalog, row: int, change: Change, time: int, sid_map: str) -> bool:
    """Whether the table holds something newer than `time` that keeps `change`, or a part of it, out."""
    if change.delete:
        if catalog.deleted[row]:
            return False
        rivals = [SIDS, PARENT, *(name for name in catalog.schema if describes(name, catalog.schema))]
    elif change.sid and given_at(catalog, row, change.sid_map or sid_map) > time:
        return True
    else:
        rivals = list(change.fields)
    return any(catalog.clock(row, name) > time for name in (DELETE, *rivals))


def refuse_second_level(catalog: Catalog, changes: Sequence[Change]) -> None:
    """A variant of a variant is never eligible, so a sender who can be told is.

    A refusal names only IDs that the sender gave, since its key may hide the others.
    """
    parents = {change.id: change.fields[PARENT] for change in changes if PARENT in change.fields}
    named = [parent for parent in parents.values() if isinstance(parent, str)]
    for id, row in zip(named, catalog.rows(named), strict=True):
        if parents[id] if id in parents else row >= 0 and not catalog.is_product(np.array([row]))[0]:
            raise InvalidInput(f"{PARENT}: {shown(id)} is a variant, so it cannot have variants")
    rows = catalog.rows([id for id, parent in parents.items() if parent is not None])
    offers, places = catalog.offers(rows := rows[rows >= 0])
    theirs = offers[(offers != rows[places]) & ~catalog.deleted[offers]]
    for id, product in zip(catalog.ids(theirs), catalog.ids(catalog.products(theirs)), strict=True):
        if id not in parents:
            raise InvalidInput(f"{PARENT}: {shown(product)} has variants, so it cannot be one")


def _adds_item(catalog: Catalog, row: int, change: Change) -> bool:
    """Stock alone never undoes a deletion. It adds an ID that was never an item, unless it is a sell-out."""
    if change.describes_item(catalog.schema) or change.delete is False:
        return True
    adds = change.fields.keys() - {"available", catalog.schema.stock} or change.fields.get("available")
    return bool(adds) and not catalog.clock(row, DELETE)


def _note_stock(catalog: Catalog, row: int, change: Change, time: int) -> list[str]:
    """The item stays absent. Its stock is dated, so that it has the latest if a change describes it again.

    A restock renews the deletion, which so lasts for as long as a stock system goes on naming the item.
    """
    if (available := change.fields.get("available")) is not None:
        name = RENEWED if available else "available"
        catalog.date(row, name, max(time, catalog.clock(row, name)))
    return []


def _update(catalog: Catalog, row: int, change: Change, time: int, sid_map: str) -> list[str]:
    written = []
    if catalog.deleted[row]:
        if change.describes_item(catalog.schema):
            written = _forget(catalog, row)
        catalog.write(row, DELETE, False, None)
        written.append(DELETE)
        restocked = catalog.clock(row, RENEWED)
        if restocked > max(catalog.clock(row, DELETE), catalog.clock(row, "available")):
            catalog.write(row, "available", True, restocked)
            written.append("available")
    if change.sid and time >= given_at(catalog, row, change.sid_map or sid_map):
        give(catalog, row, change.sid_map or sid_map, change.sid, time)
        written.append(SIDS)
    for name, value in change.fields.items():
        if name == "available" and change.implied and _is_exempt(catalog, row, change):
            continue
        if time >= catalog.clock(row, name):
            catalog.write(row, name, value, time)
            written.append(name)
    if catalog.available[row] and any(
        _ends(catalog, row, name, time) for name in DISCONTINUED_NAMES if name in catalog.schema
    ):
        catalog.write(row, "available", False, None)
        written.append("available")
    return written


def _is_exempt(catalog: Catalog, row: int, change: Change) -> bool:
    """Whether the availability that the change's stock implies does not hold for this item."""
    name = WITHHELD if change.fields["available"] else SOLD_WITHOUT_STOCK
    if catalog.schema.get(name) is not Kind.BOOLEAN:
        return False
    return bool(change.fields.get(name, catalog.groups(name, np.array([row]))[0]))


def _ends(catalog: Catalog, row: int, name: str, time: int) -> bool:
    """Whether this attribute marks the item as discontinued: by a yes, or a date that has come."""
    kind, value = catalog.schema[name], catalog.values(np.array([row]), [name])[0][name]
    if kind is Kind.TIME:
        return value is not None and cast(int, from_text(kind, value)) <= time
    return kind.can_give_stock and says_no(name, value)


def _delete(catalog: Catalog, row: int, time: int) -> list[str]:
    # The attributes stay until the ID is used again: a key's filter and a new model still read them,
    # because a deleted item counts as history.
    catalog.write(row, DELETE, True, max(time, catalog.clock(row, DELETE)))
    catalog.write(row, "available", False, None)
    return ["available"]


def _forget(catalog: Catalog, row: int) -> list[str]:
    """Clear what a deleted item held, since its ID may now name another. A variant stays one."""
    cleared = [SIDS, *catalog.schema]
    for name in cleared:
        catalog.write(row, name, None, None)
    return cleared
