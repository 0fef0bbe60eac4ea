"""The SIDs that changes have given an item: one for each SID map, so that a rollback finds its own.

They are the elements of a hidden list column, each spelled `TIME 1,2,3 SID_MAP`.
"""

from typing import NamedTuple

import numpy as np

from espalier.arrays import Ints
from espalier.catalog.table import SIDS, ItemTable

KEPT_MAPS = 8  # For one item, the newest. A sender may name any number.
SPELLING = r"(?s)^-?\d{1,18} \d{1,9}(,\d{1,9})* "


class Given(NamedTuple):
    time: int
    codes: str


def given_at(items: ItemTable, row: int, sid_map: str) -> int:
    """When the item was last given a SID for this map, or 0."""
    return _read(items, np.array([row]))[0].get(sid_map, Given(0, "")).time


def give(items: ItemTable, row: int, sid_map: str, codes: tuple[int, ...], time: int) -> None:
    given = _read(items, np.array([row]))[0] | {sid_map: Given(time, ",".join(map(str, codes)))}
    newest = sorted(given.items(), key=lambda pair: pair[1].time)[-KEPT_MAPS:]
    spelled = tuple(f"{sid.time} {sid.codes} {name}" for name, sid in newest)
    items.write(row, SIDS, spelled, newest[-1][1].time)


def given_sids(items: ItemTable, rows: Ints, sid_map: str, depth: int) -> Ints:
    """int32 [rows, depth], padded with -1: the SIDs that were given for `sid_map`, where they fit."""
    sids = np.full((len(rows), depth), -1, np.int32)
    if SIDS in items.columns:
        places = np.flatnonzero(items.columns[SIDS].at(rows) >= 0)
        for place, given in zip(places, _read(items, rows[places]), strict=True):
            if sid_map in given and len(codes := given[sid_map].codes.split(",")) <= depth:
                sids[place, : len(codes)] = codes
    return sids


def _read(items: ItemTable, rows: Ints) -> list[dict[str, Given]]:
    column = items.columns.get(SIDS)
    cells = column.to_json(column.at(rows)) if column else [None] * len(rows)
    split = [[element.split(" ", 2) for element in cell or ()] for cell in cells]
    return [{name: Given(int(time), codes) for time, codes, name in cell} for cell in split]
