import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from espalier.catalog import journal
from espalier.catalog.apply import apply_changes
from espalier.catalog.changes import Change, parse_change
from espalier.catalog.filters.evaluate import evaluate
from espalier.catalog.filters.parser import parse
from espalier.catalog.filters.tree import And, Compare, Contains
from espalier.catalog.masks import HORIZON, QUICK_PATCH_ROWS
from espalier.catalog.schema import Schema
from espalier.catalog.table import Catalog
from espalier.catalog.values import SECOND
from espalier.errors import InvalidFilter
from tests.support.catalog import (
    ATTRIBUTES,
    SCHEMA,
    START,
    Masks,
    Name,
    catalogs,
    filters,
    judge,
    micros,
    spell,
    table_of,
)

IDS = st.sampled_from(["a0", "a1", "a2", "a33", "new"])
CHANGES = st.fixed_dictionaries({"id": IDS}, optional={"available": st.booleans(), **ATTRIBUTES})
DELETIONS = st.fixed_dictionaries({"id": IDS, "_delete": st.just(True)})
WAITS = st.sampled_from([0, 0, 0.5, 1, 2, 28, 597, 601, -3])
STEPS = st.tuples(st.lists(CHANGES | CHANGES | DELETIONS, max_size=3), WAITS, st.booleans())
TIMED = st.tuples(
    st.just("compare"),
    st.just(Name("added")),
    st.sampled_from(["=", "<", "<=", ">", ">="]),
    st.sampled_from([timedelta(0), timedelta(seconds=-2)]),
)


def change(items, *changes):
    apply_changes(items, changes, 1, "map")


def shop(size):
    return table_of([{"id": f"a{row}", "price": row, "brand": "x"} for row in range(size)])


@settings(max_examples=100)
@given(catalogs(min_size=1), filters, TIMED, st.lists(STEPS, min_size=2, max_size=8))
def test_cached_masks_follow_every_change_and_the_clock(records, any_filter, timed_filter, steps):
    items, now = table_of(records), START
    masks = Masks(items, len(items), 1 << 20, clock=lambda: micros(now))
    for changes, wait, look in [([], 0, True), *steps, ([], 1, True)]:
        now += timedelta(seconds=wait)
        change(items, *(parse_change(record, SCHEMA, 0) for record in changes))
        present = items.to_arrow().to_pylist()[: len(records)]
        for generated in [any_filter, timed_filter] * look:
            bitmap = masks.get(parse(*spell(generated), SCHEMA))
            expected = [record["available"] and judge(generated, record, now) is True for record in present]
            assert bitmap.flags().tolist() == expected
            assert len(bitmap) == sum(expected)


def test_a_mask_is_patched_in_place_also_for_a_value_that_no_item_had():
    items = shop(3)
    masks, bags = Masks(items, 3, 1 << 20), parse("brand IN ('bags', 'totes')", None, SCHEMA)
    bitmap = masks.get(bags)
    for brand, expected in [("bags", [False, True, False]), ("x", [False, False, False])]:
        change(items, Change("a1", {"brand": brand}))
        assert masks.has(bags)
        assert masks.get(bags) is bitmap
        assert bitmap.flags().tolist() == expected


def test_now_is_never_a_second_stale_and_needs_no_new_scan():
    items = table_of([{"id": f"a{n}", "added": START + timedelta(milliseconds=100 * n)} for n in range(100)])
    now = micros(START)
    masks, released = Masks(items, 100, 1 << 20, lambda: now), parse("added <= now()", None, SCHEMA)
    bitmap = masks.get(released)
    for tenths in range(100):
        now = micros(START) + tenths * SECOND // 10
        assert masks.get(released) is bitmap
        assert tenths + 1 - 10 < len(bitmap) <= tenths + 1
    now = micros(START) + HORIZON - SECOND
    assert not masks.has(released)
    masks.prepare(released)
    assert masks.has(released)


def test_an_item_added_after_the_scan_ages_out_just_past_the_bound():
    items, now = shop(2), micros(START)
    masks, fresh = Masks(items, 2, 1 << 20, lambda: now), parse("added >= now() - 5s", None, SCHEMA)
    assert len(masks.get(fresh)) == 0
    change(items, Change("a1", {"added": now}))
    for seconds, expected in [(0, 1), (5, 1), (6, 0)]:
        now = micros(START) + seconds * SECOND
        assert len(masks.get(fresh)) == expected


@pytest.mark.parametrize("batch", [1, 3, 5, 20])
def test_a_mask_that_the_journal_has_left_behind_is_rebuilt(monkeypatch, batch):
    monkeypatch.setattr(journal, "KEPT_ROWS", 4)
    items = shop(60)
    masks, priced = Masks(items, 60, 1 << 20), parse("price >= 0", None, SCHEMA)
    for start in range(0, 60, batch):
        change(
            items,
            *(Change(f"a{row}", {"price": None, "available": False}) for row in range(start, start + batch)),
        )
        assert len(masks.get(None)) == 60 - start - batch
        if start % 15 == 0:
            assert len(masks.get(priced)) == 60 - start - batch


def test_has_is_false_only_for_masks_with_a_long_patch_ahead():
    items = shop(3)
    masks = Masks(items, 3, 1 << 20)
    cheap, branded = parse("price < 1", None, SCHEMA), parse("brand = 'x'", None, SCHEMA)
    masks.prepare(cheap)
    masks.prepare(branded)
    change(items, *[Change("a2", {"price": 0.0})] * (QUICK_PATCH_ROWS + 1))
    assert (masks.has(cheap), masks.has(branded)) == (False, True)
    assert len(masks.get(cheap)) == 2


def test_the_budget_evicts_the_least_recently_used():
    items = shop(100)
    under = [parse("price < :p", {"p": p}, SCHEMA) for p in range(10, 60)]
    masks = Masks(items, 100, 10_000)
    for price, filter in enumerate(under, 10):
        assert len(masks.get(filter)) == price
        masks.get(None)
        assert masks.nbytes <= 10_000
    assert masks.recent(50) == [None, under[-1], under[-2]]
    assert len(Masks(items, 100, 0).get(under[0])) == 10


def test_a_small_catalog_keeps_a_bounded_number_of_masks():
    masks = Masks(shop(10), 10, 1 << 27)
    under = [parse("price < :p", {"p": p}, SCHEMA) for p in range(1100)]
    for filter in under:
        masks.get(filter)
    assert masks.recent(2000) == under[:-1025:-1]


def test_a_long_filter_is_patched_and_leaves_the_collector_little_to_walk():
    items, listed = shop(300), {"listed": list(range(200, 250))}
    masks = Masks(items, 300, 1 << 20)
    pairs = " OR ".join(f"(price > {n - 1} AND price < {n + 1})" for n in range(0, 200, 2))
    filter = parse(f"{pairs} OR price IN :listed", listed, SCHEMA)
    masks.get(None)
    gc.collect()
    before = len(gc.get_objects())
    assert len(masks.get(filter)) == 150
    gc.collect()
    assert len(gc.get_objects()) - before < 100
    change(items, Change("a0", {"price": 1}), Change("a1", {"price": 249}), Change("a3", {"price": 2}))
    assert len(masks.get(filter)) == 151


def test_a_filters_tree_is_hidden_from_the_collector_and_still_freed():
    name = f"attribute-{id(SCHEMA)}"
    held = sys.getrefcount(name)
    root = And((Compare(name, ">", 1.0), Contains(name, "x")))
    assert not any(map(gc.is_tracked, [root, root.parts, *root.parts]))
    del root
    assert sys.getrefcount(name) == held


def test_a_filter_that_no_longer_fits_the_schema_is_refused():
    items = shop(3)
    masks, cheap, rows = Masks(items, 3, 1 << 20), parse("price < 2", None, SCHEMA), np.arange(3)
    assert len(masks.get(cheap)) == masks.passes(cheap, rows).sum() == 2
    items.declare(Schema({"price": "text"}))
    assert not masks.has(cheap)
    for use in (masks.get, masks.prepare, lambda filter: masks.passes(filter, rows)):
        with pytest.raises(InvalidFilter, match="'price' is now of kind text"):
            use(cheap)
    items.declare(Schema({"price": "number"}))
    assert len(masks.get(cheap)) == masks.passes(cheap, rows).sum() == 0
    with pytest.raises(InvalidFilter, match="unknown attribute 'size'"):
        masks.get(parse("size = 1", None, Schema({"size": "number"})))


def test_masks_prepared_while_the_table_changes_miss_nothing():
    size, random = 50_000, np.random.default_rng(0)
    columns = {"id": np.arange(size).astype(str), "price": random.random(size), "brand": ["b0"] * size}
    items = Catalog.from_arrow(pa.table(columns | {"tags": [["t"]] * size}))
    masks = Masks(items, size, 1 << 30)
    text = "price < :p AND (brand IN ('b0', :b) OR 'u' IN tags)"
    wanted = [parse(text, {"p": n / 60, "b": f"b{n}"}, SCHEMA) for n in range(60)]
    with ThreadPoolExecutor(2) as pool:
        preparing, step = [pool.submit(masks.prepare, filter) for filter in wanted], 0
        while step < 200 or not all(job.done() for job in preparing):
            step += 1
            fields = {"price": random.random(), "brand": f"b{step}", "tags": ("u" * (step % 3), str(step))}
            change(items, Change(str(random.integers(size)), fields), Change(f"new{step}", fields))
    present = items.to_arrow(np.arange(size))
    for job, filter in zip(preparing, wanted, strict=True):
        job.result()
        assert np.array_equal(masks.get(filter).flags(), evaluate(filter, present))
