import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from espalier.catalog import browse
from espalier.catalog.apply import apply_changes
from espalier.catalog.browse import find_items
from espalier.catalog.changes import Change
from espalier.catalog.filters.parser import parse
from espalier.errors import InvalidInput, LimitExceeded
from tests.support.catalog import SCHEMA, catalogs, table_of


def mentions(record, word, attributes):
    texts = [record["id"], record["brand"] or "", *(record["tags"] or [] if attributes is None else [])]
    return any(word.lower() in text.lower() for text in texts)


@settings(max_examples=60)
@given(
    catalogs(),
    st.sampled_from(["", "B", "É", " 1  b ", "ba", "'", "本", ".", "(a"]),
    st.sampled_from([None, ["brand"]]),
    st.sampled_from([1, 4, 50]),
    st.sampled_from([3, 100]),
)
def test_pages_list_each_match_once_in_id_order_across_swaps(records, query, attributes, limit, chunk):
    items, filter = table_of(records), parse("price IS NULL OR price != 1", None, SCHEMA)
    apply_changes(items, [Change("a1", delete=True)], 1, "map")
    expected = sorted(
        record["id"]
        for record in records
        if record["id"] != "a1" and record["price"] != 1
        if all(mentions(record, word, attributes) for word in query.split())
    )
    pages, cursor = [], None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(browse, "CHUNK_ROWS", chunk)
        while not pages or cursor:
            rows, cursor = find_items(items, query, filter, attributes, cursor, limit)
            pages.append(items.ids(rows))
            items = items.take(np.arange(len(items))[::-1])
    assert pages == [expected[start : start + limit] for start in range(0, len(expected) or 1, limit)]


def test_bad_queries_and_cursors_are_refused():
    items = table_of([{"id": "A"}])
    for cursor in ["A", "é", "!!!!", "QUJD"]:
        with pytest.raises(InvalidInput, match="cursor"):
            find_items(items, cursor=cursor)
    with pytest.raises(InvalidInput, match="q must be text"):
        find_items(items, "\ud800")
    with pytest.raises(LimitExceeded, match="256 characters"):
        find_items(items, "x" * 257)
