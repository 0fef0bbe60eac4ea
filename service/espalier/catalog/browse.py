"""Looking through the catalog by words and a filter, a page at a time, in the order of ID bytes."""

import base64
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from espalier.arrays import Bools, Ints
from espalier.catalog.columns import TextColumn
from espalier.catalog.filters.evaluate import Predicate
from espalier.catalog.filters.tree import Filter
from espalier.catalog.schema import VARIANT_ID
from espalier.catalog.table import Catalog
from espalier.catalog.values import now_micros
from espalier.catalog.words import check_query, fold, fold_each
from espalier.errors import InvalidInput

CHUNK_ROWS = 1 << 17


def find_items(
    catalog: Catalog,
    query: str = "",
    filter: Filter | None = None,
    attributes: Iterable[str] | None = None,
    cursor: str | None = None,
    limit: int = 50,
) -> tuple[Ints, str | None]:
    """A page of rows, and the cursor of the next page if there is one. Safe on any thread.

    An item matches when it is not deleted, passes `filter`, and has each word of `query`, without case or
    accents, within its ID or one of its text or list `attributes` (by default all). A variant is also found
    by its product's ID, and by what it takes from its product. A cursor holds the last ID, so it stays good
    through changes and swaps.
    """
    check_query(query, "q")
    if limit < 1:
        raise InvalidInput("limit must be at least 1")
    words, after = list(dict.fromkeys(fold(query).split())), _read_cursor(cursor)
    named = ["id", VARIANT_ID] if catalog.variants else ["id"]
    columns = map(catalog.column, [*named, *catalog.schema.only(attributes)])
    searched = [column for column in columns if isinstance(column, TextColumn)]
    ids, passes, now, size = catalog.id_column, Predicate(filter, catalog).passes, now_micros(), len(catalog)

    best = np.zeros(0, np.int32)  # The first limit + 1 matches so far. The extra one shows that more follow.
    for start in range(0, size, CHUNK_ROWS):
        rows = ids.at(slice(start, min(start + CHUNK_ROWS, size)))
        rows = rows[passes(rows, now) & ~catalog.deleted[rows]]
        if after:
            rows = rows[ids.pool.compare(rows, after) > 0]
        if len(best) > limit:  # Only an earlier ID can still get on the page, which spares most of the text.
            rows = rows[ids.pool.compare(rows, ids.pool.get(best[-1:])[0]) < 0]
        for word in words:
            products = catalog.products(rows) if catalog.variants else None
            found = [_mentions(column, column.filled(rows, products), word) for column in searched]
            rows = rows[np.any(found, axis=0)]
        if len(rows):
            rows = np.concatenate([best, rows])
            best = rows[pc.bottom_k_unstable(ids.strings(rows), limit + 1).to_numpy()]
    page = best[:limit].astype(np.int64)
    return page, _write_cursor(ids.pool.get(page[-1:])[0]) if len(best) > limit else None


def _mentions(column: TextColumn, codes: Ints, word: str) -> Bools:
    by_code = len(codes) > 2 * len(column.pool)
    strings = column.pool.to_arrow() if by_code else column.strings(codes)
    found = pc.match_substring(fold_each(strings), word)
    if by_code:
        found = found.take(pa.array(codes, mask=codes < 0))
    return np.asarray(found.fill_null(False))


def _write_cursor(last_id: bytes) -> str:
    return base64.urlsafe_b64encode(b"1" + last_id).decode().rstrip("=")


def _read_cursor(cursor: str | None) -> bytes:
    if not cursor:
        return b""
    try:
        last_id = base64.urlsafe_b64decode(cursor + "==")[1:]
        if _write_cursor(last_id) == cursor:
            return last_id
    except ValueError:
        pass
    raise InvalidInput("the cursor is not one that an earlier page gave")
