"""The SIDs that changes have given an item: one for each SID map, so that a rollback finds its own.

They are the elements of a hidden list column, each spelled `TIME 1,2,3 SID_MAP`.
"""

from typing import NamedTuple

import numpy as np

from espalier.arrays import Ints
from espalier.catalog.table import SIDS, Catalog

KEPT_MAPS = 8  # For one item, the newest. A sender may name any number.
SPELLING = r"(?s)^-?\d{1,18} \d{1,9}(,\d{1,9})* "


class GivenSid(NamedTuple):
    time: int
    codes: str


def given_at(catalog: Catalog, row: int, sid_map: str) -> int:
    """When the item was last given a SID for this map, or 0."""
    return _read(catalog, np.array([row]))[0].get(sid_map, GivenSid(0, "")).time


def give(catalog: Catalog, row: int, sid_map: str, codes: tuple[int, ...], time: int) -> None:
    given = _read(catalog, np.array([row]))[0] | {sid_map: GivenSid(time, ",".join(map(str, codes)))}
    newest = sorted(given.items(), key=lambda pair: pair[1].time)[-KEPT_MAPS:]
    spelled = tuple(f"{sid.time} {sid.codes} {name}" for name, sid in newest)
    catalog.write(row, SIDS, spelled, newest[-1][1].time)


def given_sids(catalog: Catalog, rows: Ints, sid_map: str, depth: int) -> Ints:
    """int32 [rows, depth], padded with -1: the SIDs that were given for `sid_map`, where they fit."""
    sids = np.full((len(rows), depth), -1, np.int32)
    if SIDS in catalog.columns:
        places = np.flatnonzero(catalog.columns[SIDS].at(rows) >= 0)
        for place, given in zip(places, _read(catalog, rows[places]), strict=True):
            if sid_map in given and len(codes := given[sid_map].codes.split(",")) <= depth:
                sids[place, : len(codes)] = codes
    return sids


def _read(catalog: Catalog, rows: Ints) -> list[dict[str, GivenSid]]:
    column = catalog.columns.get(SIDS)
    cells = column.to_json(column.at(rows)) if column else [None] * len(rows)
    split = [[element.split(" ", 2) for element in cell or ()] for cell in cells]
    return [{name: GivenSid(int(time), codes) for time, codes, name in cell} for cell in split]
