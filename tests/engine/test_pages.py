"""Pages against the reference page, which is worked out here by scoring every item."""

import math
from collections import Counter
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from espalier.catalog.filters.parser import parse
from espalier.catalog.table import Catalog
from espalier.engine.explain import explain
from espalier.engine.recommend import recommend
from espalier.engine.shelves import LEAST_STRENGTH
from espalier.engine.trends import Trends
from espalier.models.base import Context
from espalier.search.scan import level_scores
from tests.engine.catalogs import TableModel, snapshot_of
from tests.engine.related import strengths_of, with_random_companions
from tests.models.test_builtin import KNOWN, SHOP
from tests.support.engine import ask, change, unsorted
from tests.support.tables import TableDecoder

FILTERS = {
    "price < 30": lambda item: item["price"] < 30,
    "price > 95": lambda item: item["price"] > 95,
    "price > 999": lambda item: False,
    "sale": lambda item: item["sale"],
    "brand != 'b0'": lambda item: item["brand"] not in ("b0", None),
}


def make_catalog(seed, size):
    random = np.random.default_rng(seed)
    items = [
        {
            "id": f"i{number}",
            "available": bool(random.random() < 0.9),
            "price": float(random.integers(100)),
            "sale": bool(random.random() < 0.3),
            "brand": None if number and random.random() < 0.1 else f"b{int(5 * random.random() ** 2)}",
        }
        for number in random.permutation(size)
    ]
    sids = {item["id"]: random.integers(0, 6, 3).tolist() for item in items}
    model = TableModel(sids, TableDecoder.random(3, 6, owners=4, seed=seed))
    return items, snapshot_of(model, **{name: [item[name] for item in items] for name in items[0]})


def make_shop(seed, size):
    """The built-in model over the same items, of which it knows some. A third come after the index."""
    items, _ = make_catalog(seed, size)
    random, model = (
        np.random.default_rng(seed),
        with_random_companions(tuple(f"i{2 * n}" for n in range(KNOWN))),
    )
    for item, title in zip(items, SHOP["title"].take(random.integers(len(SHOP), size=size)), strict=True):
        item["title"] = title.as_py()
    first = size - size // 3
    snapshot = unsorted(model, Catalog.from_arrow(pa.Table.from_pylist(items[:first])))
    change(snapshot, *items[first:])
    return items, snapshot


def scores_of(items, snapshot, asked):
    retriever = snapshot.default
    if isinstance(model := retriever.model, TableModel):
        return model.decoder.score([model.sids[item["id"]] for item in items], min(3, len(asked["history"])))
    rows = snapshot.catalog.rows(asked["history"])
    timing = {"times": np.ones(len(rows), np.int64), "at": 1} if asked["anchored"] else {}
    decoder = retriever.encode([Context(rows, **timing)])
    sids = retriever.sids(snapshot.catalog.rows([item["id"] for item in items]))
    scores = level_scores(decoder, np.zeros(len(sids), int), sids, "cpu").sum(1)
    # Many of these scores tie, and then the search's own rounding decides their order.
    request = ask(asked["history"], len(items))
    with mock.patch.object(type(request), "history_context", lambda _: Context(rows, **timing)):
        (page,) = recommend(snapshot, [request]).pages
    rounded = {item.id: item.score for item in page.items}
    ours = [rounded.get(item["id"], score) for item, score in zip(items, scores, strict=True)]
    assert np.allclose(ours, scores, rtol=0, atol=1e-5)
    return ours


def reference_page(items, snapshot, asked):
    """(ID, source, score, boost) for each place, and the IDs that are eligible."""
    shelf, anchors = asked["anchored"] or (None, [])
    read = sorted(set(anchors)) if shelf or asked["counts"] else asked["history"]
    scores = scores_of(items, snapshot, asked | {"history": read})
    if shelf:
        scores = [
            math.log(strength) if strength > LEAST_STRENGTH else score + math.log(LEAST_STRENGTH)
            for strength, score in zip(strengths_of(snapshot, shelf, read, items), scores, strict=True)
        ]
    elif asked["counts"]:
        counts = [asked["counts"].get(item["id"]) for item in items]
        scores = [
            math.log(count) if count else score + math.log(0.01)
            for count, score in zip(counts, scores, strict=True)
        ]
    ranked = [
        item
        | {
            "score": score,
            "boost": math.prod(factor for text, factor in asked["boosts"] if FILTERS[text](item)),
        }
        for item, score in zip(items, scores, strict=True)
        if item["available"]
        and item["id"] not in asked["history"] + anchors
        and (asked["candidates"] is None or item["id"] in asked["candidates"])
        and (asked["filter"] is None or FILTERS[asked["filter"]](item))
    ]
    ranked.sort(key=lambda item: (-item["score"] - math.log(item["boost"]), item["id"].encode()))
    places = {}

    def fill(position, source, passes):
        taken = [item for item, _ in places.values()]
        for item in ranked:
            over = any(
                item[name] is not None and sum(other[name] == item[name] for other in taken) >= most
                for name, most in asked["caps"]
            )
            if passes(item) and item not in taken and not over:
                places[position] = item, source
                return

    for text, positions in asked["slots"]:
        for position in positions:
            if position <= asked["k"] and position not in places:
                fill(position, "slot", FILTERS[text])
    for position in range(1, asked["k"] + 1):
        if position not in places:
            fill(position, "model", lambda item: True)
    page = [
        (item["id"], source, item["score"], item["boost"]) for _, (item, source) in sorted(places.items())
    ]
    return page, {item["id"]: item for item in ranked}


filters = st.sampled_from(list(FILTERS))
asks = st.fixed_dictionaries(
    {
        "history": st.lists(st.sampled_from(["i0", "i1", "i2", "i3"]), max_size=5),
        "k": st.sampled_from([1, 4, 12, 30]),
        "filter": st.none() | filters,
        "anchored": st.none(),
        "counts": st.sampled_from(
            [None, None, *({f"i{n}": 0.02 + n % 7 for n in range(0, 200, step)} for step in (3, 40))]
        ),
        "candidates": st.sampled_from(
            [None, None, *([f"i{n}" for n in range(0, 200, step)] for step in (2, 17))]
        ),
        "boosts": st.lists(st.tuples(filters, st.sampled_from([0.03, 1.7, 400.0])), max_size=2),
        "slots": st.lists(st.tuples(filters, st.lists(st.integers(1, 14), max_size=3)), max_size=3),
        "caps": st.lists(
            st.tuples(st.sampled_from(["brand", "sale", "price"]), st.integers(1, 4)), max_size=2
        ),
        "effort": st.sampled_from([{}, {"exact": True}, {"beam": 1}]),
    }
)


anchored = st.tuples(
    st.sampled_from(["similar", "together"]),
    st.lists(st.sampled_from(["i0", "i1", "i2", "i3", "i4"]), min_size=1, max_size=4),
)
any_asks = asks | st.builds(lambda asked, anchored: asked | {"anchored": anchored}, asks, anchored)


def request_for(asked, schema):
    shelf, anchors = asked["anchored"] or (asked["counts"] and "trending", [])
    request = ask(
        shelf=shelf,
        anchors=anchors,
        history=asked["history"],
        k=asked["k"],
        filter=asked["filter"] and parse(asked["filter"], None, schema),
        boosts=[(parse(text, None, schema), factor) for text, factor in asked["boosts"]],
        slots=[(parse(text, None, schema), positions) for text, positions in asked["slots"]],
        caps=asked["caps"],
        candidates=asked["candidates"],
        **asked["effort"],
    )
    if asked["counts"]:
        request.trends = Trends(list(asked["counts"]), np.array(list(asked["counts"].values())))
    return request


@pytest.mark.parametrize(
    ("make", "kinds"), [(make_catalog, asks), (make_shop, any_asks)], ids=["table", "shop"]
)
@settings(max_examples=200)
@given(st.integers(0, 999), st.sampled_from([5, 40, 200]), st.data(), st.booleans())
def test_a_certified_page_is_the_reference_page(make, kinds, seed, size, data, pausing):
    batch = data.draw(st.lists(kinds, min_size=1, max_size=3))
    items, snapshot = make(seed, size)
    requests = [request_for(asked, snapshot.catalog.schema) for asked in batch]
    for asked, page in zip(
        batch, recommend(snapshot, requests, (lambda: None) if pausing else None).pages, strict=True
    ):
        expected, eligible = reference_page(items, snapshot, asked)
        shown = [eligible[item.id] for item in page.items]
        assert len({item.id for item in page.items}) == len(shown)
        assert [item.score for item in page.items] == pytest.approx([one["score"] for one in shown], abs=1e-4)
        assert [item.boost for item in page.items] == pytest.approx([one["boost"] for one in shown])
        assert page.exhausted == (len(shown) < asked["k"])

        def fits(chosen, caps=asked["caps"]):
            counts = [
                (Counter(item[name] for item in chosen if item[name] is not None), most)
                for name, most in caps
            ]
            return all(max(count.values(), default=0) <= most for count, most in counts)

        assert fits(shown)
        if page.exhausted:
            assert not any(fits([*shown, item]) for item in eligible.values() if item not in shown)
        assert page.certified or "beam" in asked["effort"]
        if page.certified and (make is make_catalog or "beam" not in asked["effort"]):
            assert [(item.id, item.source) for item in page.items] == [place[:2] for place in expected]


@given(st.integers(0, 999), asks)
def test_explain_agrees_with_the_page(seed, asked):
    items, snapshot = make_catalog(seed, 12)
    _, eligible = reference_page(items, snapshot, asked)
    for item in items:
        told = explain(snapshot, request_for(asked, snapshot.catalog.schema), item["id"])
        assert told.eligible == (item["id"] in eligible)
        assert told.sid == snapshot.default.model.sids[item["id"]]
        assert asked["counts"] or told.score == pytest.approx(sum(told.level_scores))
        if told.eligible:
            expected = eligible[item["id"]]
            assert (told.score, told.boost) == pytest.approx((expected["score"], expected["boost"]), abs=1e-4)


@settings(max_examples=20)
@given(st.integers(0, 999), asks, anchored)
def test_explain_agrees_with_a_page_that_starts_from_anchors(seed, asked, anchored):
    asked, (items, snapshot) = asked | {"anchored": anchored}, make_shop(seed, 12)
    _, eligible = reference_page(items, snapshot, asked)
    for id in (item["id"] for item in items):
        told = explain(snapshot, request_for(asked, snapshot.catalog.schema), id)
        assert (told.eligible, "anchor" in told.reasons) == (id in eligible, id in anchored[1])
        assert not told.eligible or told.score == pytest.approx(eligible[id]["score"], abs=1e-4)
