"""The recipes of docs/storefront.md, run as they stand."""

import time
import uuid
from collections import Counter
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest

from espalier import RecommendRequest
from espalier.engine.messages import ExplainRequest
from espalier.errors import Forbidden, InvalidFilter
from espalier.events.messages import Event

HISTORY = ["item-3", "item-40"]


@pytest.fixture
def recipes(embedded, blocks, monkeypatch):
    monkeypatch.setenv("ESPALIER_URL", embedded.url)
    monkeypatch.setenv("ESPALIER_KEY", "root-secret")
    names = {}
    exec("\n".join(blocks("Recipes", "python")), names)
    with names["client"], names["children"]:
        yield names


@pytest.fixture
def catalog(client):
    items = client.items(limit=1000).items
    return {item.id: item.fields for item in items if item.available and item.state == "indexed"}


@pytest.fixture
def user(client):
    user = uuid.uuid4().hex
    client.add_events(Event(user, item) for item in HISTORY)
    return user


def ids(page):
    return [item.id for item in page.items]


def heard(recipe, *arguments):
    """On a busy machine, a read of a stored history can pass for a stalled one."""
    return next(page for _ in range(1000) if not (page := recipe(*arguments)).notices)


def best_of(client, allowed, history=HISTORY):
    return [id for id in ids(client.recommend(RecommendRequest(history=history, k=1000))) if id in allowed]


def test_similar_items(recipes, client, catalog):
    category = client.item("item-3").fields["category"]
    alike = {id for id, fields in catalog.items() if fields["category"] == category}
    assert ids(recipes["similar_items"]("item-3")) == best_of(client, alike, ["item-3"])[:10]
    client.write_items([{"id": "item-3", "category": None}])
    assert ids(recipes["similar_items"]("item-3")) == best_of(client, catalog, ["item-3"])[:10]
    client.write_items([{"id": "item-3", "category": category}])


def test_the_next_page_repeats_and_skips_nothing_across_a_swap(recipes, client, catalog, swap_model):
    before = best_of(client, catalog)
    pages = recipes["pages"](HISTORY)
    first = next(pages)
    version = swap_model()
    rest = list(pages)
    assert ids(first) == before[:24] and ids(rest[0]) != before[24:48]
    assert first.version < version <= rest[0].version
    assert sorted(id for page in [first, *rest] for id in ids(page)) == sorted(catalog.keys() - HISTORY)


def test_likely_purchases_and_not_for_me(recipes, client, catalog):
    user, (bought, carted, disliked, viewed) = uuid.uuid4().hex, sorted(catalog)[:4]
    types = {bought: "purchase", carted: "cart", viewed: "view"}
    client.add_events(Event(user, item, type=type) for item, type in types.items())
    recipes["not_for_me"](user, disliked)
    expected = RecommendRequest(
        history=list(types), exclude_history=False, exclude=[bought, carted, disliked], k=1000
    )
    recipes["RecommendRequest"] = partial(RecommendRequest, k=1000)
    pages = (recipes["likely_purchases"](user) for _ in range(1000))
    page = next(page for page in pages if "history_unavailable" not in page.notices)
    assert viewed in ids(page) and sorted(ids(page)) == sorted(ids(client.recommend(expected)))


def test_a_fresh_items_shelf(recipes, client, user):
    now = datetime.now(UTC)
    page = heard(recipes["fresh_items"], user)
    assert len(page.items) > 2
    assert all(now - datetime.fromisoformat(item.fields["added"]) < timedelta(30) for item in page.items)
    assert max(Counter(client.item(id).fields["brand"] for id in ids(page)).values()) == 2

    fields = {"title": "Newbrand red tent", "brand": "Newbrand", "category": "camping"}
    client.write_items([{"id": "arrival", "available": True, "added": now.isoformat(), **fields}])
    deadline = time.monotonic() + 120
    while "arrival" not in ids(recipes["fresh_items"](user, "10m")):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_per_store_stock(recipes, catalog, user):
    one, other, *_ = sorted(catalog.keys() - HISTORY)
    set_stores, in_store = recipes["set_stores"], recipes["in_store"]
    set_stores(one, ["berlin", "o'hare"])
    position = set_stores(other, ["berlin"])
    assert sorted(ids(in_store(user, "berlin", position))) == [one, other]
    assert ids(in_store(user, "o'hare")) == [one]
    position = set_stores(one, ["o'hare"])
    assert ids(in_store(user, "berlin", position)) == [other]
    assert ids(in_store(user, "paris")) == []


def test_a_childrens_key(recipes, catalog):
    suitable = {id for id, fields in catalog.items() if fields["age_rating"] == 0}
    other = min(catalog.keys() - suitable)
    for_children = recipes["for_children"]
    assert set(ids(for_children([], k=1000, filter="price < 20 OR id != ''"))) == suitable
    assert other not in ids(for_children([], slots=[{"filter": f"id = '{other}'", "positions": [1]}]))
    page = for_children([], candidates=[other])
    assert (page.items, page.unknown_ids) == ([], [other])
    with pytest.raises(InvalidFilter, match="unknown attribute"):
        for_children([], filter="age_rating > 0")
    with pytest.raises(Forbidden):
        recipes["children"].write_items([{"id": other, "price": 0}])


def test_ranking_a_given_list(recipes, client, catalog, user):
    given = [*sorted(catalog.keys() - HISTORY)[:20], *catalog.keys() & HISTORY]
    sold_out = next(item.id for item in client.items(limit=1000).items if not item.available)
    scores = {id: client.explain(ExplainRequest(history=HISTORY, item_id=id)).score for id in given}
    expected = [*sorted(given, key=scores.get, reverse=True), "unknown", sold_out]
    # As in `heard`, an answer may have gone without the stored history.
    assert any(recipes["ranked"](user, ["unknown", *given, sold_out]) == expected for _ in range(20))
    assert recipes["ranked"](user, []) == []
