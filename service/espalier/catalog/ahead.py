"""What one copy of a catalog knows and another does not, as changes."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from espalier.arrays import Ints
from espalier.catalog.schema import PARENT
from espalier.catalog.table import DELETE, Catalog
from espalier.catalog.values import format_time


def changes_ahead(mine: Catalog, theirs: Catalog) -> Iterator[dict[str, Any]]:
    """A change for each field that was set later in `mine`.

    Each is dated just before its own time, so that it loses to any that has followed in the same instant.
    """
    shared = [name for name, kind in mine.schema.items() if theirs.schema.get(name) is kind]
    for field in (DELETE, *shared, PARENT, "available"):  # So that `available` overrules what stock implies.
        if field not in mine.clocks:
            continue
        times = mine.clocks[field][: len(mine)]
        rows = np.flatnonzero((times > 0) & (mine.deleted == (field == DELETE)))
        if field in theirs.clocks:
            there = theirs.rows(mine.ids(rows))
            rows = rows[(there < 0) | (times[rows] > theirs.clocks[field][there])]
        for id, value, time in zip(
            mine.ids(rows), _own(mine, field, rows), times[rows].tolist(), strict=True
        ):
            yield {"id": id, field: value, "_as_of": format_time(time - 1)}


def _own(catalog: Catalog, field: str, rows: Ints) -> list[Any]:
    if field in (DELETE, "available"):
        return list((catalog.deleted if field == DELETE else catalog.available)[rows].tolist())
    if field == PARENT:
        products = catalog.ids(catalog.products(rows))
        return [None if alone else id for id, alone in zip(products, catalog.is_product(rows), strict=True)]
    column = catalog.columns[field]
    return list(column.to_json(column.at(rows)))
